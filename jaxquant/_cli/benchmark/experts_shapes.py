"""The expert layers of real models, and random routings through them."""

from typing import NamedTuple

import numpy as np

from jaxquant._basics.types import Shape


class Layer(NamedTuple):
    """One device's part of a model's expert layer."""

    name: str
    experts: int
    top_k: int
    width: int
    hidden: int

    def stacks(self) -> tuple[Shape, Shape]:
        """The shapes of `gate_up` and `down`."""
        gate_up = self.experts, 2 * self.hidden, self.width
        return gate_up, (self.experts, self.width, self.hidden)


QWEN3 = Layer("Qwen3-30B-A3B", 128, 8, 2048, 768)
MIXTRAL = Layer("Mixtral-8x7B", 8, 2, 4096, 14336)
OTHERS = (
    Layer("DeepSeek-V2-Lite", 64, 6, 2048, 1408),
    Layer("DeepSeek-V3/8", 256, 8, 7168, 2048 // 8),  # under tensor parallelism
    Layer("Qwen3-Next-80B-A3B", 512, 10, 2048, 512),
    Layer("Llama-4-Scout", 16, 1, 5120, 8192),
    Layer("gpt-oss-20b", 32, 4, 2880, 2880),
)
TOY = Layer("toy", 4, 2, 256, 128)  # for a CPU
TOKENS = (1, 16, 128, 1024, 8192)


def route(layer: Layer, tokens: int, seed: int, skewed: bool = False) -> np.ndarray:
    """`[tokens, top_k]` ids. Each token takes different experts, all equally likely.

    If `skewed`, expert 0 gets a third of the rows. A token may then name it more than once, since
    it could otherwise have no more than one row in `top_k`.
    """
    random = np.random.default_rng([abs(seed), tokens])
    first = int(skewed)
    draws = random.random((tokens, layer.experts - first), dtype=np.float32)
    ids = first + draws.argpartition(layer.top_k - 1)[:, : layer.top_k].astype(np.int32)
    if skewed:
        ids.flat[random.permutation(ids.size)[: round(ids.size / 3)]] = 0
    return ids
