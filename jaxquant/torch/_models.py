"""Takes a torch model to 8 bits."""

from collections.abc import Iterable

import torch
from torch import nn

import jaxquant as jq
from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import FLOATS, dtype_name
from jaxquant._models import conversion
from jaxquant._models.conversion import Report
from jaxquant.torch._layers import QuantizedLinear, _restore_floats, is_subclassed


def _obstacle(layer: nn.Module, parent: nn.Module | None) -> str | None:
    weight = layer._parameters.get("weight")
    if isinstance(layer, QuantizedLinear):
        return conversion.ALREADY
    if not isinstance(layer, nn.Linear):
        return f"{type(layer).__name__} is not a Linear"
    if weight is None:
        return "its weight is computed, by a parametrisation or a hook"
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain parameter"
    if dtype_name(weight.dtype) not in FLOATS or weight.ndim != 2:
        return f"its weight is {dtype_name(weight.dtype)} {list(weight.shape)}"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"there are no kernels for {weight.device.type}"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight, and never calls it"
    if "forward" in vars(layer) or conversion.bypasses(type(layer), nn.Linear, "forward"):
        return "it has its own forward, which does not call super().forward"
    return None


def _holds_matrix(module: nn.Module) -> bool:
    parameters = module.parameters(recurse=False)
    return any(nn.parameter.is_lazy(each) or each.ndim > 1 for each in parameters)


def _layers_to_leave(modules: dict[str, nn.Module], skipped: set[str]) -> dict[str, str]:
    left = {}
    for path, module in modules.items():
        if isinstance(module, nn.Linear) or _holds_matrix(module):
            parent = modules[path.rpartition(".")[0]] if path else None
            if reason := conversion.SKIPPED if path in skipped else _obstacle(module, parent):
                left[path] = reason

    linear = {path for path, module in modules.items() if isinstance(module, nn.Linear)}
    owners: dict[object, list[str]] = {}
    for path, module in modules.items():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                owner = path if name == "weight" else f"{path}.{name}".lstrip(".")
                owners.setdefault(id(tensor), []).append(owner)
    conversion.leave_tied_layers(left, owners.values(), linear)
    return left


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's own encoder would hand the weights to one fused float kernel."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(each, QuantizedLinear) for each in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0


def quantize_model(model: nn.Module, scheme: str, *, skip: str | Iterable[str] = ()) -> Report:
    """Turns each `Linear` of `model` into a `QuantizedLinear`, in place.

    Args:
        scheme: `"int8"`, `"fp8"` or `"fp8-block"`.
        skip: glob patterns over the paths of `named_modules`. All that is inside a match is left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_scheme(scheme)
    modules = dict(model.named_modules(remove_duplicate=False))
    left = _layers_to_leave(modules, conversion.skipped_paths(skip, modules))
    converted = [
        p for p, module in modules.items() if isinstance(module, nn.Linear) and p not in left
    ]

    sharing: dict[int, dict[nn.Module, None]] = {}
    for path in converted:
        sharing.setdefault(id(modules[path].weight), {})[modules[path]] = None
    before = after = 0
    for layers in sharing.values():  # each float weight is freed before the next is quantised
        floats: torch.Tensor = next(iter(layers)).weight.detach()  # type: ignore[operator]
        weight = jq.quantize_weight(floats, scheme, contract_axes=1)
        before += floats.nbytes
        after += weight.values.nbytes + weight.scale.nbytes
        for layer in layers:
            layer.__class__ = conversion.quantized_class(type(layer), QuantizedLinear)
            layer._adopt(weight, scheme)  # type: ignore[operator]
    _close_fast_paths(model)
    if any(is_subclassed(modules[path]) for path in converted):
        model.register_load_state_dict_pre_hook(_restore_floats)
    return Report(
        scheme=scheme, converted=tuple(converted), left=left, bytes_before=before, bytes_after=after
    )
