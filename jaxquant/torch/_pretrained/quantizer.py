"""The quantiser that transformers calls as it builds and fills a model."""

import copy
import re
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION, HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from jaxquant._basics.extras import progress
from jaxquant._models import conversion
from jaxquant.checkpoint._reader import Reader
from jaxquant.torch import _models
from jaxquant.torch._pretrained.filling import Filler
from jaxquant.torch._pretrained.messages import warn_about
from jaxquant.torch._pretrained.planning import Plan, layers_to_quantize, make_plan
from jaxquant.torch._pretrained.renaming import find_steps
from jaxquant.torch._survey import survey

METHOD = "jaxquant"


@register_quantization_config(METHOD)
class JaxquantConfig(QuantizationConfigMixin):
    """Carries the open checkpoint to the quantiser."""

    quant_method: Any

    def __init__(
        self, scheme: str | None = None, reader: Reader | None = None, quant_method: str = METHOD
    ) -> None:
        self.quant_method, self.scheme, self.reader = quant_method, scheme, reader

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "scheme": self.scheme}


@register_quantizer(METHOD)
class JaxquantQuantizer(HfQuantizer):
    """Converts the layers while the model has only shapes, and fills them once it has devices.

    transformers loads everything else. It passes over the weights that no parameter asks for.
    """

    quantization_config: JaxquantConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: JaxquantConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if quantization_config.reader is None:
            raise ValueError("load this model with jaxquant.torch.from_pretrained")
        self._reader, quantization_config.reader = quantization_config.reader, None

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Llama 4's experts become linear layers, as for transformers' own quantisers.
        for path, module in list(model.named_modules()):
            patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
            if patch:
                model.set_submodule(path, patch["module_name"](model.config.get_text_config()))

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """The first call that knows the names of the stored tensors in the model."""
        if "_reader" not in vars(self):  # as when an adapter is loaded later
            return weight_conversions
        steps, unused = find_steps(self._reader.names, weight_conversions, model)
        scheme = self.quantization_config.scheme
        self._wanted = layers_to_quantize(model, scheme) if scheme else {}
        self._skeleton = copy.deepcopy(model)
        self._plan: Plan = make_plan(model, self._reader, steps, self._wanted)

        layers = {model.get_submodule(path): each for path, each in self._plan.layers.items()}
        for layer, (form, scheme) in layers.items():
            blanks = {
                n: each.quantize(getattr(layer, n).detach(), scheme)
                for n, each in form.layouts.items()
            }
            _models.convert(layer, form, blanks, scheme)
            layer._is_being_loaded = True
            for name, blank in blanks.items():  # or transformers would load the stored scales
                layer.register_buffer(f"{name}_scale", blank.scale, persistent=False)
        _models.finish(model, layers)

        # transformers would list every tensor that we read as unused, and what we fill as missing.
        self._ignored = (
            model._keys_to_ignore_on_load_unexpected,
            model._keys_to_ignore_on_load_missing,
        )
        expected = [*(self._ignored[0] or ()), r"rotary_emb\.inv_freq$", r"position_ids$"]
        unused = [name for name in unused if not re.search("|".join(expected), name)]
        warn_about(unused, f"{type(model).__name__} has no use for some stored tensors")
        filled = {"_codes$", *map(re.escape, self._plan.floats)}
        model._keys_to_ignore_on_load_unexpected = {""}
        model._keys_to_ignore_on_load_missing = filled.union(self._ignored[1] or ())
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model._keys_to_ignore_on_load_unexpected, model._keys_to_ignore_on_load_missing = (
            self._ignored
        )
        plan, filler = self._plan, Filler(model, self._skeleton, self._reader)
        for step in {step.key: step for step in plan.floats.values()}.values():
            filler.fill_floats(step)
        for step in progress(plan.steps, "Loading 8-bit layers"):
            filler.fill_layers(step)
        for layer in set(map(model.get_submodule, plan.layers)):
            del layer._is_being_loaded
        warn_about(plan.dequantized, "there is no kernel for these weights, so they are in float")
        warn_about(filler.requantized, "the model cuts these weights' blocks: they have new codes")

        # Layers that share a weight had to be loaded and tied as floats.
        if scheme := self.quantization_config.scheme:
            modules = dict(model.named_modules(remove_duplicate=False))
            unwanted = dict.fromkeys(modules.keys() - self._wanted, conversion.SKIPPED)
            _models.convert_all(model, survey(modules, unwanted, extended=True)[0], scheme)
        del self._reader, self._skeleton, self._plan, self._wanted, self._ignored

    def is_serializable(self) -> bool:
        return True
