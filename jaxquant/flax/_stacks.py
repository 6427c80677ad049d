"""Tells from shapes along which axes `nnx.vmap` has stacked layers. Only leading ones convert."""

import itertools
import warnings
from typing import Any

from flax import nnx

from jaxquant._basics.types import Shape

_REMEDY = "call quantize_model inside the function that nnx.vmap maps"


def possible_stack_axes(shape: Shape, unstacked: Shape) -> list[Shape]:
    """Each set of axes whose removal from `shape` leaves `unstacked`."""
    choices = itertools.combinations(range(len(shape)), max(len(shape) - len(unstacked), 0))
    return [
        axes
        for axes in choices
        if tuple(size for axis, size in enumerate(shape) if axis not in axes) == unstacked
    ]


def _declared_shapes(layer: Any) -> tuple[Shape, Shape]:
    """Of one layer's kernel and bias."""
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape), tuple(layer.bias_shape or ())
    if isinstance(layer, nnx.Linear):
        return (layer.in_features, layer.out_features), (layer.out_features,)
    batch = tuple(layer.batch_axis.values())
    return (*batch, *layer.in_features, *layer.out_features), (*batch, *layer.out_features)


def _is_stacked_in_front(shape: Shape, unstacked: Shape) -> bool | None:
    """`None` if the shape fits both answers."""
    if shape[len(shape) - len(unstacked) :] != unstacked:
        return False
    return True if len(possible_stack_axes(shape, unstacked)) == 1 else None


def stacks_to_leave(layers: dict[str, Any]) -> dict[str, str]:
    """The reason for each of these float layers that is, or may be, stacked along an inner axis."""
    in_front: dict[str, bool | None] = {}
    for path, layer in layers.items():
        kernel, bias = _declared_shapes(layer)
        if layer.kernel.ndim > len(kernel):
            in_front[path] = _is_stacked_in_front(layer.kernel.shape, kernel)
            if in_front[path] is None and getattr(layer.bias, "ndim", 0) > len(bias):
                in_front[path] = _is_stacked_in_front(layer.bias.shape, bias)

    # Where its own shapes cannot tell, a layer is taken to be stacked like the others.
    if False in in_front.values():
        verbs = {False: "is", None: "may be"}
        return {
            path: f"it {verbs[answer]} stacked along an inner axis; {_REMEDY}"
            for path, answer in in_front.items()
            if not answer
        }
    if in_front and not any(in_front.values()):
        path = next(iter(in_front))
        warnings.warn(
            f"the kernel of {path or 'the model'} has shape {layers[path].kernel.shape}, which "
            "does not tell which axis stacks the layers. The first is assumed: if it is another, "
            + _REMEDY,
            stacklevel=5,
        )
    return {}
