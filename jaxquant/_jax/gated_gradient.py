"""The derivative of a gated layer's activation, in JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxquant._basics.types import Array
from jaxquant._jax.call import Call, Results
from jaxquant._jax.primitives import PRIMITIVES, bind, run
from jaxquant._jax.sharding import explicit_partition, explicit_sharding
from jaxquant._ops.gated import GATED_ACTIVATION, ActivationOptions

_SMOOTH = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    """That of the same function without its roundings."""
    outs = bind(call, primals)
    sharding = explicit_sharding(jax.typeof(outs[0]))

    def of_example(gate: Array, up: Array = None) -> Results:
        if up is None:
            gate, up = jnp.split(gate, 2, axis=-1)
        activated = _SMOOTH[call.options.activation](gate.astype("float32"))
        return ((activated * up.astype("float32")).astype(up.dtype),)

    def smooth(*arrays: Array) -> list[Array]:
        if sharding is not None:
            avals = [jax.typeof(array) for array in arrays]
            specs = explicit_partition(run, call, avals, sharding.mesh).inputs
            shardings = [sharding.update(spec=spec) for spec in specs]
            arrays = jax.sharding.reshard(arrays, tuple(shardings))
        return call.for_each_example(of_example)(*arrays)

    # A backward pass then keeps the inputs, and not several float32 arrays of their size.
    recomputed = jax.checkpoint(smooth, prevent_cse=False)
    return outs, jax.jvp(recomputed, list(primals), [*map(ad.instantiate_zeros, tangents)])[1]


ad.primitive_jvps[PRIMITIVES[GATED_ACTIVATION]] = _jvp


def gated_activation(activation: str, gate: Array, up: Array | None = None) -> Array:
    return run(GATED_ACTIVATION, ActivationOptions(activation), gate=gate, up=up)[0]
