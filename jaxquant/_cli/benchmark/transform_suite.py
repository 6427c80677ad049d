"""A plain transformer through `quantize_fn` and `requantize`, by the wall clock."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._basics.types import Array
from jaxquant._cli.benchmark.cases import COPY, OURS, Case, Setting, Stopwatch
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.copying import copy_batch
from jaxquant._cli.benchmark.operands import Floats
from jaxquant._cli.benchmark.results import check_within
from jaxquant._cli.benchmark.transformer import LLAMA_3_8B, TOY, Transformer

SUITE = "transform"
BY_HAND, FLOAT = "by hand", "float"
_SCHEME = "fp8"
_REFRESHES = 8  # in a batch, as for the copy
# XLA rounds between the products as it likes, and that moves codes. Unrelated results give 1.4.
_TOLERANCE = 0.35


def _tokens(model: Transformer, count: int) -> Array:
    return Floats((1, count, model.width)).make(np.arange(4, dtype=np.uint32))


def _converted(model: Transformer, params: Any) -> Any:
    return jq.quantize_params(model, params, _tokens(model, 1), scheme=_SCHEME)[0]


def _quantized_by_hand(params: Any) -> Any:
    def codes(w: Array) -> jq.Quantized:
        return jq.quantize_weight(w, _SCHEME, contract_axes=-2, batch_axes=range(w.ndim - 2))

    return jax.tree.map(codes, params)


def _runs(model: Transformer, tokens: int) -> list[Stopwatch]:
    x, results = functools.partial(_tokens, model, tokens), []

    def batch(function: Callable[..., Array], convert: Callable[[Any], Any]) -> Batch:
        arguments = convert(model.random_params()), x()
        compiled, calls = jax.jit(function), 16 if tokens == 1 else 2
        results.append(np.asarray(compiled(*arguments), "float32"))
        check_within(
            np.linalg.norm(results[-1] - results[0]) / np.linalg.norm(results[0]), _TOLERANCE
        )
        return Batch(
            lambda: jax.block_until_ready([compiled(*arguments) for _ in range(calls)]), calls
        )

    return [
        Stopwatch(OURS, lambda: batch(jq.quantize_fn(model), functools.partial(_converted, model))),
        Stopwatch(BY_HAND, lambda: batch(model.by_hand, _quantized_by_hand)),
    ]


def _trace_batch(model: Transformer, in_8_bits: bool) -> Batch:
    params, x = jax.eval_shape(model.random_params), _tokens(model, 1)
    params, fn = (
        (_converted(model, params), jq.quantize_fn(model)) if in_8_bits else (params, model)
    )

    def run() -> list[Any]:
        return [jax.jit(lambda *arguments: fn(*arguments)).trace(params, x)]  # a new function

    run()
    return Batch(run, 1)


def _refresh_batch(model: Transformer) -> Batch:
    params, refresh = model.random_params(), jax.jit(jq.requantize, donate_argnums=0)
    trees = [_converted(model, params)]

    def run() -> list[Any]:
        for _ in range(_REFRESHES):
            trees[0] = refresh(trees[0], params)
        return [jax.block_until_ready(trees[0])]

    keys, floats = (tree["k"] if model.scanned else tree[0]["k"] for tree in (run()[0], params))
    check_within(jnp.abs(keys.dequantize() - floats).max() / jnp.abs(floats).max(), 2**-4)
    return Batch(run, _REFRESHES)


def cases(setting: Setting) -> Iterator[Case]:
    for form in ("unrolled", "scan"):
        model = dataclasses.replace(LLAMA_3_8B if setting.gpu else TOY, scanned=form == "scan")
        for tokens in (1, 4096) if setting.gpu else (1,):
            ours, peer = _runs(model, tokens)
            yield Case(SUITE, (tokens,), f"{form} {_SCHEME}", ours, (peer,))
        ours, peer = (
            Stopwatch(name, functools.partial(_trace_batch, model, name == OURS))
            for name in (OURS, FLOAT)
        )
        yield Case(SUITE, (), f"{form} trace", ours, (peer,))

        # A weight is read in two bytes and written in one; the copy reads and writes its own.
        weights = model.layers * sum(k * n for k, n in model.shapes().values())
        ours = Stopwatch(OURS, functools.partial(_refresh_batch, model))
        peer = Stopwatch(COPY, functools.partial(copy_batch, weights))
        yield Case(SUITE, (), f"{form} requantize", ours, (peer,), traffic=3 / 2)
