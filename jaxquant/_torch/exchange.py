"""Moves one array of a `Quantized` between the frameworks, through DLPack."""

import jax
import jax.numpy as jnp
import torch

from jaxquant._basics.types import Array
from jaxquant._ops.framework import NO_GRADIENT_MESSAGE
from jaxquant._torch import adapter  # noqa: F401 (registers the pytrees)

_JAX_ALIGNMENT = {"cpu": 64, "cuda": 16}


def to_jax(tensor: torch.Tensor | None) -> Array:
    if tensor is None:
        return None
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(NO_GRADIENT_MESSAGE.format("to_jax"))
    if tensor.device.type not in _JAX_ALIGNMENT:
        raise ValueError(f"q must be on a CPU or a GPU, got {tensor.device}")
    alignment = _JAX_ALIGNMENT[tensor.device.type]
    if not tensor.is_contiguous() or tensor.data_ptr() % alignment or tensor.is_neg():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # An axis of size 1 may have any stride, which JAX would read as another layout.
    return jax.dlpack.from_dlpack(tensor.detach().view(-1).view(tensor.shape))


def to_torch(name: str, array: Array) -> torch.Tensor | None:
    if array is None:
        return None
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"q.{name} is being traced: call to_torch outside jit, vmap and grad")
    array = jnp.asarray(array)
    if (count := len(array.devices())) != 1:
        raise ValueError(f"q.{name} is on {count} devices: jax.device_put it on one")
    return torch.utils.dlpack.from_dlpack(array)
