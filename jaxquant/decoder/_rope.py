"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._basics.types import Array
from jaxquant.decoder._fields import Fields

Rotation: TypeAlias = tuple[Array, Array]  # cosines and sines, each [1, T, 1, head_dim / 2]

_TRAINED = "original_max_position_embeddings"


# Each scaling divides slow frequencies by its `factor`. `kept` gives the share of each that stays.
class LinearScaling(NamedTuple):
    factor: float

    def kept(self, frequencies: Array, theta: float) -> Array:
        return np.zeros_like(frequencies)


class Llama3Scaling(NamedTuple):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def kept(self, frequencies: Array, theta: float) -> Array:
        _, low, high, trained_context = self
        turns = trained_context * frequencies / (2 * np.pi)
        return np.clip((turns - low) / (high - low), 0, 1)


class YarnScaling(NamedTuple):
    factor: float
    beta_slow: float
    beta_fast: float
    original_max_position_embeddings: float
    truncate: bool
    attention_factor: float  # multiplies queries and keys

    def kept(self, frequencies: Array, theta: float) -> Array:
        # The ramp runs between the indices of the frequencies that make these numbers of turns.
        turns, count = np.array([self.beta_fast, self.beta_slow]), len(frequencies)
        periods = self.original_max_position_embeddings / turns
        start, end = count * np.log(periods / (2 * np.pi)) / np.log(theta)
        if self.truncate:
            start, end = np.floor(start), np.ceil(end)
        start, end = max(start, 0), min(end, 2 * count - 1)
        return 1 - np.clip((np.arange(count) - start) / (end - start or 0.001), 0, 1)


Scaling: TypeAlias = LinearScaling | Llama3Scaling | YarnScaling


def _read_llama3(rope: Fields, trained: float) -> Llama3Scaling:
    factor, low, high = (rope.number(key, whole=False) for key in Llama3Scaling._fields[:3])
    if high <= low:
        raise rope.refuse("high_freq_factor", high, "above low_freq_factor")
    return Llama3Scaling(factor, low, high, trained)


def _read_yarn(rope: Fields, trained: float, context: int, truncate: bool) -> YarnScaling:
    factor = rope.number("factor", context / trained, whole=False)
    weights = [rope.number_unless_zero(key, 0) for key in ("mscale", "mscale_all_dim")]
    above, below = (
        1 + 0.1 * weight * math.log(max(factor, 1))
        for weight in (weights if all(weights) else (1, 0))
    )
    betas = rope.number_unless_zero("beta_slow", 1), rope.number_unless_zero("beta_fast", 32)
    attention_factor = rope.number("attention_factor", above / below, whole=False)
    return YarnScaling(factor, *betas, trained, truncate, attention_factor)


def read_rope(fields: Fields) -> tuple[float, Scaling | None, int]:
    """The base, the scaling, and the context that they allow."""
    context = fields.number("max_position_embeddings", 2048)
    key = "rope_scaling" if fields.given.get("rope_scaling") else "rope_parameters"
    section = fields.given.get(key) or {}
    if not isinstance(section, dict) or any(isinstance(each, dict) for each in section.values()):
        raise fields.refuse(key, section, "an object, the same for all layers")
    rope = Fields(fields.path, section)
    rope.choice("partial_rotary_factor", (1,), fields.given.get("partial_rotary_factor", 1))
    theta = rope.number("rope_theta", fields.given.get("rope_theta", 10000), whole=False)
    kinds = "default", "linear", "llama3", "yarn"
    kind = rope.choice("rope_type", kinds, section.get("type", "default"))
    if kind == "default":
        return theta, None, context
    if kind == "linear":
        factor = rope.number("factor", whole=False)
        return theta, LinearScaling(factor), max(context, int(context * factor))
    # In transformers this field, unlike the others, is overruled from the top level.
    trained = fields.number(_TRAINED, rope.given.get(_TRAINED, context), whole=False)
    if kind == "llama3":
        return theta, _read_llama3(rope, trained), context
    yarn = _read_yarn(rope, trained, context, rope.flag("truncate", "truncate" not in section))
    return theta, yarn, max(context, int(trained * yarn.factor))


def rotation(head_dim: int, theta: float, scaling: Scaling | None, positions: Array) -> Rotation:
    frequencies: Array = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling is not None:
        kept = scaling.kept(frequencies, theta)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = jnp.outer(positions.astype("float32"), frequencies.astype("float32"))
    angles = angles[None, :, None, :]
    gain = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1
    # XLA would otherwise work them out again for every head of every layer.
    kept_whole: Rotation = jax.lax.optimization_barrier(
        (gain * jnp.cos(angles), gain * jnp.sin(angles))
    )
    return kept_whole


def rotate(x: Array, rotation: Rotation) -> Array:
    cos, sin = rotation
    first, second = jnp.split(x.astype("float32"), 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
