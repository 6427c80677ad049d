"""Writes a quantised model under the names, and in the layouts, of its architecture's files."""

import copy
import json
import operator
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW
from jaxquant._basics.types import Array, Shape, dtype_name
from jaxquant.checkpoint._codes import Codes
from jaxquant.checkpoint._other_readers import Conversion, objections
from jaxquant.checkpoint._source import CheckpointError
from jaxquant.checkpoint._writer import new_folder, write_checkpoint
from jaxquant.torch._extended import DOWN, GATE_UP, QuantizedExperts
from jaxquant.torch._module import QuantizedModule
from jaxquant.torch._pretrained.messages import warn_about
from jaxquant.torch._pretrained.planning import path_of
from jaxquant.torch._pretrained.regrouping import one_by_one
from jaxquant.torch._pretrained.tensors import from_rows, row_scales, to_numpy
from jaxquant.torch._probes import is_experts

_BLOCK_OF_LAYERS = re.compile(r".*?\.\d+\.|")


def _float_state(model: Any, layers: dict[str, Any]) -> dict[str, Tensor]:
    """The state that the float model would save. An 8-bit weight is not read until it is used."""
    state: dict[str, Tensor] = model.state_dict()
    for path, layer in layers.items():
        for name in layer._buffer_names():
            del state[f"{path}.{name}"]
        state |= {f"{path}.{name}": getattr(layer, name) for name in layer._layouts}
    for tied, source in model.all_tied_weights_keys.items():
        if path_of(tied) not in layers and state[tied].data_ptr() == state[source].data_ptr():
            del state[tied]
    return {k: state[k] for k in state if k not in (model._keys_to_ignore_on_save or ())}


def _input_keywords(layer: Any) -> Any:
    given = layer._input_keywords().items()
    group = ACTIVATION_BLOCK if layer.scheme == "fp8-block" else PER_ROW
    return {"group": group} | {k: to_numpy(v) if isinstance(v, Tensor) else v for k, v in given}


