"""Attention from one token as one kernel, which also norms, rotates and writes to the cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _core
from jaxquant._basics.types import Array
from jaxquant._jax.kernels import TARGETS

# Bits of the operands, in the order of csrc/ops/attention.cc.
_ALWAYS_PRESENT, _HEAD_NORMS = 0b111_00_111111, 0b000_11_000000


@functools.cache
def has_kernel(head_dim: int) -> bool:
    """For 16-bit floats. Without Hopper's clusters, few blocks would share a long cache."""
    return head_dim in (64, 128) and {device[1] for device in _core.cuda_devices()} == {90}


def fused_step(
    qkv: Array,
    past: tuple[Array, Array],
    rotation: tuple[Array, Array],
    position: Array,
    head_norms: tuple[Array, Array] | None,
    *,
    window: int | None,
    eps: float,
) -> tuple[Array, tuple[Array, Array]]:
    batch, (groups, _, head_dim) = len(qkv), past[0].shape
    width = qkv.shape[-1] - 2 * groups // batch * head_dim
    shapes = (batch, 1, width), past[0].shape, past[1].shape
    call = jax.ffi.ffi_call(
        TARGETS["decode_attention"],
        [jax.ShapeDtypeStruct(shape, qkv.dtype) for shape in shapes],
        input_output_aliases={1: 1, 2: 2},
    )
    out, keys, values = call(
        qkv.reshape(batch, -1, head_dim),
        *past,
        *rotation,
        jnp.asarray(position, "int32"),
        *(head_norms or ()),
        present=np.int64(_ALWAYS_PRESENT | (_HEAD_NORMS if head_norms else 0)),
        window=np.int64(window or 0),
        eps=np.float64(eps),
    )
    return out, (keys, values)
