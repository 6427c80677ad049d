"""Quantises the linear layers of a Flax NNX model."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import FLOATS, dtype_name
from jaxquant._models import conversion
from jaxquant._models.conversion import Report
from jaxquant.flax._example import quantize_by_example
from jaxquant.flax._graph import share_in_8_bits, walk
from jaxquant.flax._kernel import QuantizedKernel
from jaxquant.flax._layers import (
    QuantizedEinsum,
    QuantizedLinear,
    QuantizedLinearGeneral,
    kernel_axes,
)
from jaxquant.flax._overrides import find_override
from jaxquant.flax._stacks import stacks_to_leave
from jaxquant.flax._stand_in import StandIn

_CLASSES = {
    nnx.Linear: QuantizedLinear,
    nnx.LinearGeneral: QuantizedLinearGeneral,
    nnx.Einsum: QuantizedEinsum,
}


def _base_class(layer: Any) -> Any:
    return next((base for base in _CLASSES if isinstance(layer, base)), None)


def _reason_to_leave(layer: Any) -> str | None:
    if (base := _base_class(layer)) is None:
        return f"{conversion.class_name(layer)} is not an nnx.Linear, LinearGeneral or Einsum"
    if isinstance(layer.kernel, StandIn):
        return conversion.ALREADY
    if not isinstance(layer.kernel, nnx.Variable) or not hasattr(layer.kernel.get_value(), "dtype"):
        return "its kernel is not a variable that holds an array"
    for dtype in (layer.kernel.dtype, layer.dtype, layer.preferred_element_type):
        if dtype is not None and dtype_name(jnp.dtype(dtype)) not in FLOATS:
            return f"it works in {jnp.dtype(dtype)}"
    if reason := find_override(layer):
        return reason
    if conversion.bypasses(type(layer), base, "__call__"):
        return "it has its own __call__, which does not call super().__call__"
    try:
        kernel_axes(layer)
    except ValueError as error:
        return str(error)
    return None


def _holds_matrix(module: Any) -> bool:
    parameters = (each for each in vars(module).values() if isinstance(each, nnx.Param))
    return any(getattr(each, "ndim", 0) > 1 for each in parameters)


def _layers_to_leave(nodes: dict[str, Any], skip: str | Iterable[str]) -> dict[str, str]:
    modules = {path: node for path, node in nodes.items() if isinstance(node, nnx.Pytree)}
    skipped = conversion.skipped_paths(skip, modules)
    rewritten = {
        id(node): f"{conversion.class_name(wrapper)} rewrites its kernel"
        for wrapper in modules.values()
        if isinstance(wrapper, nnx.WeightNorm | nnx.SpectralNorm)
        for _, node in walk(wrapper)
    }
    left = {}
    for path, module in modules.items():
        if _base_class(module) or _holds_matrix(module):
            reason = _reason_to_leave(module) or rewritten.get(id(module))
            if reason := conversion.SKIPPED if path in skipped else reason:
                left[path] = reason

    linear = {path for path, module in modules.items() if _base_class(module)}
    left |= stacks_to_leave({p: m for p, m in modules.items() if p in linear and p not in left})
    kernels = {f"{path}.kernel".lstrip("."): path for path in linear}
    owners: dict[int, list[str]] = {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Variable):
            owners.setdefault(id(node), []).append(kernels.get(path, path))
    for paths in owners.values():
        chosen = [path for path in paths if path in linear and path not in left]
        if len({kernel_axes(modules[path]) for path in chosen}) > 1:
            left |= dict.fromkeys(chosen, "its kernel is tied to one that is used another way")
    conversion.leave_tied_layers(left, owners.values(), linear)
    return left


def _quantize_layers(model: nnx.Module, scheme: str, skip: str | Iterable[str]) -> Report:
    left = _layers_to_leave(dict(walk(model)), skip)
    layers = {path: node for path, node in walk(model) if _base_class(node) and path not in left}

    sharing: dict[int, dict[int, Any]] = {}
    for path, layer in layers.items():
        if isinstance(layer.kernel.get_value(), jax.ShapeDtypeStruct):
            raise TypeError(
                f"model is abstract, at {path!r}: call quantize_model inside the function that "
                "nnx.eval_shape is given"
            )
        sharing.setdefault(id(layer.kernel), {})[id(layer)] = layer
    before = after = 0
    for group in sharing.values():  # each float kernel is freed before the next is quantised
        first = next(iter(group.values()))
        kernel = QuantizedKernel(first.kernel, scheme, kernel_axes(first))
        before += first.kernel.size * first.kernel.dtype.itemsize
        after += sum(array.size * array.dtype.itemsize for array in kernel._arrays())
        for layer in group.values():
            layer.kernel = kernel
            cls = conversion.quantized_class(type(layer), _CLASSES[_base_class(layer)])
            object.__setattr__(layer, "__class__", cls)
    return Report(
        scheme=scheme,
        converted=tuple(layers),
        left=left,
        bytes_before=before,
        bytes_after=after,
        share=share_in_8_bits(model),
    )


def quantize_model(
    model: nnx.Module,
    scheme: str,
    *,
    skip: str | Iterable[str] = (),
    example: tuple[Any, ...] | None = None,
) -> Report:
    """Takes the weights of `model` to 8 bits, in place.

    Args:
        scheme: `"int8"`, `"fp8"` or `"fp8-block"`.
        skip: glob patterns over paths such as `blocks.0.mlp.up`. A match is left whole.
        example: arguments to `model(...)`. The weights are then the variables that this call
            multiplies, whatever holds them. Without it, they are the kernels of each `Linear`,
            `LinearGeneral` and `Einsum`.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a flax.nnx.Module, got {type(model).__name__}")
    check_scheme(scheme)
    if example is not None:
        return quantize_by_example(model, scheme, skip, example)
    report = _quantize_layers(model, scheme, skip)
    conversion.warn_if_mostly_float(
        report, "With example=, a tuple of arguments to the model, it finds weights in any layer"
    )
    return report
