"""A layer's kernel in 8 bits: what is stored, how it is sharded, and its product."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.types import Array, Shape

# The keys in a saved state. Each scheme has its own pair, so it cannot load another's state.
_STATE_KEYS = {
    "int8": ("int8", "channel_scale"),
    "fp8": ("fp8", "channel_scale"),
    "fp8-block": ("fp8", "block_scale"),
}
_ARRAY_ATTRIBUTES = {name for name in dir(jax.Array) if not name.startswith("_")}


class QuantizedVariable(nnx.Variable[Any]):
    """Codes or scales. It is not an `nnx.Param`, so optimisers and `nnx.grad` ignore it."""


class KernelAxes(NamedTuple):
    """The float kernel's axes by role. They are negative, as `nnx.vmap` may add leading axes."""

    batch: tuple[int, ...]
    out: tuple[int, ...]
    contract: tuple[int, ...]

    def order(self, rank: int) -> list[int]:
        """The permutation from the float kernel's axes to those of the codes."""
        own = [rank + axis for axis in (*self.batch, *self.out, *self.contract)]
        return [*range(rank - len(own)), *own]

    def split(self, codes: Shape) -> tuple[Shape, Shape, Shape]:
        """The leading, output and input parts of the codes' shape."""
        inputs = len(codes) - len(self.contract)
        outputs = inputs - len(self.out)
        return codes[:outputs], codes[outputs:inputs], codes[inputs:]


Axes = KernelAxes  # its name in pickles of version 0.1


def _encode(kernel: Array, scheme: str, axes: KernelAxes) -> tuple[Array, Array]:
    kernel = kernel.transpose(axes.order(kernel.ndim))
    leading, outputs, inputs = axes.split(kernel.shape)
    dtype, group = SCHEMES[scheme]
    matrices = kernel.reshape(*leading, math.prod(outputs), math.prod(inputs))
    q = jq.quantize(matrices, dtype, group=group)
    scale = q.scale[..., 0].reshape(leading + outputs) if group == jq.PER_ROW else q.scale
    return q.values.reshape(kernel.shape), scale


@functools.cache
def _encoder(shardings: tuple[Any, Any]) -> Any:
    return jax.jit(_encode, static_argnums=(1, 2), out_shardings=shardings)


