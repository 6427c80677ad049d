"""JAX and torch run the same kernels, so even what the numerics leave free has the same bits."""

import pytest

from support import model
from support.checks import assert_same_bits


@pytest.mark.only("jax")
@pytest.mark.parametrize("rows", [5, 200])
def test_torch_gives_the_bits_that_jax_gives(on, find_target, rows):
    inputs = model.inputs(rows=rows)
    from_torch = find_target(f"torch-{on.platform}").call(model.run, **inputs)
    for got, expected in zip(from_torch, on.call(on.jit(model.run), **inputs), strict=True):
        assert_same_bits(got, expected)
