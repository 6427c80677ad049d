"""The CPU back end, with packed weights, beside XLA, torch and the speed of memory."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant._basics.types import Array
from jaxquant._cli.benchmark import machine, reference
from jaxquant._cli.benchmark.cases import (
    DTYPES,
    OURS,
    READ,
    XLA,
    Case,
    Contestant,
    Problem,
    Setting,
)
from jaxquant._cli.benchmark.operands import Codes, Floats, Repeated
from jaxquant._cli.benchmark.products import WEIGHT_SPREAD, product
from jaxquant._cli.benchmark.quantizers import Quantizer
from jaxquant._jax.adapter import JAX
from jaxquant._ops.operation import NoOptions
from jaxquant._ops.weights import SUM_ROWS

NAME = "cpu"
FASTER = "the faster"
_SIDE = 4096
_ROWS = (1, 16, 128, 1024)
ROUTES = {"jax": "JAX", "torch": "torch"}


def _packed(a: Any, b: Any, *bias: Array) -> tuple[Any, ...]:
    return a, jq.pack(b), *bias


def _row_sums(codes: Array) -> Array:
    return JAX.run(SUM_ROWS, NoOptions(), values=codes)[0]


def _word_sums(codes: Any) -> Any:
    import torch

    return codes.view(torch.float32).sum(1, keepdim=True)


def memory_readers(setting: Setting) -> tuple[Contestant, ...]:
    """Each reads one array that is larger than the caches. The fastest counts."""
    codes = Repeated((machine.bytes_past_caches() // _SIDE, _SIDE))

    def problem(dtype: str, words: Any) -> Problem:
        def error(sums: Array, codes: Array) -> Array:
            return reference.floats_error(sums, words(codes[0]).sum(dtype="float32"))

        return Problem((codes,), jax.ShapeDtypeStruct((codes.shape[0], 1), dtype), error, 1.0)

    readers = [Contestant(READ, problem("int32", lambda row: row), _row_sums)]
    if setting.torch:
        as_floats = problem("float32", lambda row: row.view("float32"))
        readers.append(Contestant(READ, as_floats, _word_sums, "torch"))
    return tuple(readers)


def _and_the_faster(peers: Sequence[Contestant]) -> tuple[Contestant, ...]:
    return (*peers, *(dataclasses.replace(peer, name=FASTER) for peer in peers))


def _scaled(m: int, dtype: str) -> Problem:
    a, b = (
        Codes((m, _SIDE), dtype, jq.PER_ROW),
        Codes((_SIDE, _SIDE), dtype, jq.PER_ROW, WEIGHT_SPREAD),
    )
    return product(a, b, Floats((_SIDE,)))


def _int8_peers(setting: Setting, problem: Problem) -> tuple[Contestant, ...]:
    peers = [Contestant(XLA, problem, reference.scaled_matmul)]
    if setting.torch:
        from jaxquant._cli.benchmark import torch_peers

        def error(sums: Array, a: jq.Quantized, b: jq.Quantized) -> Array:
            return reference.product_error(sums, a.values, b.values)

        sums = jax.ShapeDtypeStruct(problem.result.shape, "int32")
        bare = Problem(problem.operands[:2], sums, error, problem.tolerance)
        peers.append(Contestant("_int_mm", bare, torch_peers.int_mm, "torch"))
    return _and_the_faster(peers)


def _float_peers(setting: Setting, problem: Problem) -> tuple[Contestant, ...]:
    peers = [Contestant(XLA, problem, jnp.inner)]
    if setting.torch:
        import torch

        peers.append(Contestant("torch", problem, torch.nn.functional.linear, "torch"))
    return _and_the_faster(peers)


def _cases(
    setting: Setting,
    shape: tuple[int, ...],
    variant: str,
    ours: Contestant,
    peers: tuple[Contestant, ...],
) -> Iterator[Case]:
    """The same case from each framework."""
    traffic = _SIDE * _SIDE / machine.bytes_past_caches()
    for route in ("jax", "torch") if setting.torch else ("jax",):
        routed = dataclasses.replace(ours, route=route)
        yield Case(NAME, shape, f"{variant} from {ROUTES[route]}", routed, peers, traffic)


def _product_cases(setting: Setting, m: int) -> Iterator[Case]:
    shape, readers = (m, _SIDE, _SIDE), memory_readers(setting) if m == 1 else ()
    for dtype in DTYPES:
        problem, peers = _scaled(m, dtype), readers
        if dtype == "int8":
            peers = _int8_peers(setting, problem) + readers
        ours = Contestant(OURS, problem, jq.scaled_matmul, arrange=_packed)
        yield from _cases(setting, shape, dtype, ours, peers)

    problem = product(Floats((m, _SIDE)), Floats((_SIDE, _SIDE), spread=WEIGHT_SPREAD))
    ours = Contestant(OURS, problem, jq.linear, arrange=_packed)
    yield from _cases(setting, shape, "bfloat16", ours, _float_peers(setting, problem))


def cases(setting: Setting) -> Iterator[Case]:
    if setting.gpu:
        return
    for m in _ROWS:
        yield from _product_cases(setting, m)
    for dtype in DTYPES:
        quantizer, shape = Quantizer("plain", "row", dtype), (_SIDE, _SIDE)
        problem = quantizer.problem(shape)
        ours, xla = (
            Contestant(OURS, problem, quantizer.ours),
            Contestant(XLA, problem, quantizer.xla),
        )
        yield from _cases(setting, shape, f"row {dtype}", ours, (xla,))
