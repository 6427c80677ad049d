"""What ten thousand calls leave behind.

The counts are those of the whole process, so measure in a fresh one. Once the benchmark has
profiled in a process, for one, CUPTI keeps 32 bytes for every later kernel launch.
"""

import ctypes
import gc
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq

from support import data, targets

if targets.HAS_TORCH:
    import torch

MALLINFO = getattr(ctypes.CDLL(None), "mallinfo2", None)


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def host_bytes():
    """What malloc has handed out, which unlike the resident size shows a few bytes a call."""
    MALLINFO.restype = MallocInfo
    info = MALLINFO()
    return info.allocated + info.mapped


def device_bytes(on):
    if on.platform == "cpu":
        return 0
    if on.framework == "torch":
        return torch.cuda.memory_allocated()
    return on.device.memory_stats()["bytes_in_use"]


def growth_by_thousands(on, call):
    """Of host memory, Python objects and device memory: a row for each thousand calls."""

    def after_a_thousand():
        for _ in range(10):
            results = [call() for _ in range(100)]
            on.get(results[-1]) if on.framework == "torch" else jax.block_until_ready(results)
        del results
        gc.collect()
        return host_bytes(), sys.getallocatedblocks(), device_bytes(on)

    return np.diff([after_a_thousand() for _ in range(11)], axis=0)


def growth(name):
    """Host bytes, Python objects and device bytes that the calls add on the named target."""
    on = targets.find(name)
    with on.as_default():
        x, w = on.put((data.floats((2, 24)), data.operand((8, 24), "int8")))
        layer = on.jit(jq.linear)
        round_trip = on.jit(lambda x: jq.dequantize(jq.quantize(x, "fp8", group=jq.PER_TENSOR)))
        host, objects, device = growth_by_thousands(on, lambda: (layer(x, w), round_trip(x))).T

        if name == "jax-cuda":
            # XLA keeps a stream callback's 96 bytes for each run of any program, and frees them
            # on a timer. So only growth beyond plain programs' counts, and no fall offsets it.
            total, scaled = jax.jit(jnp.sum), jax.jit(lambda x: x / abs(x).max())
            plain = growth_by_thousands(on, lambda: (total(x), scaled(x)))
            host = np.maximum(host - np.median(plain[:, 0]), 0)
    return int(host.sum()), int(objects.sum()), int(device.sum())
