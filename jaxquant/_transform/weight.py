"""The pytree node that takes the place of a float weight."""

import json
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._api.quantized import Quantized, describe
from jaxquant._basics.pytrees import static_from_json
from jaxquant._basics.types import Array, Shape
from jaxquant._jax.sharding import explicit_spec, partition_spec
from jaxquant._transform import arrays, shards
from jaxquant._transform.codes import Codes
from jaxquant._transform.layouts import Axes, Layout
from jaxquant._transform.views import Digit, View

# The keys in a saved state. Each scheme has its own pair, so it cannot load another's state.
STATE_KEYS = {
    "int8": ("int8", "channel_scale"),
    "fp8": ("fp8", "channel_scale"),
    "fp8-block": ("fp8", "block_scale"),
}


def named_sharding(array: Any) -> jax.NamedSharding | None:
    """As far as it is known: a traced array shows only its explicit axes."""
    placed = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    sharding = getattr(placed, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty else None


def shard_counts(array: Any) -> Shape:
    if (sharding := named_sharding(array)) is None:
        return (1,) * len(array.shape)
    return arrays.shard_counts(shards.axis_spec(sharding.spec, array.ndim), sharding.mesh)


class Hint(tuple[int, ...]):
    """The codes' shard counts, for a trace, which cannot see automatic axes.

    Results do not depend on them, so trees that differ only in these have one structure.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple)

    def __hash__(self) -> int:
        return 0


class Form(NamedTuple):
    """All of a weight but its arrays."""

    layout: Layout
    axes: Axes
    dtype: str

    @property
    def order(self) -> list[int]:
        """The axes of the codes, in the float weight's order."""
        return [axis for own in self.axes for axis in own]

    @property
    def pieces(self) -> list[Shape]:
        """The sizes into which each axis of the float weight is split."""
        return [tuple(self.layout.sizes[axis] for axis in own) for own in self.axes]

    @property
    def shape(self) -> Shape:
        return tuple(map(math.prod, self.pieces))

    def for_codes(self, sizes: Shape) -> "Form":
        """After `vmap` or `scan` has added or taken leading axes, or `shard_map` has cut some."""
        layout, axes, added = self.layout, self.axes, len(sizes) - len(self.layout.sizes)
        if sizes == layout.sizes:
            return self
        fits = -added <= layout.stack and all(axes[a] == (a,) for a in range(-added))
        kept = (tuple(axis + added for axis in own) for own in axes[max(-added, 0) :])
        axes = (*((axis,) for axis in range(added)), *kept)
        for axis in range(layout.stack, len(layout.sizes)) if fits else ():
            whole, size = layout.sizes[axis], sizes[axis + added]
            is_shard = whole % size == 0 and layout.can_shard(axis, whole // size)
            fits &= size == whole or (
                is_shard and bool(jax.sharding.get_abstract_mesh().manual_axes)
            )
        if not fits:
            raise ValueError(
                f"an 8-bit weight of shape {self.shape} has codes of shape {layout.sizes}, which "
                f"have become {sizes}. Only layers along its leading axes, and shards that hold "
                "whole blocks, can be taken from outside: do anything else inside the function"
            )
        return Form(layout._replace(sizes=sizes), axes, self.dtype)


class QuantizedWeight:
    """A float array of this `shape` and `dtype`, in 8 bits. `quantize_fn` multiplies with it."""

    __slots__ = "_codes", "_form", "_hint", "_scale"

    def __init__(self, form: Form, codes: Array, scale: Array, hint: Shape = ()) -> None:
        """Checks nothing: a transformation may put anything in the place of an array."""
        if not isinstance(codes, jax.core.Tracer) and named_sharding(codes):
            hint = shard_counts(codes)
        self._form, self._codes, self._scale, self._hint = form, codes, scale, Hint(hint)

    @property
    def form(self) -> Form:
        return self._form.for_codes(self._codes.shape)

    @property
    def scheme(self) -> str:
        return self._form.layout.scheme

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self._form.dtype)

    @property
    def nbytes(self) -> int:
        return int(sum(each.size * each.dtype.itemsize for each in (self._codes, self._scale)))

    @property
    def sharding(self) -> Any:
        """That of the floats."""
        if (sharding := named_sharding(self._codes)) is None:
            return self._codes.sharding
        spec = shards.axis_spec(sharding.spec, self._codes.ndim)
        merged = tuple(sum((spec[axis] for axis in own), ()) for own in self.form.axes)
        return sharding.update(spec=partition_spec(merged))

    @property
    def quantized(self) -> Quantized:
        """`[*batch, N, K]`, as `linear` takes it."""
        form = self.form
        order = [axis for axis in form.order if axis < form.layout.stack]
        matrices = self.codes().matrices(row_major=True)[0]
        stacked: Quantized = jax.tree.map(lambda a: a.transpose(*order, -2, -1), matrices)
        return stacked

    def dequantize(self) -> Array:
        floats = self.codes().dequantize().transpose(self.form.order)
        return arrays.conform(floats, jax.typeof(self.as_floats()))

    def as_floats(self) -> jax.ShapeDtypeStruct:
        """What a function is traced with."""
        aval, form = jax.typeof(self._codes), self.form
        spec = explicit_spec(aval)
        merged = partition_spec(tuple(sum((spec[axis] for axis in own), ()) for own in form.axes))
        sharding = None if aval.sharding.mesh.empty else aval.sharding.update(spec=merged)
        kind = aval.manual_axis_type
        return jax.ShapeDtypeStruct(
            form.shape, form.dtype, sharding=sharding, manual_axis_type=kind
        )

    def codes(self) -> Codes:
        layout = self.form.layout
        if self._scale.shape != layout.scale_shape:
            raise ValueError(
                f"an 8-bit weight's codes of shape {layout.sizes} need scales of shape "
                f"{layout.scale_shape}, got {self._scale.shape}: cut or shard the two alike"
            )
        counts = shard_counts(self._codes)
        if max(counts) == 1 and self._hint and layout.sizes == self._form.layout.sizes:
            counts = tuple(self._hint)
        return Codes(self._codes, self._scale, layout, self._form.dtype, counts)

    def view(self) -> View:
        """All of the codes, in the shape of the floats."""
        form = self.form
        view, changes = View.of(self.codes(), form.layout.sizes, form.axes), dict[Digit, Digit]()
        for digit, whole in zip(view.digits[::-1], self._form.layout.sizes[::-1], strict=False):
            if digit.size < whole:
                changes[digit] = digit._replace(over=shards.OUTER_MESH)
        return view.with_digits(changes) if changes else view

    def __repr__(self) -> str:
        if getattr(self._codes, "shape", None) != self._form.layout.sizes:
            return f"QuantizedWeight({self.scheme}, codes={describe(self._codes)})"
        return f"QuantizedWeight({self.scheme}, {describe(self)})"


def _flatten(weight: QuantizedWeight) -> Any:
    return (weight._codes, weight._scale), (weight._form, weight._hint)


def _unflatten(static: tuple[Form, Hint], children: Any) -> QuantizedWeight:
    (form, hint), (codes, scale) = static, children
    return QuantizedWeight(form, codes, scale, hint)


def _flatten_with_keys(weight: QuantizedWeight) -> Any:
    children, static = _flatten(weight)
    return zip(map(jax.tree_util.DictKey, STATE_KEYS[weight.scheme]), children, strict=True), static


def _static_from_json(text: bytes) -> tuple[Form, Hint]:
    (layout, axes, dtype), hint = static_from_json(text)
    return Form(Layout(*layout), axes, dtype), Hint(hint)


jax.tree_util.register_pytree_with_keys(
    QuantizedWeight,
    _flatten_with_keys,
    _unflatten,
    _flatten,
)
jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jaxquant.QuantizedWeight",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=_static_from_json,
)
