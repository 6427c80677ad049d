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
from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Array, Shape
from jaxquant._jax.flatten import Flattening, shard_batch_alike, shard_like
from jaxquant._transform.layouts import Layout
from jaxquant._transform.weight import STATE_KEYS, Form, QuantizedWeight
from jaxquant.flax._stacks import possible_stack_axes
from jaxquant.flax._stand_in import StandIn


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

    def flatten(self, codes: Array, *, row_major: bool) -> tuple[Array, Flattening, Flattening]:
        """An array in the codes' layout as `[..., N, K]`, and how N and K were made."""
        inputs = codes.ndim - len(self.contract)
        outputs = inputs - len(self.out)
        n = Flattening.of(codes, outputs, len(self.out), row_major=row_major)
        k = Flattening.of(codes, inputs, len(self.contract), row_major=row_major)
        return n.flatten(k.flatten(codes, inputs), outputs), n, k


Axes = KernelAxes  # its name in pickles of version 0.1


def _unflatten(matrices: Array, n: Flattening, k: Flattening) -> Array:
    return n.unflatten(k.unflatten(matrices, matrices.ndim - 1), matrices.ndim - 2)


def _encode(kernel: Array, scheme: str, axes: KernelAxes) -> tuple[Array, Array]:
    dtype, group = SCHEMES[scheme]
    kernel = kernel.transpose(axes.order(kernel.ndim))
    matrices, n, k = axes.flatten(kernel, row_major=group != jq.PER_ROW)
    q = jq.quantize(matrices, dtype, group=group)
    scale = n.unflatten(q.scale[..., 0], matrices.ndim - 2) if group == jq.PER_ROW else q.scale
    return shard_like(_unflatten(q.values, n, k), kernel), scale


def _keeps_blocks(sizes: Shape, before: Shape) -> bool:
    """Whether the blocks along N or K stay whole when its axes change from `before` to `sizes`."""
    smaller, larger = sorted(map(math.prod, (sizes, before)))
    if sizes == before or larger <= BLOCK:
        return True
    changed = next(axis for axis, size in enumerate(sizes) if size != before[axis])
    return smaller % BLOCK == 0 and math.prod(sizes[:changed]) == 1


@functools.cache
def _encoder(shardings: tuple[Any, Any]) -> Any:
    return jax.jit(_encode, static_argnums=(1, 2), out_shardings=shardings)


