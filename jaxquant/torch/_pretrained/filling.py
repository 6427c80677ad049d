"""Reads the weights of a plan into the model, one layer at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import jaxquant as jq
from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW
from jaxquant.checkpoint import _experts
from jaxquant.checkpoint._codes import Codes
from jaxquant.checkpoint._reader import Reader
from jaxquant.torch._extended import QuantizedExperts
from jaxquant.torch._module import STATIC_INPUTS
from jaxquant.torch._pretrained.planning import is_fused
from jaxquant.torch._pretrained.renaming import Step
from jaxquant.torch._pretrained.tensors import from_numpy, from_rows, row_scales


def _as_weight(codes: Codes) -> jq.Quantized:
    return jq.Quantized(from_numpy(codes.values), from_numpy(codes.scale), group=codes.group)


def _device_of(key: str, tensor: Tensor) -> torch.device:
    if tensor.is_meta:
        raise ValueError(f"device_map offloads {key}, but a weight stored in 8 bits must stay put")
    return tensor.device


class Filler:
    """`skeleton` is the float model, on the meta device, whose shapes some steps ask for."""

    def __init__(self, model: Any, skeleton: Any, reader: Reader) -> None:
        self._model, self._skeleton, self._reader = model, skeleton, reader
        self.requantized: list[str] = []

    def fill_floats(self, step: Step) -> None:
        for key, floats in step.run(self._floats, self._skeleton).items():
            parameter = self._model.get_parameter_or_buffer(key)
            parameter.data = floats.to(_device_of(key, parameter), parameter.dtype)

    def fill_layers(self, step: Step) -> None:
        first = next(iter(step.sources))
        if first not in self._reader.schemes:
            for key, floats in step.run(self._floats, self._skeleton).items():
                layer, name, device = self._find(key)
                _install(
                    layer, name, layer._layouts[name].quantize(floats.to(device), layer.scheme)
                )
            return

        stored: dict[str, Any] = {name: self._reader.stored(name) for name in step.sources}
        if step.regroups:  # codes are `[E, N, K]` on both sides
            step = step._replace(converter=step.converter._replace(transposed=False))
        elif is_fused(self._reader, first):
            step = step._replace(converter=None)
        values = step.run(lambda name: from_numpy(stored[name].values), self._skeleton)
        scales = step.run(lambda name: row_scales(_as_weight(stored[name])), self._skeleton)
        for key in values:
            layer, name, device = self._find(key)
            layout = layer._layouts[name]._replace(transposed=False)
            codes, scale = (layout.as_codes(table[key].to(device)) for table in (values, scales))
            weight, is_new = from_rows(codes, scale, layer.scheme)
            self.requantized += [key] * is_new
            _install(layer, name, weight)
            _set_keywords(layer, self._keywords(layer, stored), device)

    def _find(self, key: str) -> tuple[Any, str, torch.device]:
        path, _, name = key.rpartition(".")
        layer = self._model.get_submodule(path)
        return layer, name, _device_of(key, layer.get_buffer(f"{name}_codes"))

    def _floats(self, name: str) -> Tensor:
        """As they lie in the file."""
        stored = self._reader.stored(name)
        if not isinstance(stored, Codes):
            return from_numpy(stored)
        floats: Tensor = jq.dequantize(_as_weight(stored))
        return (
            floats.mT.contiguous() if _experts.is_transposed(self._reader.entries, name) else floats
        )

    def _keywords(self, layer: Any, stored: dict[str, Codes]) -> dict[str, Any]:
        first, *others = stored
        if isinstance(layer, QuantizedExperts):
            return dict(self._reader.expert_keywords(self._reader.schemes[first]))
        for name in others:
            if stored[name].keywords != stored[first].keywords:
                cause = f"has another input scale than {first}, but the model joins the two"
                raise self._reader.entries[name].error(cause)
        return dict(stored[first].keywords)


def _install(layer: Any, name: str, weight: jq.Quantized) -> None:
    layer.register_buffer(f"{name}_codes", weight.values)
    layer.register_buffer(f"{name}_scale", weight.scale)


def _set_keywords(layer: Any, keywords: dict[str, Any], device: torch.device) -> None:
    """The usual keywords are left out, so that a call can take the short way."""
    if keywords["group"] == (ACTIVATION_BLOCK if layer.scheme == "fp8-block" else PER_ROW):
        del keywords["group"]
    if keywords:
        layer._keywords = {key: keywords[key] for key in keywords if key not in STATIC_INPUTS}
    for key in keywords.keys() & STATIC_INPUTS:
        layer.register_buffer(STATIC_INPUTS[key], from_numpy(np.array(keywords[key])).to(device))
