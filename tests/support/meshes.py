"""A mesh of eight simulated devices, and programs run on it."""

import jax
from jax import P
from jax.sharding import AxisType

from support import hlo

AXIS_TYPES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return jax.make_mesh((2, 4), ("data", "model"), AXIS_TYPES[kind], devices=jax.devices("cpu"))


def shard(mesh, tree, *spec):
    """An axis of size 1, such as that of a row's one scale, stays whole."""

    def place(array):
        own = P(
            *(None if size == 1 else axes for axes, size in zip(spec, array.shape, strict=False))
        )
        return jax.device_put(array, jax.NamedSharding(mesh, own))

    return jax.tree.map(place, tree)


def run(mesh, function, *arguments, out=None):
    """Returns the result and the collectives."""
    with jax.set_mesh(mesh):
        compiled = jax.jit(function, out_shardings=out).lower(*arguments).compile()
        return compiled(*arguments), hlo.collectives(compiled)


def has_spec(array, *spec):
    return array.sharding.is_equivalent_to(array.sharding.update(spec=P(*spec)), array.ndim)
