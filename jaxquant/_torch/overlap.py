"""Exact tests for tensors that share memory. Views that only interleave do not."""

import types
from collections.abc import Mapping

import numpy as np
import torch

from jaxquant._torch.private import is_fake


def _footprint(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, which may be a GPU's. It must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.numel() and second.numel()):
        return False
    if _end(first) <= second.data_ptr() or _end(second) <= first.data_ptr():
        return False
    return bool(np.shares_memory(_footprint(first), _footprint(second)))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    # Two elements that collide can be moved along an axis together, until one is at its start.
    return overlap(tensor[0], tensor[1:]) or overlaps_itself(tensor[0])


def check_own_memory(name: str, out: torch.Tensor, others: Mapping[str, object]) -> None:
    if overlaps_itself(out):
        raise ValueError(
            f"{name} overlaps itself (shape {tuple(out.shape)}, strides {out.stride()}): each "
            "element needs memory of its own"
        )
    for other_name, other in others.items():
        if isinstance(other, torch.Tensor) and overlap(out, other):
            raise ValueError(f"{name} overlaps {other_name}: give it memory of its own")


def refuse_overlaps(name: str, out: torch.Tensor, **inputs: object) -> None:
    """Tensors have no addresses while they are traced, and then nothing is checked."""
    if not (torch.compiler.is_compiling() or out.is_meta or is_fake(out)):
        check_own_memory(name, out, inputs)
