"""Measures what quantisation costs a decoder: as a whole, and layer by layer."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._basics.types import Array
from jaxquant.decoder import Decoder
from jaxquant.decoder._block import Block, run_block
from jaxquant.decoder._config import PROJECTIONS, Config, Routing, block_prefix
from jaxquant.decoder._experts import Experts
from jaxquant.decoder._linear import Linear
from jaxquant.decoder._model import run_blocks

EXPERTS = "mlp.experts"  # those of a block count as one layer


class Window(NamedTuple):
    """A stretch of text, each field `[1, T]`. The last is padded, so that all share a program."""

    tokens: Array
    next_tokens: Array
    counted: Array


def windows_of(tokens: Sequence[int], longest: int) -> list[Window]:
    predicted = len(tokens) - 1
    length = min(longest, predicted)
    fields = (np.int32(tokens[:-1]), np.int32(tokens[1:]), np.ones(predicted, bool))  # type: ignore[arg-type]
    padded = (np.pad(each, (0, -predicted % length)).reshape(-1, 1, length) for each in fields)
    return [Window(*window) for window in zip(*padded, strict=True)]


@jax.jit
def _final_states(model: Decoder, window: Window) -> Array:
    """Far smaller than the logits, which the head makes from them when they are needed."""
    return run_blocks(model, window.tokens).hidden


@jax.jit
def _losses(heads: tuple[Linear, Linear], exact: Array, found: Array, window: Window) -> Array:
    pairs = zip(heads, (exact, found), strict=True)
    exact, found = (jax.nn.log_softmax(head(states, "float32")) for head, states in pairs)
    surprise = -jnp.take_along_axis(found, window.next_tokens[..., None], axis=-1)[..., 0]
    divergence = (jnp.exp(exact) * (exact - found)).sum(axis=-1)
    return jnp.stack([each.sum(where=window.counted) for each in (surprise, divergence)])


class Reading(NamedTuple):
    """What a model has made of a text."""

    head: Linear
    states: list[Array]  # for each window

    @classmethod
    def of(cls, model: Decoder, windows: Iterable[Window]) -> "Reading":
        return cls(model._head, [_final_states(model, window) for window in windows])


def perplexity_and_kl(
    exact: Reading, found: Reading, windows: Sequence[Window]
) -> tuple[float, float]:
    """Of `found`; the KL is from `exact`, in nats a token."""
    each_window = zip(exact.states, found.states, windows, strict=True)
    sums = sum(_losses((exact.head, found.head), *each) for each in each_window)
    surprise, divergence = np.asarray(sums, "float64") / sum(w.counted.sum() for w in windows)
    return float(np.exp(surprise)), float(divergence)


@dataclass(frozen=True)
class _Watched(Linear):
    """A float layer that keeps the input that it was last given."""

    inputs: list[Array] = field(default_factory=list)

    def __call__(self, x: Array, out_dtype: Any = None) -> Array:
        self.inputs[:] = [x]
        return super().__call__(x, out_dtype)


@dataclass(frozen=True)
class _WatchedExperts(Experts):
    inputs: list[Array] = field(default_factory=list)

    def __call__(self, x: Array, routing: Routing) -> tuple[Array, Array]:
        self.inputs[:] = [x]
        return super().__call__(x, routing)


def _squares(found: Array, exact: Array) -> Array:
    found, exact = found.astype("float32"), exact.astype("float32")
    return jnp.stack([((found - exact) ** 2).sum(), (exact**2).sum()])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _block_errors(
    config: Config,
    flash: bool,
    schemes: tuple[str, ...],
    block: Block,
    stream: tuple[Array, Array],
    counted: Array,
) -> tuple[tuple[Array, Array], dict[tuple[str, str], Array]]:
    """Runs a float block. Also gives each layer's squared error, beside its squared output."""
    watched = [_Watched(each.weight, each.bias) for each in (*block.qkv, block.out)]
    block = block._replace(qkv=(watched[0],), out=watched[1])
    if block.experts:
        block = block._replace(experts=_WatchedExperts(**vars(block.experts)))
    elif block.gate_up and block.down:
        watched += [_Watched(each.weight, each.bias) for each in (*block.gate_up, block.down)]
        block = block._replace(gate_up=(watched[2],), down=watched[3])
    rotation = config.rotation_at(jnp.arange(counted.shape[1]))
    stream = run_block(config, flash, block, *stream, rotation)[:2]

    sums = {}
    for names, merged in zip(PROJECTIONS, watched, strict=False):
        ends = np.cumsum([config.linear_shapes()[name][0] for name in names])
        x = jnp.where(counted[..., None], merged.inputs[0], 0)
        for name, weight in zip(names, jnp.split(merged.weight, ends[:-1]), strict=True):
            exact = Linear(weight)(x, "float32")
            for scheme in schemes:
                found = Linear.quantized(weight, None, scheme)(x, "float32")
                sums[scheme, name] = _squares(found, exact)
    if isinstance(block.experts, _WatchedExperts) and config.routing:
        x = jnp.where(counted[..., None], block.experts.inputs[0], 0)
        exact, _ = block.experts(x, config.routing)
        for scheme in schemes:
            found, _ = block.experts.quantized(scheme)(x, config.routing)
            sums[scheme, EXPERTS] = _squares(found, exact)
    return stream, sums


def layer_errors(
    model: Decoder, schemes: Sequence[str], windows: Sequence[Window]
) -> dict[str, dict[str, float]]:
    """By scheme and layer: the relative error of its output, on the float model's own input."""
    totals: dict[tuple[str, str], Any] = {}
    for window in windows:
        x = model._embedding[window.tokens]
        stream = x, jnp.zeros_like(x)
        for index, block in enumerate(model._blocks):
            stream, sums = _block_errors(
                model._config, model._flash, tuple(schemes), block, stream, window.counted
            )
            for (scheme, name), pair in jax.device_get(sums).items():
                key = scheme, block_prefix(index) + name
                totals[key] = totals.get(key, 0) + pair.astype("float64")
    errors: dict[str, dict[str, float]] = {scheme: {} for scheme in schemes}
    for (scheme, layer), (error, exact) in totals.items():
        errors[scheme][layer] = float(np.sqrt(error / exact)) if exact else 0.0
    return errors