def _select_axes(sharding: Any, axes: Sequence[int | None]) -> Any:
    """The sharding, or Flax's annotation, of an array made of these axes of the kernel."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_select_axes(sharding.spec, axes))
    names = [None if axis is None or axis >= len(sharding) else sharding[axis] for axis in axes]
    return jax.P(*names) if isinstance(sharding, jax.P) else tuple(names)


def variable_like(floats: nnx.Variable[Any], array: Array, axes: Sequence[int | None]) -> Any:
    """Holds codes or scales, whose axes are these of `floats`, with its metadata."""
    # Hooks such as `on_get_value` expect floats.
    metadata = {k: v for k, v in floats.get_metadata().items() if not k.endswith("_value")}
    if metadata.get("out_sharding"):
        metadata["out_sharding"] = _select_axes(metadata["out_sharding"], axes)
    return QuantizedVariable.from_metadata(array, metadata)


class QuantizedKernel(StandIn):
    """The `kernel` of a quantised layer. `quantize_model` and the layers make these.

    It can be read as the float kernel's variable could, as in `kernel[...]`, `kernel.T` or
    `2 * kernel`. Each read makes a float copy, in the float kernel's layout. Writing raises.
    """

    # The shapes of one layer's batch, output and input axes. Pickles of version 0.1 lack them.
    _sizes: tuple[Shape, ...] | None = None

    def __init__(self, kernel: nnx.Variable[Any], scheme: str, axes: KernelAxes) -> None:
        floats = kernel[...]
        self.scheme, self.dtype, self._axes = scheme, floats.dtype, axes
        order = axes.order(floats.ndim)
        self._sizes = tuple(tuple(floats.shape[axis] for axis in role) for role in axes)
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

        for name, array, layout in zip(STATE_KEYS[scheme], arrays, layouts, strict=True):
            setattr(self, name, variable_like(kernel, array, layout))

    def _check_layout(self, shape: Shape) -> None:
        """After `nnx.vmap` or `shard_map`, the codes may not line up with their scales."""
        if self._sizes is None:
            return
        own = sum(self._sizes, ())
        if shape[len(shape) - len(own) :] != own and possible_stack_axes(shape, own):
            raise ValueError(
                "this quantised kernel is stacked along an inner axis: use it inside an nnx.scan "
                "or nnx.vmap over that axis"
            )
        found, before = self._axes.split(shape)[1:], self._sizes[1:]
        if self.scheme == "fp8-block" and not all(map(_keeps_blocks, found, before)):
            raise ValueError(
                f"this kernel was quantised with output and input axes {before}, and now has "
                f"{found}, which splits its {BLOCK} x {BLOCK} blocks. Under shard_map, shard only "
                f"the first of those axes, into multiples of {BLOCK}; or leave the sharding to jit"
            )

    def _matrices(
        self, codes: Array, scale: Array, *, row_major: bool = False
    ) -> tuple[jq.Quantized, Flattening, Flattening]:
        self._check_layout(codes.shape)
        group = SCHEMES[self.scheme][1]
        values, n, k = self._axes.flatten(codes, row_major=row_major or group != jq.PER_ROW)
        if group == jq.PER_ROW:
            scale = n.flatten(scale, values.ndim - 2)[..., None]
        return jq.Quantized(values, scale, group=group), n, k

    @property
    def quantized(self) -> jq.Quantized:
        """The weight as `jaxquant.linear` takes it: `[N, K]`, after any stack or batch axes."""
        return self._matrices(*self._arrays(), row_major=True)[0]

    @property
    def shape(self) -> Shape:
        shape = self._arrays()[0].shape
        return tuple(shape[axis] for axis in np.argsort(self._axes.order(len(shape))))

    @property
    def value(self) -> Array:
        codes, scale = self._arrays()
        q, n, k = self._matrices(codes, scale)
        floats = shard_like(_unflatten(jq.dequantize(q, self.dtype), n, k), codes)
        return self._in_float_layout(floats)

    def _in_float_layout(self, array: Array) -> Array:
        return array.transpose(np.argsort(self._axes.order(array.ndim)).tolist())

    def _weight(self) -> QuantizedWeight:
        codes, scale = self._arrays()
        self._check_layout(codes.shape)
        layout = Layout(self.scheme, codes.shape, len(self._axes.out), len(self._axes.contract))
        axes = tuple((axis,) for axis in np.argsort(self._axes.order(codes.ndim)).tolist())
        form = Form(layout, axes, self.dtype.name)
        if isinstance(scale, jax.ShapeDtypeStruct):
            return QuantizedWeight(form, codes, scale.update(shape=layout.scale_shape))
        return QuantizedWeight(form, codes, scale.reshape(layout.scale_shape))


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
    codes, scale = kernel._arrays()
    leading, outputs, inputs = kernel._axes.split(codes.shape)
    batch, contract = ([axis % x.ndim for axis in axes] for axes in (batch, contract))
    found = tuple(x.shape[axis] for axis in (*batch, *contract))
    if found != leading + inputs:
        raise ValueError(
            f"inputs has shape {x.shape}, whose axes {batch + contract} must be "
            f"{leading + inputs} to meet a kernel of shape {kernel.shape}"
        )
    free = [axis for axis in range(x.ndim) if axis not in batch + contract]
    x = jnp.transpose(x, batch + free + contract)
    if bias is not None:
        bias = bias.reshape(leading + outputs)
    codes, x, scale, bias = shard_batch_alike(len(batch), codes, x, scale, bias)
    w, n, k = kernel._matrices(codes, scale)
    x = k.flatten(x, len(batch + free))
    if bias is not None:
        bias = n.flatten(bias, len(batch))

    product: Any = functools.partial(jq.linear, out_dtype=out_dtype)
    for _ in batch:
        product = jax.vmap(product)
    return n.unflatten(product(x, w, bias), x.ndim - 1)
