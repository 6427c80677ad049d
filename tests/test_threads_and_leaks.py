"""Many calls at once, and many calls in a row."""

import contextlib
import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import data, model
from support.checks import assert_same_bits
from support.targets import HAS_TORCH

if HAS_TORCH:
    import torch

THREADS = 4


def own_stream(on):
    on_gpu = (on.framework, on.platform) == ("torch", "cuda")
    return torch.cuda.stream(torch.cuda.Stream()) if on_gpu else on.as_default()


def with_a_deep_product(x, norm, kernel, stack, limit, index, deep):
    """Few rows and a long K are what kernels split among blocks."""
    return [*model.run(x, norm, kernel, stack, limit, index), jq.scaled_matmul(*deep)]


def test_threads_on_their_own_streams_get_their_own_answers(on):
    def inputs(seed):
        deep = [data.operand(shape, "int8", seed=seed) for shape in ((4, 8192), (64, 8192))]
        return on.put(model.inputs(seed) | {"deep": deep})

    function, start = on.jit(with_a_deep_product), threading.Barrier(THREADS, timeout=120)
    arguments = [inputs(seed) for seed in range(THREADS)]
    expected = [on.get(function(**each)) for each in arguments]

    def work(own):
        with own_stream(on):
            start.wait()
            return on.get([function(**own) for _ in range(20)])

    with ThreadPoolExecutor(THREADS) as pool:
        for rounds, wanted in zip(pool.map(work, arguments), expected, strict=True):
            for results in rounds:
                for got, each in zip(results, wanted, strict=True):
                    assert_same_bits(got, each)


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
    with contextlib.suppress(AttributeError):
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = MallocInfo
        info = mallinfo()
        return info.allocated + info.mapped
    pytest.skip("needs glibc 2.33")


def device_bytes(on):
    if on.platform == "cpu":
        return 0
    if on.framework == "torch":
        return torch.cuda.memory_allocated()
    return on.device.memory_stats()["bytes_in_use"]


def growth_over_ten_thousand_calls(on, call):
    """Of host memory, Python objects and device memory: a row for each thousand calls."""

    def after_a_thousand():
        for _ in range(10):
            results = [call() for _ in range(100)]
            on.get(results[-1]) if on.framework == "torch" else jax.block_until_ready(results)
        del results
        gc.collect()
        return host_bytes(), sys.getallocatedblocks(), device_bytes(on)

    return np.diff([after_a_thousand() for _ in range(11)], axis=0)


def test_ten_thousand_calls_leak_nothing(on):
    x, w = on.put((data.floats((2, 24)), data.operand((8, 24), "int8")))
    layer = on.jit(jq.linear)
    round_trip = on.jit(lambda x: jq.dequantize(jq.quantize(x, "fp8", group=jq.PER_TENSOR)))
    host, objects, device = growth_over_ten_thousand_calls(
        on, lambda: (layer(x, w), round_trip(x))
    ).T

    if (on.framework, on.platform) == ("jax", "cuda"):
        # XLA keeps about 100 bytes for each run of any GPU program, and frees them all now and
        # then. So only growth beyond that of plain programs counts, and no fall offsets it.
        total, scaled = jax.jit(jnp.sum), jax.jit(lambda x: x / abs(x).max())
        plain = growth_over_ten_thousand_calls(on, lambda: (total(x), scaled(x)))
        host = np.maximum(host - np.median(plain[:, 0]), 0)
    assert host.sum() < 10_000 * 24  # malloc's smallest block takes 32 bytes
    assert objects.sum() < 1000
    assert device.sum() < 10_000  # JAX frees the last few results a moment later
