"""Builds the decoder from a checkpoint, one block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant._basics.extras import progress
from jaxquant._basics.types import FLOATS, Array, DTypeLike, Shape, check_dtype
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._schemes import rules_of
from jaxquant.checkpoint._source import CONFIG, CheckpointError, Source
from jaxquant.llama._attention import has_flash_attention
from jaxquant.llama._config import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    NORMS,
    PROJECTIONS,
    Config,
    block_prefix,
    read_config,
)
from jaxquant.llama._linear import Linear, merge
from jaxquant.llama._model import Block, Llama


def _expected_tensors(config: Config, with_head: bool) -> Iterator[tuple[str, Shape]]:
    yield EMBEDDING, (config.vocabulary, config.width)
    yield FINAL_NORM, (config.width,)
    if with_head:
        yield HEAD, (config.vocabulary, config.width)
    for index in range(config.layers):
        for name, shape in config.block_shapes().items():
            yield block_prefix(index) + name, shape


def open_llama(source: Source, *, to_quantize: bool) -> tuple[Reader, Config]:
    """Checks that the checkpoint holds just the tensors that its config calls for."""
    config = read_config(source)
    if to_quantize and rules_of(source).targets:
        raise CheckpointError(
            source.config_path,
            "the checkpoint is already quantised, and a scheme needs a float one",
        )
    reader = Reader(source)
    unclaimed = dict(reader.entries)
    for name, shape in _expected_tensors(config, not config.tied or HEAD in unclaimed):
        if (entry := unclaimed.pop(name, None)) is None:
            raise CheckpointError(source.config_path, f"calls for {name}, which no shard holds")
        if entry.shape != shape:
            raise entry.error(f"has shape {list(entry.shape)}, but {CONFIG} implies {list(shape)}")
        may_be_codes = name in reader.schemes and name != EMBEDDING
        if entry.dtype not in FLOATS and not may_be_codes:
            raise entry.error(f"is {entry.dtype}, but must be a float")
    for name, entry in unclaimed.items():
        if not name.endswith("rotary_emb.inv_freq"):  # old files keep what the config implies
            raise entry.error(f"has no place in the Llama that {CONFIG} describes")
    return reader, config


def assemble_block(
    norms: list[Array], linear: Callable[[str], Linear], lay_out: Callable[[Any], Any]
) -> Block:
    """`linear` makes the layer of a name in `PROJECTIONS`."""
    qkv, (out,), gate_up, (down,) = (
        tuple(replace(part, weight=lay_out(part.weight)) for part in merge([*map(linear, names)]))
        for names in PROJECTIONS
    )
    # Waiting keeps the host from queueing up the float weights of many blocks.
    block: Block = jax.block_until_ready(Block(norms[0], norms[1], qkv, out, gate_up, down))
    return block


def read_llama(
    reader: Reader,
    config: Config,
    scheme: str | None = None,
    dtype: DTypeLike | None = None,
    lay_out: Callable[[Any], Any] = jq.pack,
) -> Llama:
    dtype = check_dtype(
        "dtype", reader.entries[EMBEDDING].dtype if dtype is None else dtype, FLOATS
    )

    def floats(name: str) -> Array:
        return jnp.asarray(reader.tensor(name), dtype)

    def linear(layer: str, scheme: str | None) -> Linear:
        name = f"{layer}.weight"
        bias = floats(f"{layer}.bias") if f"{layer}.bias" in reader.entries else None
        if name in reader.schemes:
            keywords: Any = reader.activations(name)
            return Linear(reader.tensor(name), bias, **keywords)
        if scheme is None:
            return Linear(floats(name), bias)
        return Linear.quantized(reader.tensor(name), bias, scheme)

    def block(prefix: str) -> Block:
        norms = [floats(f"{prefix}{name}.weight") for name in NORMS]
        return assemble_block(norms, lambda name: linear(prefix + name, scheme), lay_out)

    embedding = floats(EMBEDDING)
    head = linear("lm_head", None) if HEAD in reader.entries else Linear(embedding)
    if config.tied and head.is_float and jnp.array_equal(head.weight, embedding):
        head = Linear(embedding)  # some writers store a tied head twice
    return Llama(
        embedding,
        tuple(block(block_prefix(i)) for i in progress(range(config.layers), "Loading")),
        floats(FINAL_NORM),
        replace(head, weight=lay_out(head.weight)),
        config,
        has_flash_attention(config, embedding),
    )
