"""One block of the decoder: attention, and then an MLP or experts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array
from jaxquant.decoder._attention import Attention, KeysAndValues
from jaxquant.decoder._config import Config
from jaxquant.decoder._experts import Experts
from jaxquant.decoder._linear import Linear, add_rms_norm, gated_of_norm, share_codes
from jaxquant.decoder._rope import Rotation


class Block(NamedTuple):
    """`qkv` and `gate_up` hold one layer each, unless scales keep their parts from merging."""

    attention_norm: Array
    mlp_norm: Array
    qkv: tuple[Linear, ...]
    out: Linear
    gate_up: tuple[Linear, ...] | None = None
    down: Linear | None = None
    experts: Experts | None = None
    head_norms: tuple[Array, Array] | None = None
    window: int | None = None


def _flatten(block: Block) -> tuple[list[Any], Any]:
    """What a block lacks has no key in its tree, so that stored trees of Llamas still match."""
    parts = {name: part for name, part in block._asdict().items() if part is not None}
    window = parts.pop("window", None)
    children = [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()]
    return children, (tuple(parts), window)


def _unflatten(static: Any, parts: Any) -> Block:
    names, window = static
    return Block(**dict(zip(names, parts, strict=True)), window=window)


jax.tree_util.register_pytree_with_keys(Block, _flatten, _unflatten)


class BlockResult(NamedTuple):
    x: Array
    residual: Array
    present: KeysAndValues
    expert_ids: Array | None = None


def run_block(
    config: Config,
    flash: bool,
    block: Block,
    x: Array,
    residual: Array,
    rotation: Rotation,
    past: KeysAndValues | None = None,
    position: Array = None,
    *,
    fused: bool = False,
) -> BlockResult:
    """The stream is `x + residual`, in and out: each sum is left to the next fused norm."""

    def project(
        parts: tuple[Linear, ...], x: Array, residual: Array, norm: Array
    ) -> tuple[Array, Array]:
        # Parts that quantise alike make the same call, which XLA runs once.
        outputs, sums = zip(*(p.of_norm(x, residual, norm, config.eps) for p in parts), strict=True)
        return jnp.concatenate(outputs, axis=-1), sums[0]

    qkv, residual = project(block.qkv, x, residual, block.attention_norm)
    attention = Attention(config, flash, block.window, block.head_norms, rotation)
    step = attention.fused_step if fused else attention.step
    x, present = attention.whole(qkv) if past is None else step(qkv, past, position)
    x = block.out(x)
    if block.experts and config.routing:
        normed, residual = add_rms_norm(x, residual, block.mlp_norm, config.eps)
        x, expert_ids = block.experts(normed, config.routing)
        return BlockResult(x, residual, present, expert_ids)
    assert block.gate_up
    assert block.down
    if share_codes(block.gate_up):
        hidden, residual = gated_of_norm(block.gate_up, x, residual, block.mlp_norm, config.eps)
        return BlockResult(block.down(hidden), residual, present)
    gate_up, residual = project(block.gate_up, x, residual, block.mlp_norm)
    return BlockResult(block.down.of_silu(gate_up), residual, present)
