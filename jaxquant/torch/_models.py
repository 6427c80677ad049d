"""Takes a torch model to 8 bits."""

from collections.abc import Iterable
from typing import Any

from torch import nn

import jaxquant as jq
from jaxquant._api.weights import check_scheme
from jaxquant._basics.arguments import as_flag
from jaxquant._models import conversion
from jaxquant._models.conversion import Report
from jaxquant.torch._extended import Form, replacement_class
from jaxquant.torch._layers import QuantizedLinear, _restore_floats
from jaxquant.torch._module import QuantizedModule, is_subclassed
from jaxquant.torch._survey import LINEAR, calls_linear, routers, survey


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's own encoder would hand the weights to one fused float kernel."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(each, QuantizedModule) for each in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0


def convert(layer: Any, form: Form, weights: dict[str, jq.Quantized], scheme: str) -> None:
    if form == LINEAR:
        layer.__class__ = conversion.quantized_class(type(layer), QuantizedLinear)
    else:
        layer.__class__ = replacement_class(layer.__class__, form)
    layer._adopt(weights, scheme)


def finish(model: nn.Module, converted: Iterable[nn.Module]) -> None:
    _close_fast_paths(model)
    if any(map(is_subclassed, converted)):
        model.register_load_state_dict_pre_hook(_restore_floats)


def convert_all(model: nn.Module, forms: dict[str, Form], scheme: str) -> tuple[int, int]:
    """Quantises the layers at these paths, and returns their weights' bytes before and after."""
    sharing: dict[tuple[int, ...], dict[nn.Module, Form]] = {}
    for path, form in forms.items():
        layer = model.get_submodule(path)
        key = tuple(id(getattr(layer, name)) for name in form.layouts)
        sharing.setdefault(key, {})[layer] = form
    before = after = 0
    for layers in sharing.values():  # each float weight is freed before the next is quantised
        first, weights = next(iter(layers)), []
        for name, layout in layers[first].layouts.items():
            weights.append(layout.quantize(getattr(first, name).detach(), scheme))
            before += getattr(first, name).nbytes
            after += weights[-1].values.nbytes + weights[-1].scale.nbytes
        for layer, form in layers.items():
            convert(layer, form, dict(zip(form.layouts, weights, strict=True)), scheme)
    finish(model, map(model.get_submodule, forms))
    return before, after


def _share_in_8_bits(model: nn.Module) -> float:
    layers = (each for each in model.modules() if isinstance(each, QuantizedModule))
    codes = {layer.get_buffer(f"{name}_codes") for layer in layers for name in layer._layouts}
    floats = (each for each in model.parameters() if not nn.parameter.is_lazy(each))
    coded = sum(each.numel() for each in codes)
    return coded / max(coded + sum(each.numel() for each in floats if each.ndim > 1), 1)


def quantize_model(
    model: nn.Module, scheme: str, *, skip: str | Iterable[str] = (), extended: bool = False
) -> Report:
    """Turns each `Linear` of `model` into a `QuantizedLinear`, in place.

    Args:
        scheme: `"int8"`, `"fp8"` or `"fp8-block"`.
        skip: glob patterns over the paths of `named_modules`. All that is inside a match is left.
        extended: also converts transformers' fused experts, and layers such as GPT-2's `Conv1D`,
            whose own `forward` does a linear layer's work.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_scheme(scheme)
    extended = as_flag("extended", extended)
    modules = dict(model.named_modules(remove_duplicate=False))
    unwanted = dict.fromkeys(conversion.skipped_paths(skip, modules), conversion.SKIPPED)
    if extended:  # which only adds to what is converted: a `Linear` that routes needs `skip`
        own = (path for path in routers(modules) if not calls_linear(modules[path]))
        unwanted = dict.fromkeys(own, "it is a router") | unwanted
    forms, left = survey(modules, unwanted, extended=extended)
    before, after = convert_all(model, forms, scheme)
    report = Report(
        scheme=scheme,
        converted=tuple(forms),
        left=left,
        bytes_before=before,
        bytes_after=after,
        share=_share_in_8_bits(model),
    )
    if not extended:
        remedy = "With extended=True, it also converts experts, Conv1D and the like"
        conversion.warn_if_mostly_float(report, remedy)
    return report
