"""A decoder with experts, as a share of the memory's bandwidth."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._basics.types import Array
from jaxquant._cli.benchmark import clock
from jaxquant._cli.benchmark.cases import COPY, OURS, Case, Contestant, Problem, Setting
from jaxquant._cli.benchmark.copying import copy_batch
from jaxquant._cli.benchmark.decoder_suite import random_decoder
from jaxquant._cli.benchmark.decoder_work import (
    CACHED_TOKENS,
    Decoding,
    Prefill,
    compile_together,
    work_for,
)
from jaxquant._cli.benchmark.results import Row, unless_within
from jaxquant.decoder import Decoder
from jaxquant.decoder._config import Config, Routing

SUITE = "moe-decoder"
METHOD = (
    f"{SUITE}: microseconds a step by the wall clock, for sequences x tokens, at Qwen3-30B-A3B's "
    f"shape. Decoding starts from {CACHED_TOKENS} cached tokens. A step's traffic is its weights, "
    "with only the experts that it uses, and the filled part of the cache."
)
QWEN3_30B_A3B = Config(151936, 2048, 6144, 48, 32, 4, 128, 40960, 1e-6, 1e6)._replace(
    model_type="qwen3_moe", routing=Routing(128, 8, 768, normalised=True)
)

_SHAPES = (1, 1), (32, 1), (1, 4096)
_COPIED_BYTES = 2**31
# The whole model would not fit beside its float twin, so these first blocks are checked.
_CHECKED_BLOCKS = 4


def _error(found: Array, exact: Array) -> Array:
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


_PROBLEM = Problem((), None, _error, tolerance=0.25)


def cases(setting: Setting) -> Iterator[Case]:
    ours = Contestant(OURS, _PROBLEM, lambda: random_decoder(QWEN3_30B_A3B, "fp8"))
    copy = Contestant(COPY, _PROBLEM, copy_batch)
    for shape in _SHAPES if setting.gpu else ():
        yield Case(SUITE, shape, f"{'decode' if shape[1] == 1 else 'prefill'} fp8", ours, (copy,))


def _nbytes(tree: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(tree))


def _traffic(model: Decoder, work: Prefill | Decoding) -> tuple[float, float]:
    """The bytes that a call must read, and how many of a block's experts it uses, on average."""
    used = np.mean([len(np.unique(ids)) for call in work.expert_ids() for ids in call])
    experts = [(b.experts.gate_up, b.experts.down) for b in model._blocks if b.experts]
    assert model._config.routing
    unused = _nbytes(experts) * (1 - used / model._config.routing.experts)
    return float(_nbytes((model._blocks, model._head)) - unused + work.cache_bytes), float(used)


class MoeDecoderRunner:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases

    def rows(self) -> Iterator[list[Row]]:
        try:
            yield from self._rows()
        finally:
            random_decoder.cache_clear()

    def _rows(self) -> Iterator[list[Row]]:
        ours = self._cases[0].ours
        assert isinstance(ours, Contestant)
        model = ours.function()
        config = model._config._replace(layers=_CHECKED_BLOCKS)
        start = dataclasses.replace(model, _blocks=model._blocks[:_CHECKED_BLOCKS], _config=config)
        models = model, start, random_decoder(config, "bfloat16")
        works = [[work_for(each, case.shape) for each in models] for case in self._cases]
        compile_together(work.compile for alike in works for work in alike)
        copying = copy_batch(_COPIED_BYTES)
        for case, (work, found, exact) in zip(self._cases, works, strict=True):
            error = _error(found.to_check(), exact.to_check())
            error = error if np.isfinite(work.to_check()).all() else np.nan
            if wrong := unless_within(error, _PROBLEM.tolerance):
                yield [Row(case, wrong, {})]
                continue
            nbytes, used = _traffic(model, work)
            timing, copy = clock.wall_times([work.batch, copying])
            facts = ("experts used in a block", round(used, 1)), ("MB read", round(nbytes / 1e6, 1))
            case = case._replace(traffic=nbytes / (2 * _COPIED_BYTES))
            yield [Row(case, timing, {COPY: copy}, facts)]
