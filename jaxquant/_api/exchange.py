"""Shares a `Quantized` between JAX and torch."""

from jaxquant._api.quantized import Quantized, check_quantized
from jaxquant._jax.adapter import JAX


def to_jax(q: Quantized) -> Quantized:
    """The same codes as JAX arrays, in the same memory. JAX waits for torch's current stream.

    Only a tensor that JAX cannot address is copied: one that is strided or not aligned.
    """
    if check_quantized("q", q) is JAX:
        return q
    from jaxquant._torch.exchange import to_jax

    return Quantized._unflatten((q.group,), [to_jax(getattr(q, name)) for name in q._arrays])


def to_torch(q: Quantized) -> Quantized:
    """The same codes as tensors, in the same memory. torch's current stream waits for JAX."""
    if check_quantized("q", q) is not JAX:
        return q
    from jaxquant._torch.exchange import to_torch

    arrays = [to_torch(name, getattr(q, name)) for name in q._arrays]
    return Quantized._unflatten((q.group,), arrays)
