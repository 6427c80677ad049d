"""The cases of the experts suite that are meant for a GPU. torch makes and checks their inputs."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

import numpy as np

import jaxquant as jq
from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark import experts_problems as problems
from jaxquant._cli.benchmark import torch_peers
from jaxquant._cli.benchmark.cases import OURS, Case, Contestant, Setting
from jaxquant._cli.benchmark.experts_shapes import MIXTRAL, OTHERS, QWEN3, TOKENS, TOY, Layer, route
from jaxquant._cli.benchmark.experts_suite import GROUPED_MM, RAGGED_DOT, SCALED_GROUPED_MM
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.sweep_shapes import BANDS


@dataclasses.dataclass(frozen=True)
class _Maker:
    suite: str
    setting: Setting
    limit: problems.Limit

    def _moe(self, layer: Layer, ids: np.ndarray, part: str, scheme: str) -> Case:
        problem = problems.layer_problem(layer, ids, scheme)
        ours = Contestant(OURS, problem, jq.moe, "jax" if part == "jit" else "torch")
        shape, variant = (len(ids), layer.hidden, layer.width), f"{layer.name} {part} {scheme}"
        bounds = self.limit.bounds(ids, *layer.stacks())
        return Case(self.suite, shape, variant, ours, (), bounds=bounds)

    def in_graphs(self, layer: Layer, tokens: int, part: str) -> Iterator[Case]:
        ids = route(layer, tokens, self.setting.seed, skewed=part == "skewed")
        floats = problems.layer_problem(layer, ids, BFLOAT16)
        peer = Contestant(GROUPED_MM, floats, torch_peers.grouped_mm_layer, "torch")
        in_whole_blocks = layer.width % BLOCK == layer.hidden % BLOCK == 0  # as `Codes` are
        for scheme in ("fp8", "fp8-block") if in_whole_blocks else ("fp8",):
            case = self._moe(layer, ids, part, scheme)
            yield case._replace(peers=(peer,)) if part == "layer" else case

    def under_jit(self, layer: Layer, tokens: int) -> Case:
        ids = route(layer, tokens, self.setting.seed)
        case = self._moe(layer, ids, "jit", "fp8")
        floats, tuned = problems.ragged_dot_problem(layer, ids), self.setting.autotune
        peer = Contestant(RAGGED_DOT, floats, problems.ragged_dot_layer, tuned=tuned)
        return case._replace(peers=(peer,))

    def ragged(self, layer: Layer, stack: Shape, tokens: int) -> Case:
        ids, arrange = route(layer, tokens, self.setting.seed), torch_peers.arrange_groups
        codes, floats = (problems.ragged_problem(stack, ids, kind) for kind in ("fp8", BFLOAT16))
        ours = Contestant(OURS, codes, jq.ragged_linear, "torch")
        peers = (
            Contestant(SCALED_GROUPED_MM, codes, torch_peers.scaled_grouped_mm, "torch", arrange),
            Contestant(GROUPED_MM, floats, torch_peers.grouped_mm, "torch", arrange),
        )
        shape, variant = (ids.size, *stack[1:]), f"{layer.name} ragged fp8"
        return Case(self.suite, shape, variant, ours, peers, bounds=self.limit.bounds(ids, stack))


def cases(suite: str, setting: Setting) -> Iterator[Case]:
    """Cases that share their weights follow one another."""
    make = _Maker(suite, setting, problems.Limit.of(setting))
    generator = random.Random(setting.seed)
    main, others = ((QWEN3, MIXTRAL), OTHERS) if setting.gpu else ((TOY,), ())
    counts, bands = (TOKENS, BANDS) if setting.gpu else (TOKENS[1:2], BANDS[1:2])
    for layer in main:
        for tokens in counts:
            yield from make.in_graphs(layer, tokens, "layer")
        for stack, tokens in itertools.product(layer.stacks(), counts):
            yield make.ragged(layer, stack, tokens)
    for layer, band in itertools.product(main + others, bands):
        tokens = band.draw(generator)
        for part in ("random", "skewed") if layer in main else ("random",):
            yield from make.in_graphs(layer, tokens, part)
    # XLA's `ragged_dot` takes 32 GiB for Qwen3's largest case, and JAX keeps them. So that is last.
    for layer, tokens in itertools.product(reversed(main), counts):
        yield make.under_jit(layer, tokens)
