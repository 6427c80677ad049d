"""Llama's blocks in plain `jax.numpy`, as a user might write them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark.operands import SEED, Floats

Product = Callable[[Array, str], Array]  # multiplies by one of the block's weights


@dataclass(frozen=True)
class Transformer:
    """Its parameters are a list of blocks, or one block of stacks if it is `scanned`."""

    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    layers: int
    scanned: bool = False

    def shapes(self) -> dict[str, Shape]:
        kv = self.width // self.heads * self.kv_heads
        widths = {"q": self.width, "k": kv, "v": kv, "out": self.width}
        widths |= {"gate": self.mlp_width, "up": self.mlp_width}
        shapes: dict[str, Shape] = {name: (self.width, n) for name, n in widths.items()}
        return shapes | {"down": (self.mlp_width, self.width)}

    def random_params(self) -> Any:
        size = self.layers, *SEED.shape
        seeds = np.random.default_rng(0).integers(2**32, size=size, dtype=np.uint32)
        block = functools.partial(_random_block, self)
        return lax.map(block, seeds) if self.scanned else [*map(block, seeds)]

    def __call__(self, params: Any, x: Array) -> Array:
        def block(x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
            return self._block(x, lambda x, name: x @ weights[name]), None

        if self.scanned:
            return lax.scan(block, x, params)[0]
        return functools.reduce(lambda x, weights: block(x, weights)[0], params, x)

    def by_hand(self, params: Any, x: Array) -> Array:
        """The same on `linear`, with a `Quantized` for each weight."""

        def block(x: Array, weights: dict[str, jq.Quantized], index: Any = None) -> Array:
            return self._block(x, lambda x, name: jq.linear(x, weights[name], index=index))

        if self.scanned:
            return lax.fori_loop(0, self.layers, lambda i, x: block(x, params, i), x)
        return functools.reduce(block, params, x)

    def _block(self, x: Array, product: Product) -> Array:
        normed, shape = _rms_norm(x), (*x.shape[:2], -1, self.width // self.heads)
        q, k, v = (product(normed, name).reshape(shape) for name in "qkv")
        has_cudnn = jax.default_backend() == "gpu" and x.shape[1] > 1
        attended = jax.nn.dot_product_attention(
            _rotate(q),
            _rotate(k),
            v,
            is_causal=True,
            implementation="cudnn" if has_cudnn else "xla",
        )
        x += product(attended.reshape(x.shape), "out")
        normed = _rms_norm(x)
        return x + product(jax.nn.silu(product(normed, "gate")) * product(normed, "up"), "down")


LLAMA_3_8B = Transformer(4096, 14336, 32, 8, layers=32)
TOY = Transformer(128, 256, 2, 1, layers=2)


@functools.partial(jax.jit, static_argnums=0)
def _random_block(model: Transformer, seed: Array) -> dict[str, Array]:
    shapes = enumerate(model.shapes().items())
    return {name: Floats(s, spread=s[0] ** -0.5).make(seed + i) for i, (name, s) in shapes}


def _rms_norm(x: Array) -> Array:
    wide = x.astype("float32")
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def _rotate(x: Array) -> Array:
    _, length, _, head_dim = x.shape
    frequencies = 5e5 ** -(jnp.arange(0, head_dim, 2) / head_dim)
    angles = jnp.outer(jnp.arange(length), frequencies)[:, None]
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, -1).astype(x.dtype)
