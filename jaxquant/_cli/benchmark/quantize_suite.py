"""The quantisers, beside a copy, XLA and torch.compile."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import reference
from jaxquant._cli.benchmark.cases import (
    COPY,
    DTYPES,
    OURS,
    XLA,
    Case,
    Contestant,
    Problem,
    Setting,
)
from jaxquant._cli.benchmark.operands import Floats
from jaxquant._cli.benchmark.quantizers import BYTES_MOVED, Quantizer

COMPILE = "torch.compile"
FUSED = ("silu", "rms", "add-rms")


def _copy_error(out: Array, x: Array) -> Array:
    return reference.floats_error(jnp.abs(out), jnp.abs(x).astype("float32"))


@functools.cache
def copies_of(shape: Shape, setting: Setting) -> tuple[Contestant, ...]:
    """The driver's copy, and a kernel that moves the same bytes: either may be the faster."""
    problem = Problem((Floats(shape),), jax.ShapeDtypeStruct(shape, "bfloat16"), _copy_error, 1.0)
    copies = [Contestant(COPY, problem, jnp.copy), Contestant(COPY, problem, jnp.negative)]
    if setting.torch:
        copies.append(Contestant(COPY, problem, lambda x: x.clone(), "torch"))
        copies.append(Contestant(COPY, problem, lambda x: x.neg(), "torch"))
    return tuple(copies)


def _case(setting: Setting, shape: Shape, quantizer: Quantizer, *wanted: str) -> Case:
    """A case with the peers that are `wanted`."""
    problem = quantizer.problem(shape)
    peers = list(copies_of(shape, setting) if COPY in wanted else ())
    if XLA in wanted:
        peers.append(Contestant(XLA, problem, quantizer.xla))
    if COMPILE in wanted and setting.torch:
        from jaxquant._cli.benchmark import torch_peers

        function = torch_peers.compiled_quantizer(quantizer.dtype, quantizer.producer == "silu")
        peers.append(Contestant(COMPILE, problem, function, "torch.compile"))
    ours = Contestant(OURS, problem, quantizer.ours)
    traffic = BYTES_MOVED[quantizer.producer] / 4
    return Case("quantize", shape, " ".join(quantizer), ours, tuple(peers), traffic)


def _large_cases(setting: Setting, shape: Shape) -> Iterator[Case]:
    for producer, mode, dtype in itertools.product(
        ("plain", *FUSED), ("static", "row", "1x128"), DTYPES
    ):
        peers = (COPY, XLA) if (producer, mode) == ("plain", "row") else (COPY,)
        yield _case(setting, shape, Quantizer(producer, mode, dtype), *peers)
    for mode, dtype in itertools.product(("tensor", "128x128", "column"), DTYPES):
        yield _case(setting, shape, Quantizer("plain", mode, dtype), XLA)


def _few_row_cases(setting: Setting, shape: Shape) -> Iterator[Case]:
    kinds = [("plain", mode) for mode in ("static", "row", "1x128", "tensor")]
    kinds += [(producer, "row") for producer in FUSED]
    for kind, dtype in itertools.product(kinds, DTYPES):
        peers = (XLA, COMPILE) if kind == ("plain", "row") else (XLA,)
        yield _case(setting, shape, Quantizer(*kind, dtype), *peers)


def cases(setting: Setting) -> Iterator[Case]:
    if setting.gpu:
        large, weight = [(4096, 4096), (16384, 8192)], (4096, 14336)
        unaligned = (4096, 5138)
        awkward = {(4096, 5137): "plain", (4096, 2 * 1562): "silu"}
        awkward |= {(262144, 128): "plain", (256, 131072): "plain"}
    else:
        large, weight = [(256, 1024)], (256, 896)
        unaligned = (64, 5138)
        awkward = {(64, 5137): "plain", (64, 2 * 1562): "silu"}
    for shape in large:
        yield from _large_cases(setting, shape)
    for shape, producer in awkward.items():
        for dtype in DTYPES:
            yield _case(setting, shape, Quantizer(producer, "row", dtype), COPY, XLA, COMPILE)
    for kind in (("rms", "row"), ("silu", "row"), ("plain", "1x128")):
        for dtype in DTYPES:
            yield _case(setting, unaligned, Quantizer(*kind, dtype), COPY)
    for mode, dtype in (("row", "int8"), ("row", "fp8"), ("128x128", "fp8")):
        yield _case(setting, weight, Quantizer("weight", mode, dtype), XLA)
    for rows in (1, 16):
        yield from _few_row_cases(setting, (rows, 4096))
