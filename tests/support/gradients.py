"""Gradients in either framework."""

import jax
import jax.numpy as jnp
import numpy as np

from support.checks import relative_error
from support.targets import HAS_TORCH

if HAS_TORCH:
    import torch


def gradients(on, function, arguments, cotangent=None):
    """Of `function` in each of its arguments, from NumPy and to NumPy."""
    arguments, cotangent = on.put(arguments), on.put(cotangent)
    if on.framework == "jax":
        out, pull_back = jax.vjp(function, *arguments)
        return on.get(pull_back(jnp.ones_like(out) if cotangent is None else cotangent))
    out = function(*(argument.requires_grad_() for argument in arguments))
    cotangent = torch.ones_like(out) if cotangent is None else cotangent
    return on.get(torch.autograd.grad(out, arguments, cotangent))


def assert_gradient(got, like, exact):
    assert (got.shape, got.dtype) == (like.shape, like.dtype)
    assert relative_error(got, exact) < (1e-6 if like.dtype == np.float32 else 2**-7)
