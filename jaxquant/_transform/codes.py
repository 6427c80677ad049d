"""A weight's codes and scales as a program handles them: split, cut, and flattened to matrices."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import lax

from jaxquant._api.quantize import dequantize
from jaxquant._api.quantized import Quantized
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Array, Shape, ceil_div
from jaxquant._jax.axes import AxisSpec
from jaxquant._jax.flatten import Flattening, explicit_mesh, spec_of
from jaxquant._transform import arrays
from jaxquant._transform.layouts import Layout

_STATIC = {"static": True}


def scale_spec(layout: Layout, spec: AxisSpec, counts: Shape) -> AxisSpec:
    """How the scales are sharded when the codes are like this."""
    return tuple(
        own if size > 1 and layout.can_shard(axis, count) else ()
        for axis, (own, count, size) in enumerate(
            zip(spec, counts, layout.scale_shape, strict=True)
        )
    )


@dataclasses.dataclass(frozen=True)
class Matrices:
    """How arrays in a layout become `[*stack, N, K]`, with nothing sent between devices."""

    layout: Layout
    n: Flattening
    k: Flattening

    @classmethod
    def of(cls, layout: Layout, array: Array, shards: Shape | None) -> "Matrices":
        """`shards` counts those of each axis. `None` asks for the order of a plain reshape."""
        mesh, spec = explicit_mesh(array), spec_of(array)
        if mesh is None and shards and max(shards) > 1:  # automatic axes do not show in a type
            names = tuple(map(str, range(len(shards))))
            mesh = jax.sharding.AbstractMesh(shards, names)
            spec = tuple((name,) * (count > 1) for name, count in zip(names, shards, strict=True))
        counts = arrays.shard_counts(spec, mesh)

        def flattening(axes: range) -> Flattening:
            if shards and all(layout.can_shard(axis, counts[axis]) for axis in axes):
                return Flattening(
                    layout.sizes[axes.start : axes.stop], spec[axes.start : axes.stop], mesh
                )
            return Flattening.of(array, axes.start, len(axes), row_major=True)

        return cls(layout, flattening(layout.output_axes), flattening(layout.input_axes))

    def _like(self, shape: Shape) -> Iterator[Flattening]:
        """For N and for K, of the codes or of their scales, which have fewer entries to shard."""
        parts = self.layout._replace(sizes=shape).parts()[1:]
        for own, sizes in zip((self.n, self.k), parts, strict=True):
            axes = zip(own.spec, sizes, arrays.shard_counts(own.spec, own.mesh), strict=True)
            spec = tuple(() if size % count else names for names, size, count in axes)
            yield Flattening(sizes, spec, own.mesh)

    def flatten(self, array: Array) -> Array:
        n, k = self._like(array.shape)
        return n.flatten(k.flatten(array, self.layout.input_axes.start), self.layout.stack)

    def unflatten(self, matrices: Array, shape: Shape) -> Array:
        n, k = self._like(shape)
        return n.unflatten(k.unflatten(matrices, self.layout.stack + 1), self.layout.stack)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codes:
    values: Array
    scale: Array
    layout: Layout = dataclasses.field(metadata=_STATIC)
    dtype: str = dataclasses.field(metadata=_STATIC)  # of the floats that they stand for
    shards: Shape = dataclasses.field(metadata=_STATIC)  # along each axis, as far as is known

    def holding(self, values: Array, scale: Array, shards: Shape, **counts: Any) -> "Codes":
        """With other arrays. `scale` is in the right order, but may have another shape."""
        layout = self.layout._replace(sizes=values.shape, **counts)
        if scale.shape != layout.scale_shape:
            spec = spec_of(values)
            spec = scale_spec(layout, spec, arrays.shard_counts(spec, explicit_mesh(values)))
            scale = arrays.reshape(scale, layout.scale_shape, spec)
        return Codes(values, scale, layout, self.dtype, shards)

    def frozen(self) -> "Codes":
        """fp8 codes and scales are floats, which `grad` may be asked about. It gets zeros."""
        codes: Codes = lax.stop_gradient(self)
        return codes

    def split(self, pieces: Sequence[Shape]) -> "Codes":
        """Reshapes each axis to its own sizes."""
        return self.holding(
            arrays.split_axes(self.values, pieces),
            self.scale,
            arrays.to_outermost(self.shards, self.shards, pieces, 1),
            outputs=sum(len(pieces[axis]) for axis in self.layout.output_axes),
            inputs=sum(len(pieces[axis]) for axis in self.layout.input_axes),
        )

    def cut(self, axis: int, start: Any, size: int) -> "Codes":
        """Copies a part, which holds only whole blocks."""
        scale, count = self.scale, self.scale.shape[axis]
        if count == self.layout.sizes[axis]:
            scale = arrays.window(scale, axis, start, size)
        elif count > 1:
            run = self.layout.run(axis)
            scale = arrays.window(scale, axis, start * run // BLOCK, ceil_div(size * run, BLOCK))
        shards = tuple(1 if a == axis and size % own else own for a, own in enumerate(self.shards))
        return self.holding(arrays.window(self.values, axis, start, size), scale, shards)

    def matrices(self, *, row_major: bool = False) -> tuple[Quantized, Matrices]:
        """`[*stack, N, K]`. Unless `row_major`, the order within N and K follows the shards."""
        how = Matrices.of(self.layout, self.values, None if row_major else self.shards)
        flat = how.flatten(self.values), how.flatten(self.scale), None
        return Quantized._unflatten((SCHEMES[self.layout.scheme][1],), flat), how

    def dequantize(self) -> Array:
        matrices, how = self.frozen().matrices()
        return how.unflatten(dequantize(matrices, self.dtype), self.layout.sizes)