def _select_axes(sharding: Any, axes: Sequence[int | None]) -> Any:
    """The sharding, or Flax's annotation, of an array made of these axes of the kernel."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_select_axes(sharding.spec, axes))
    names = [None if axis is None or axis >= len(sharding) else sharding[axis] for axis in axes]
    return jax.P(*names) if isinstance(sharding, jax.P) else tuple(names)


class QuantizedKernel(nnx.Module):
    """The `kernel` of a quantised layer. `quantize_model` and the layers make these.

    It can be read as the float kernel's variable could, as in `kernel[...]`, `kernel.T` or
    `2 * kernel`. Each read makes a float copy, in the float kernel's layout.
    """

    def __init__(self, kernel: nnx.Variable[Any], scheme: str, axes: KernelAxes) -> None:
        floats = kernel[...]
        self.scheme, self.dtype, self._axes = scheme, floats.dtype, axes
        order = axes.order(floats.ndim)
        leading, outputs, _ = axes.split(tuple(order))
        layouts = order, (*leading, *((None, None) if scheme == "fp8-block" else outputs))

        placed = jax.typeof(floats) if isinstance(floats, jax.core.Tracer) else floats
        sharding = getattr(placed, "sharding", None)
        if isinstance(floats, jax.core.Tracer) or not isinstance(sharding, NamedSharding):
            arrays = _encoder((None, None))(floats, scheme, axes)
            if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
                arrays = jax.sharding.reshard(
                    arrays, tuple(_select_axes(sharding, a) for a in layouts)
                )
        else:
            arrays = _encoder(tuple(_select_axes(sharding, a) for a in layouts))(
                floats, scheme, axes
            )

        for name, array, layout in zip(_STATE_KEYS[scheme], arrays, layouts, strict=True):
            # Hooks such as `on_get_value` expect floats, and have already been applied.
            metadata = {k: v for k, v in kernel.get_metadata().items() if not k.endswith("_value")}
            if metadata.get("out_sharding"):
                metadata["out_sharding"] = _select_axes(metadata["out_sharding"], layout)
            setattr(self, name, QuantizedVariable.from_metadata(array, metadata))

    def __setattr__(self, name: str, value: Any) -> None:
        # `nnx.update` would silently add another scheme's variables beside this one's.
        own = _STATE_KEYS.get(vars(self).get("scheme", ""))
        if own and name not in own and any(name in names for names in _STATE_KEYS.values()):
            raise ValueError(
                f"the state has kernel/{name}, but a kernel in {self.scheme} holds "
                f"{' and '.join(own)}. The model may be partly updated: build it again, with the "
                "state's scheme"
            )
        super().__setattr__(name, value)

    def _arrays(self) -> tuple[Array, Array]:
        codes, scale = (getattr(self, name)[...] for name in _STATE_KEYS[self.scheme])
        return codes, scale

    @property
    def quantized(self) -> jq.Quantized:
        """The weight as `jaxquant.linear` takes it: `[N, K]`, after any stack or batch axes."""
        codes, scale = self._arrays()
        leading, outputs, inputs = self._axes.split(codes.shape)
        group = SCHEMES[self.scheme][1]
        if group == jq.PER_ROW:
            scale = scale.reshape(*leading, math.prod(outputs))[..., None]
        values = codes.reshape(*leading, math.prod(outputs), math.prod(inputs))
        return jq.Quantized(values, scale, group=group)

    @property
    def shape(self) -> Shape:
        shape = self._arrays()[0].shape
        return tuple(shape[axis] for axis in np.argsort(self._axes.order(len(shape))))

    @property
    def value(self) -> Array:
        shape = self._arrays()[0].shape
        floats = jq.dequantize(self.quantized, self.dtype).reshape(shape)
        return floats.transpose(np.argsort(self._axes.order(len(shape))).tolist())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_value(self) -> Array:
        return self.value

    def __getitem__(self, index: Any) -> Array:
        return self.value[index]

    def __jax_array__(self) -> Array:
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype)

    def __getattr__(self, name: str) -> Any:
        if name not in _ARRAY_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.value, name)


def _forward_operator(name: str) -> None:
    def operator(kernel: QuantizedKernel, *other: Any) -> Array:
        return getattr(kernel.value, name)(*other)

    setattr(QuantizedKernel, name, operator)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    _forward_operator(f"__{_name}__")
    _forward_operator(f"__r{_name}__")
_forward_operator("__neg__")
_forward_operator("__abs__")


def multiply(
    kernel: QuantizedKernel,
    x: Array,
    batch: Sequence[int],
    contract: Sequence[int],
    bias: Array | None,
    out_dtype: Any,
) -> Array:
    """Multiplies `x`, whose batch and contracting axes are given, by the kernel.

    The result's axes are in `dot_general`'s order: batch, the rest of `x`, the kernel's outputs.
    The bias has the shape of the kernel's batch and output axes.
    """
    leading, outputs, inputs = kernel._axes.split(kernel._arrays()[0].shape)
    batch, contract = ([axis % x.ndim for axis in axes] for axes in (batch, contract))
    found = tuple(x.shape[axis] for axis in (*batch, *contract))
    if found != leading + inputs:
        raise ValueError(
            f"inputs has shape {x.shape}, whose axes {batch + contract} must be "
            f"{leading + inputs} to meet a kernel of shape {kernel.shape}"
        )
    free = [axis for axis in range(x.ndim) if axis not in batch + contract]
    x = jnp.transpose(x, batch + free + contract)
    x = x.reshape(*x.shape[: len(batch + free)], math.prod(inputs))
    if bias is not None:
        bias = bias.reshape(*leading, math.prod(outputs))

    product: Any = functools.partial(jq.linear, out_dtype=out_dtype)
    for _ in batch:
        product = jax.vmap(product)
    out = product(x, kernel.quantized, bias)
    return out.reshape(out.shape[:-1] + outputs)
