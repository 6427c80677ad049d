"""Shares arrays between JAX and torch, so that both get the same inputs and the same checks."""

from typing import Any

import jax
import torch
from torch.utils.dlpack import from_dlpack

from jaxquant._torch import exchange


def to_torch(tree: Any) -> Any:
    return jax.tree.map(from_dlpack, tree)


def to_jax(tree: Any) -> Any:
    return jax.tree.map(exchange.to_jax, tree)


def random_like(spec: Any, gpu: bool) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype.name)
    return torch.randn(spec.shape, dtype=dtype, device="cuda" if gpu else "cpu")
