"""Builds the decoder from a checkpoint, one block at a time."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant._basics.extras import progress
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype
from jaxquant.checkpoint._codes import on_device
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._source import Source
from jaxquant.decoder._attention import has_flash_attention
from jaxquant.decoder._block import Block
from jaxquant.decoder._config import (
    FINAL_NORM,
    HEAD,
    HEAD_NORMS,
    NORMS,
    PROJECTIONS,
    Config,
    block_prefix,
)
from jaxquant.decoder._config_file import read_config
from jaxquant.decoder._experts import Experts
from jaxquant.decoder._linear import Linear, merge
from jaxquant.decoder._model import Decoder
from jaxquant.decoder._tensors import check_tensors, embedding_name, sparse_module


def open_decoder(source: Source, *, to_quantize: bool) -> tuple[Reader, Config]:
    """Checks that the checkpoint holds just the tensors that its config calls for."""
    config = read_config(source)
    reader = Reader.of_floats(source) if to_quantize else Reader(source)
    check_tensors(source.config_path, reader, config)
    return reader, config


def assemble_block(
    config: Config,
    index: int,
    norm: Callable[[str], Array],
    linear: Callable[[str], Linear],
    experts: Callable[[], Experts],
    lay_out: Callable[[Any], Any],
) -> Block:
    """`norm` and `linear` make the part that has this name in a block."""

    def layers(names: tuple[str, ...]) -> tuple[Linear, ...]:
        parts = merge([*map(linear, names)])
        return tuple(replace(part, weight=lay_out(part.weight)) for part in parts)

    attention_norm, mlp_norm = map(norm, NORMS)
    qkv, (out,) = map(layers, PROJECTIONS[:2])
    block = Block(attention_norm, mlp_norm, qkv, out)
    if config.is_sparse(index):
        block = block._replace(experts=experts().laid_out(lay_out))
    else:
        gate_up, (down,) = map(layers, PROJECTIONS[2:])
        block = block._replace(gate_up=gate_up, down=down)
    if config.architecture.head_norms:
        block = block._replace(head_norms=(norm(HEAD_NORMS[0]), norm(HEAD_NORMS[1])))
    if config.windows:
        block = block._replace(window=config.windows[index])
    # Waiting keeps the host from queueing up the float weights of many blocks.
    jax.block_until_ready(block)
    return block


def read_decoder(
    reader: Reader,
    config: Config,
    scheme: str | None = None,
    dtype: DTypeLike | None = None,
    lay_out: Callable[[Any], Any] = jq.pack,
    skip: Container[str] = (),
) -> Decoder:
    """`scheme` quantises the blocks' float layers, but for routers and the weights in `skip`."""
    table = embedding_name(reader, config)
    dtype = check_dtype("dtype", reader.entries[table].dtype if dtype is None else dtype, FLOATS)

    def floats(name: str) -> Array:
        return jnp.asarray(reader.tensor(name), dtype)

    def linear(layer: str, scheme: str | None) -> Linear:
        name = f"{layer}.weight"
        bias = floats(f"{layer}.bias") if f"{layer}.bias" in reader.entries else None
        if name in reader.schemes:
            keywords: Any = reader.activations(name)
            return Linear(reader.tensor(name), bias, **keywords)
        if scheme is None or name in skip:
            return Linear(floats(name), bias)
        return Linear.quantized(reader.tensor(name), bias, scheme)

    def experts(module: str) -> Experts:
        prefix = f"{module}.experts"
        gate_up, down, keywords = reader.stored_experts(prefix)
        router = linear(f"{module}.gate", None)
        stored = Experts(router, on_device(gate_up), on_device(down), tuple(keywords.items()))
        if not stored.is_float:
            return stored
        if scheme is None or reader.experts[prefix].names[0] in skip:
            return Experts(router, stored.gate_up.astype(dtype), stored.down.astype(dtype))
        return stored.quantized(scheme)

    def block(index: int) -> Block:
        prefix = block_prefix(index)
        return assemble_block(
            config,
            index,
            lambda name: floats(f"{prefix}{name}.weight"),
            lambda name: linear(prefix + name, scheme),
            lambda: experts(sparse_module(reader, index)),
            lay_out,
        )

    embedding = floats(table)
    has_head = HEAD in reader.entries and table != HEAD
    head = linear("lm_head", None) if has_head else Linear(embedding)
    if config.tied and head.is_float and jnp.array_equal(head.weight, embedding):
        head = Linear(embedding)  # some writers store a tied head twice
    return Decoder(
        embedding,
        tuple(map(block, progress(range(config.layers), "Loading"))),
        floats(FINAL_NORM),
        replace(head, weight=lay_out(head.weight)),
        config,
        has_flash_attention(config, embedding),
    )
