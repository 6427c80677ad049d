"""An NNX model in 8 bits. scripts/check_extras.py runs this with only `flax` installed."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant.flax import quantize_model

x = jax.random.normal(jax.random.key(0), (2, 8, 128))
for scheme in ("int8", "fp8", "fp8-block"):
    model = nnx.MultiHeadAttention(4, 128, decode=False, rngs=nnx.Rngs(0))
    exact = model(x)
    assert len(quantize_model(model, scheme).converted) == 4
    found = nnx.jit(lambda model: model(x))(model)
    assert 0 < jnp.linalg.norm(found - exact) < 0.1 * jnp.linalg.norm(exact)
    gradients = nnx.grad(lambda model: model(x).sum())(model)
    assert (gradients["out"]["bias"][...] == 2 * 8).all()
