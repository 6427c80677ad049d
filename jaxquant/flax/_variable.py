"""The stand-in for a variable that an example showed to be a weight."""

import dataclasses
import math
from typing import Any

import jax
from flax import nnx

import jaxquant as jq
from jaxquant._basics.types import Array, Shape
from jaxquant._transform.encode import encode
from jaxquant._transform.function import warn_dequantized
from jaxquant._transform.weight import STATE_KEYS, Form, Hint, QuantizedWeight, shard_counts
from jaxquant.flax._kernel import variable_like
from jaxquant.flax._stand_in import StandIn


@dataclasses.dataclass(frozen=True)
class _Static:
    form: Form
    hint: Hint
    kind: type[nnx.Variable[Any]]  # of the float variable
    metadata: tuple[tuple[str, Any], ...]


class QuantizedParam(StandIn):
    """The model's `__call__` multiplies with it in 8 bits. Any other reader gets floats."""

    def __init__(self, floats: nnx.Variable[Any], form: Form, path: str) -> None:
        codes, scale = jax.tree.leaves(encode(form, floats.get_raw_value()))
        self.scheme, self.dtype, self._path = form.layout.scheme, jax.numpy.dtype(form.dtype), path
        self._static = _Static(
            form, Hint(shard_counts(codes)), type(floats), tuple(floats.get_metadata().items())
        )

        outermost = {own[0]: axis for axis, own in enumerate(form.axes)}
        for name, array in zip(STATE_KEYS[self.scheme], (codes, scale), strict=True):
            sizes = enumerate(zip(array.shape, codes.shape, strict=True))
            axes = [outermost.get(axis) if own == size else None for axis, (own, size) in sizes]
            setattr(self, name, variable_like(floats, array, axes))

    def _weight(self) -> QuantizedWeight:
        codes, scale = self._arrays()
        hint: Shape = self._static.hint
        if max(hint) == 1:  # the model was sharded after it was converted, if at all
            names = getattr(self, STATE_KEYS[self.scheme][0]).get_metadata().get("out_sharding")
            hint = _annotated_shards(names, codes) or hint
        return QuantizedWeight(self._static.form, codes, scale, hint)

    def _variable(self, floats: Array) -> nnx.Variable[Any]:
        """A variable like the one that this replaced."""
        return self._static.kind.from_metadata(floats, dict(self._static.metadata))

    @property
    def quantized(self) -> jq.Quantized:
        """The weight as `jaxquant.linear` takes it: `[*batch, N, K]`."""
        return self._weight().quantized

    @property
    def shape(self) -> Shape:
        return self._weight().shape

    @property
    def value(self) -> Array:
        warn_dequantized(self._path, "it is read outside the model's __call__", stacklevel=2)
        return self._variable(self._weight().dequantize()).get_value()


def _annotated_shards(names: Any, codes: Array) -> Shape:
    if not isinstance(names, tuple | jax.P) or len(names) != codes.ndim:
        return ()
    sizes = jax.typeof(codes).sharding.mesh.shape
    entries = (own if isinstance(own, tuple) else (own,) for own in names)
    counts = (math.prod(sizes.get(name, 1) for name in own) for own in entries)
    return tuple(
        1 if size % count else count for size, count in zip(codes.shape, counts, strict=True)
    )
