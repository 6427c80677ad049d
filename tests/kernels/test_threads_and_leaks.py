"""Many calls at once, and many calls in a row."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxquant as jq

from support import data, leaks, model
from support.checks import assert_same_bits
from support.processes import run_python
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


@pytest.mark.skipif(leaks.MALLINFO is None, reason="needs glibc 2.33")
def test_ten_thousand_calls_leak_nothing(on):
    script = f"from support import leaks; print(*leaks.growth('{on.framework}-{on.platform}'))"
    host, objects, device = map(int, run_python(script).split())
    assert host < 10_000 * 24  # malloc's smallest block takes 32 bytes
    assert objects < 1000
    assert device < 10_000  # JAX frees the last few results a moment later
