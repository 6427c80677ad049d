"""torch as a `Framework`. This module is imported when the first tensor arrives."""

import json
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from jaxquant._basics import pytrees
from jaxquant._basics.arguments import in_float32_range
from jaxquant._basics.types import Array, Shape
from jaxquant._ops import layouts
from jaxquant._ops.framework import Framework
from jaxquant._ops.operation import Operation
from jaxquant._torch import (
    bridge,
    gated_gradient,
    gradients,
    moe_gradient,
    private,
    ragged_gradient,
    training,
)
from jaxquant._torch.operators import OPERATORS


class Torch(Framework):
    noun = "torch tensor"
    straight_through = staticmethod(gradients.straight_through)
    ragged_straight_through = staticmethod(ragged_gradient.straight_through)
    moe_gradients = staticmethod(moe_gradient.moe_gradients)
    gated_activation = staticmethod(gated_gradient.gated_activation)
    unless_differentiated = staticmethod(gradients.unless_differentiated)
    rowwise = staticmethod(gradients.unless_differentiated)
    with_float_backward = staticmethod(training.with_float_backward)
    with_8_bit_backward = staticmethod(training.with_8_bit_backward)
    tokens_of = staticmethod(training.tokens_of)
    runs_of = staticmethod(training.runs_of)
    pick = staticmethod(bridge.pick)
    is_column_major = staticmethod(bridge.is_column_major)

    def run(
        self, operation: Operation, options: Any, **inputs: Array | None
    ) -> tuple[Array | None, ...]:
        if operation.steps:
            return tuple(operation.steps(self.run, options, **inputs))
        slots = [inputs.pop(name, None) for name in operation.inputs]
        assert not inputs, "the operation has no such input"
        # The operator applies the rule too, but torch.compile would wrap its errors.
        specs = bridge.apply_rule(operation, options, slots).results
        gradients.refuse_tangents(*slots)
        results = iter(OPERATORS[operation.name](*slots, *options))
        return tuple(None if spec is None else next(results) for spec in specs)

    def stop_gradient(self, array: Array | None) -> Array:
        return array.detach() if array is not None and array.requires_grad else array

    def is_on_one_cpu(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def is_off_cpu(self, array: Array) -> bool:
        return not array.is_cpu

    def device(self, array: Array) -> Hashable | None:
        device: torch.device = array.device
        return device

    def asarray(self, array: Array) -> Array:
        return array

    def astype(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(torch, dtype))

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        return like.new_full(shape, value, dtype=getattr(torch, dtype))

    def scalar_operand(self, value: float, least: float, like: Array) -> Array | None:
        if not torch.compiler.is_compiling():
            return None
        # `full` would specialise on the value, and in torch 2.11 so would arithmetic in Python.
        number = value if isinstance(value, float) else in_float32_range(value)
        return (self.full((), 1, "float32", like) * number).clamp(min=least)

    def broadcast_to(self, array: Array, shape: Shape) -> Array:
        return array.expand(shape).contiguous()

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.permute(*axes)

    def as_matrix(self, array: Array, row_axes: int, batch_axes: int = 0) -> Array:
        batch, rest = array.shape[:batch_axes], array.shape[batch_axes:]
        return array.reshape(*batch, math.prod(rest[:row_axes]), math.prod(rest[row_axes:]))

    def pad(self, array: Array, shape: Shape) -> Array:
        # Inductor cannot mask fp8.
        if array.dtype == torch.float8_e4m3fn and not array.requires_grad:
            return self.pad(array.view(torch.int8), shape).view(array.dtype)
        padded = array.new_zeros(shape)
        padded[tuple(slice(size) for size in array.shape)] = array
        return padded

    def copy(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def to_panels(self, weight: Array) -> Array:
        return self.copy(layouts.to_panels(weight, self.pad))

    def float_linear(
        self, x: Array, w: Array, bias: Array | None, index: Array | None, out_dtype: str
    ) -> Array:
        w = bridge.pick(w, index)
        dtype = getattr(torch, out_dtype)
        if any(t is not None and t.dtype != dtype for t in (x, w, bias)):
            x, w, bias = x.float(), w.float(), None if bias is None else bias.float()
        return torch.nn.functional.linear(x, w, bias).to(dtype)


def _register_pytree(cls: type[pytrees.Pytree]) -> None:
    def flatten(tree: pytrees.Pytree) -> tuple[list[Any], Any]:
        # To torch, unlike JAX, `None` would be a leaf.
        fields = tuple(name for name in cls._arrays if getattr(tree, name) is not None)
        return [getattr(tree, name) for name in fields], (fields, tree._static_values())

    def flatten_with_keys(tree: pytrees.Pytree) -> tuple[list[Any], Any]:
        leaves, context = flatten(tree)
        return list(zip(map(private.pytree.GetAttrKey, context[0]), leaves, strict=True)), context

    def unflatten(leaves: Any, context: Any) -> pytrees.Pytree:
        fields, static = context
        arrays = dict(zip(fields, leaves, strict=True))
        return cls._unflatten(static, [arrays.get(name) for name in cls._arrays])

    private.pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"jaxquant.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=pytrees.static_from_json,
    )
    # An exported program stores its example inputs, in older files under a private module's name.
    torch.serialization.add_safe_globals([cls])
    if cls.__module__ == "jaxquant":
        old_name = f"jaxquant._{cls.__name__.lower()}.{cls.__name__}"
        torch.serialization.add_safe_globals([(cls, old_name)])


pytrees.for_each_class(_register_pytree)
TORCH = Torch()