class _Writer:
    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        layers = {path: own for path, own in modules.items() if isinstance(own, QuantizedModule)}
        if not layers:
            raise ValueError("model has no 8-bit layer: call quantize_model first")
        if adapted := [path for path, module in modules.items() if hasattr(module, "base_layer")]:
            raise ValueError(f"{adapted[0]} has an adapter: merge or unload it first")
        self._state = _float_state(model, layers)
        if offloaded := [key for key, tensor in self._state.items() if tensor.is_meta]:
            raise ValueError(f"{offloaded[0]} has no values: it is on the meta device")
        # Without its record of how it was loaded, a model is saved in its architecture's own way.
        self._model = copy.copy(model)
        self._model._weight_conversions = None
        # Some conversions ask for a weight's shape, and an 8-bit weight is no parameter.
        self._model.get_parameter = lambda key: operator.attrgetter(key)(model)

        storable = nn.Linear, QuantizedExperts
        self._layers = {
            f"{path}.{name}": layer
            for path, layer in layers.items()
            for name in layer._layouts
            if isinstance(layer, storable)
        }
        self.dequantized = [path for path, own in layers.items() if not isinstance(own, storable)]
        self.requantized: list[str] = []
        self.quantized: dict[str, Shape] = {}
        self.splits_experts = False

        floats = [
            path
            for path, module in modules.items()
            if path not in layers and (isinstance(module, nn.Linear) or is_experts(module))
        ]
        for path in list(floats):  # transformers reads Llama 4's experts only one by one
            if type(modules[path]).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION:
                for name in (GATE_UP, DOWN):
                    matrices = one_by_one(path, name, self._state.pop(f"{path}.{name}").mT)
                    self._state |= matrices
                    floats += map(path_of, matrices)
        stored = self._revert(self._blanks([k for k in self._state if path_of(k) in floats]))
        self.floats = {path_of(key): tuple(w.shape) for key, w in stored.items() if w.ndim > 1}
        # transformers goes by its modules' names, and vLLM by those in the files.
        self.ignore = [*dict.fromkeys([*floats, *self.floats])]

    def _blanks(self, keys: list[str]) -> dict[str, Tensor]:
        return {key: torch.empty(self._state[key].shape, device="meta") for key in keys}

    def _revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self._model, tensors)  # type: ignore[no-any-return]

    def _as_matrices(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """By their stored names. compressed-tensors has experts only one by one."""
        matrices, others = dict[str, Tensor](), dict(tensors)
        for key in (key for key in tensors if tensors[key].ndim == 3):
            name, blank = next(iter(self._revert(self._blanks([key])).items()))
            if blank.ndim == 3:
                self.splits_experts = True
                module = path_of(name if name.endswith((GATE_UP, DOWN)) else key)
                matrices |= one_by_one(module, key.rpartition(".")[2], others.pop(key))
        return matrices | self._revert(others)

    def _codes(self, keys: list[str]) -> Iterator[tuple[str, Codes]]:
        values, scales, owners = {}, {}, {}
        for number, key in enumerate(keys):
            layer, name = self._layers[key], key.rpartition(".")[2]
            weight, layout = layer._quantized(name), layer._layouts[name]._replace(transposed=False)
            values[key] = layout.as_floats(weight.values.cpu())
            scales[key] = layout.as_floats(row_scales(weight).cpu())
            # Each row's layer, in two columns, since transformers would drop an axis of one.
            owners[key] = torch.full((*values[key].shape[:-1], 2), number, device="cpu")
        values, scales, owners = map(self._as_matrices, (values, scales, owners))
        for name, codes in values.items():
            first, *others = (self._layers[keys[i]] for i in owners[name].unique().tolist())
            keywords = _input_keywords(first)
            if owners[name].shape != (len(codes), 2) or any(
                (own.scheme, _input_keywords(own)) != (first.scheme, keywords) for own in others
            ):
                raise CheckpointError(name, "cannot be stored in 8 bits: skip the layers in it")
            weight, is_new = from_rows(codes, scales[name].reshape(len(codes), -1), first.scheme)
            self.requantized += [name] * is_new
            self.quantized[path_of(name)] = weight.shape
            yield (
                name,
                Codes(to_numpy(weight.values), to_numpy(weight.scale), weight.group, keywords),
            )

    def tensors(self) -> Iterator[tuple[str, Array | Codes]]:
        """A block of the model at a time, since a stored tensor may join several layers."""
        blocks: dict[Any, list[str]] = {}
        for key in self._state:
            blocks.setdefault(_BLOCK_OF_LAYERS.findall(key)[0], []).append(key)
        for keys in blocks.values():
            coded = dict(self._codes([key for key in keys if key in self._layers]))
            floats = {k: self._state[k].to("cpu", copy=True) for k in keys if k not in self._layers}
            for name, tensor in self._revert(floats).items():
                if name in coded:
                    raise CheckpointError(name, "joins 8-bit and float layers: skip all or none")
                yield name, to_numpy(tensor)
            yield from coded.items()

    def schemes(self) -> set[str]:
        return {layer.scheme for layer in self._layers.values()}


def save(model: Any, name: str) -> None:
    writer, config = _Writer(model), copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype_name(model.dtype)
    with new_folder(name) as folder:
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        write_checkpoint(
            folder, json.loads(config.to_json_string()), writer.tensors(), writer.ignore
        )

    warn_about(writer.dequantized, "compressed-tensors lacks these layers, so they are in float")
    warn_about(
        writer.requantized, "the files cut through these weights' blocks: they have new codes"
    )
    layers = writer.quantized, writer.floats, writer.splits_experts
    for scheme in writer.schemes():
        for objection in objections(Conversion(scheme, config.model_type, *layers)):
            warnings.warn(objection, stacklevel=3)
