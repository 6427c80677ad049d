"""JAX as a `Framework`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from jaxquant._basics.arguments import in_float32_range
from jaxquant._basics.types import Array, Shape
from jaxquant._jax import (
    flatten,
    gated_gradient,
    gradients,
    moe_gradient,
    primitives,
    ragged_gradient,
    rowwise,
    sharding,
    training,
)
from jaxquant._ops import layouts
from jaxquant._ops.framework import Framework

_to_panels = jax.jit(layouts.to_panels, static_argnames="pad")  # or each step copies the weight


class Jax(Framework):
    noun = "JAX array"
    run = staticmethod(primitives.run)
    straight_through = staticmethod(gradients.straight_through)
    ragged_straight_through = staticmethod(ragged_gradient.straight_through)
    moe_gradients = staticmethod(moe_gradient.moe_gradients)
    gated_activation = staticmethod(gated_gradient.gated_activation)
    unless_differentiated = staticmethod(gradients.unless_differentiated)
    rowwise = staticmethod(rowwise.rowwise)
    with_float_backward = staticmethod(training.with_float_backward)
    with_8_bit_backward = staticmethod(training.with_8_bit_backward)
    tokens_of = staticmethod(training.tokens_of)
    runs_of = staticmethod(training.runs_of)
    broadcast_to = staticmethod(jnp.broadcast_to)
    permute = staticmethod(jnp.transpose)
    as_matrix = staticmethod(flatten.as_matrix)

    def stop_gradient(self, array: Array | None) -> Array:
        return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array

    def is_on_one_cpu(self, array: Array) -> bool:
        # A traced array may be on any of the devices.
        devices = jax.devices() if isinstance(array, jax.core.Tracer) else array.devices()
        return [device.platform for device in devices] == ["cpu"]

    def is_off_cpu(self, array: Array) -> bool:
        if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
            return False
        return any(device.platform != "cpu" for device in array.devices())

    def device(self, array: Array) -> Hashable | None:
        if isinstance(array, jax.core.Tracer) or not getattr(array, "committed", False):
            return None
        return tuple(sorted(array.devices(), key=lambda device: device.id))

    def asarray(self, array: Array) -> Array:
        return array if isinstance(array, jax.Array) else jnp.asarray(array)

    def astype(self, array: Array, dtype: str) -> Array:
        return jnp.asarray(array, dtype)

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        devices = self.device(like)
        device = devices[0] if isinstance(devices, tuple) and len(devices) == 1 else None
        return jnp.full(shape, value, dtype, device=device)

    def scalar_operand(self, value: float, least: float, like: Array) -> Array | None:
        return self.full((), max(in_float32_range(value), least), "float32", like)

    def pad(self, array: Array, shape: Shape) -> Array:
        return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])

    def is_column_major(self, matrix: Array) -> bool:
        return False

    def copy(self, array: Array) -> Array:
        return jnp.copy(array)

    def to_panels(self, weight: Array) -> Array:
        return _to_panels(weight, self.pad)

    def pick(self, stack: Array, index: Array | None) -> Array:
        if index is None:
            return stack
        return jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)

    def float_linear(
        self, x: Array, w: Array, bias: Array | None, index: Array | None, out_dtype: str
    ) -> Array:
        w = self.pick(w, index)
        if x.dtype != w.dtype:
            x, w = self.astype(x, "float32"), self.astype(w, "float32")
        out = jax.lax.dot_general(
            x,
            w,
            (((x.ndim - 1,), (1,)), ((), ())),
            preferred_element_type=None if bias is None and x.dtype == out_dtype else "float32",
            out_sharding=sharding.float_product_sharding(x, w),
        )
        if bias is not None:
            out += sharding.bias_rows(bias, out)
        return out.astype(out_dtype)


JAX = Jax()
