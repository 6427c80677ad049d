"""The memory's bandwidth, for the suites that go by the wall clock."""

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array
from jaxquant._cli.benchmark.clock import Batch

_CALLS = 8


def copy_batch(nbytes: int) -> Batch:
    """Each call reads and writes `nbytes`."""
    arrays = [jnp.ones(nbytes // 4, "float32")]
    rewrite = jax.jit(jnp.negative, donate_argnums=0)

    def run() -> list[Array]:
        for _ in range(_CALLS):
            arrays[0] = rewrite(arrays[0])
        arrays[0].block_until_ready()
        return arrays

    run()
    return Batch(run, _CALLS)
