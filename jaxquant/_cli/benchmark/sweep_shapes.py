"""The sweep's shapes: the layers of real models, at random numbers of tokens."""

import math
import random
from typing import NamedTuple


class Model(NamedTuple):
    """A decoder's sizes, as in its config.json, and the devices that share each layer."""

    name: str
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    shards: int = 1
    activation: str = "silu"

    @property
    def label(self) -> str:
        return self.name if self.shards == 1 else f"{self.name}/{self.shards}"

    def layers(self) -> dict[str, tuple[int, int]]:
        """N and K on one device, under tensor parallelism."""
        queries = self.heads * self.head_dim // self.shards
        keys = self.kv_heads * self.head_dim // self.shards
        hidden = self.mlp_width // self.shards
        return {
            "qkv": (queries + 2 * keys, self.width),
            "output": (self.width, queries),
            "gate-up": (2 * hidden, self.width),
            "down": (self.width, hidden),
        }


MODELS = (
    Model("Llama-3.2-1B", 2048, 8192, 32, 8, 64),
    Model("Qwen2.5-1.5B", 1536, 8960, 12, 2, 128),
    Model("Qwen3-4B", 2560, 9728, 32, 8, 128),
    Model("Qwen2.5-7B", 3584, 18944, 28, 4, 128),
    Model("Gemma-2-9B", 3584, 14336, 16, 8, 256, activation="gelu_tanh"),
    Model("Phi-4", 5120, 17920, 40, 10, 128, shards=2),
    Model("Codestral-22B", 6144, 16384, 48, 8, 128, shards=2),
    Model("Gemma-3-27B", 5376, 21504, 32, 16, 128, activation="gelu_tanh"),
    Model("Qwen3-32B", 5120, 25600, 64, 8, 128, shards=4),
    Model("Llama-3.1-70B", 8192, 28672, 64, 8, 128, shards=8),
)
TOY = Model("toy", 128, 384, 2, 1, 128)  # for a CPU


class Band(NamedTuple):
    first: int
    last: int

    @property
    def label(self) -> str:
        return f"{self.first:,} to {self.last:,}"

    def draw(self, generator: random.Random) -> int:
        """Log-uniform, and both ends included."""
        return math.floor(self.first * math.pow((self.last + 1) / self.first, generator.random()))


BANDS = (Band(1, 32), Band(33, 128), Band(129, 512), Band(513, 2048), Band(2049, 8192))
