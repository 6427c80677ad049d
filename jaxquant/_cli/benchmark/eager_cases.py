"""The overhead suite's cases in eager torch, where the host sets the pace."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import jaxquant as jq
import jaxquant.torch
from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark import reference, torch_exchange
from jaxquant._cli.benchmark.cases import OURS, Case, Stopwatch
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.matmul_suite import SCALED_MM
from jaxquant._cli.benchmark.operands import Codes
from jaxquant._cli.benchmark.products import LOSSY
from jaxquant._cli.benchmark.results import check_within
from jaxquant._torch import private

_SHAPE = (16, 512, 512)  # the device is done with it before the host has made the next call
_CALLS, _MODEL_CALLS = 500, 20
_MODEL_TOLERANCE = 0.5  # fp8's error grows with each block; unrelated rows differ by 140 %

# Gives a float model, and its call.
Build = Callable[[], tuple[torch.nn.Module, Callable[[], torch.Tensor]]]


def _repeated(call: Callable[[], Any], calls: int, gpu: bool) -> Batch:
    calls = calls if gpu else 2

    @torch.no_grad()
    def run() -> Any:
        for _ in range(calls):
            call()
        if gpu:
            torch.cuda.synchronize()
        return []

    return Batch(run, calls)


def _product_case(gpu: bool) -> Case:
    m, n, k = _SHAPE

    def batch(ours: bool) -> Batch:
        seed = np.arange(4, dtype=np.uint32)
        operands = [Codes((rows, k), "fp8", jq.PER_TENSOR).make(seed + rows) for rows in (m, n)]
        a, b = map(jq.to_torch, operands)
        plain = a.values, b.values.T, a.scale, b.scale
        call: Callable[[], Any] = (
            functools.partial(jq.scaled_matmul, a, b)
            if ours
            else functools.partial(private.scaled_mm, *plain, out_dtype=torch.bfloat16)
        )
        check_within(reference.product_error(torch_exchange.to_jax(call()), *operands), LOSSY)
        return _repeated(call, _CALLS, gpu)

    peer = Stopwatch(SCALED_MM, lambda: batch(False))
    return Case("overhead", _SHAPE, "fp8 eager", Stopwatch(OURS, lambda: batch(True)), (peer,))


def _model_case(
    kind: str, shape: Shape, build: Build, calls: int, tolerance: float, gpu: bool
) -> Case:
    @torch.no_grad()
    def batch(ours: bool) -> Batch:
        with torch.device("cuda" if gpu else "cpu"):
            model, call = build()
        if ours:
            exact = call().float()
            jaxquant.torch.quantize_model(model, "fp8")
            check_within((call() - exact).norm() / exact.norm(), tolerance)
        return _repeated(call, calls, gpu)

    peer = Stopwatch(BFLOAT16, lambda: batch(False))
    return Case("overhead", shape, f"fp8 {kind}", Stopwatch(OURS, lambda: batch(True)), (peer,))


def _layer() -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    m, n, k = _SHAPE
    layer = torch.nn.Linear(k, n, dtype=torch.bfloat16)
    return layer, functools.partial(layer, torch.randn(m, k, dtype=torch.bfloat16))


def _llama(hidden: int, width: int) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": 8}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=8, **sizes, **heads)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    token = torch.ones(1, 1, dtype=torch.long)
    return model, lambda: model(token).last_hidden_state


def cases(gpu: bool) -> Iterator[Case]:
    yield _product_case(gpu)
    yield _model_case("layer", _SHAPE, _layer, _CALLS, LOSSY, gpu)
    if importlib.util.find_spec("transformers"):
        sizes = (14336, 4096) if gpu else (512, 256)
        build = functools.partial(_llama, *sizes)
        yield _model_case("llama", (1, *sizes), build, _MODEL_CALLS, _MODEL_TOLERANCE, gpu)
