"""Holds a checkpoint's tensors to its config."""

from collections.abc import Iterator
from pathlib import Path

from jaxquant._basics.types import FLOATS, Shape
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._source import CONFIG, CheckpointError
from jaxquant.decoder._config import EMBEDDING, FINAL_NORM, HEAD, Config, Routing, block_prefix


def embedding_name(reader: Reader, config: Config) -> str:
    """A tied model may store either of its two names."""
    return (
        HEAD if config.tied and reader.entries.keys() & {EMBEDDING, HEAD} == {HEAD} else EMBEDDING
    )


def sparse_module(reader: Reader, block: int) -> str:
    """That which holds the block's router and experts. Mixtral's has had two names."""
    older = f"{block_prefix(block)}block_sparse_moe"
    return older if f"{older}.gate.weight" in reader.entries else f"{block_prefix(block)}mlp"


def _expert_tensors(
    path: Path, reader: Reader, module: str, routing: Routing, width: int
) -> Iterator[tuple[str, Shape]]:
    yield f"{module}.gate.weight", (routing.experts, width)
    found = reader.experts.get(f"{module}.experts")
    sizes = routing.experts, width, routing.expert_width
    if found is None or (found.count, found.width, found.hidden) != sizes:
        wanted = f"{routing.experts} gated MLPs of {width} x {routing.expert_width}"
        cause = f"calls for {module}.experts to be {wanted}, which the shards do not hold"
        raise CheckpointError(path, cause)
    yield from ((name, reader.entries[name].shape) for name in found.names)


def _expected_tensors(path: Path, reader: Reader, config: Config) -> Iterator[tuple[str, Shape]]:
    table = embedding_name(reader, config)
    yield table, (config.vocabulary, config.width)
    yield FINAL_NORM, (config.width,)
    if not config.tied or (HEAD in reader.entries and table != HEAD):
        yield HEAD, (config.vocabulary, config.width)
    for index in range(config.layers):
        for name, shape in config.block_shapes(index).items():
            yield block_prefix(index) + name, shape
        if config.routing and config.is_sparse(index):
            module = sparse_module(reader, index)
            yield from _expert_tensors(path, reader, module, config.routing, config.width)


def check_tensors(config_path: Path, reader: Reader, config: Config) -> None:
    unclaimed, table = dict(reader.entries), embedding_name(reader, config)
    for name, shape in _expected_tensors(config_path, reader, config):
        if (entry := unclaimed.pop(name, None)) is None:
            raise CheckpointError(config_path, f"calls for {name}, which no shard holds")
        if entry.shape != shape:
            raise entry.error(f"has shape {list(entry.shape)}, but {CONFIG} implies {list(shape)}")
        may_be_codes = name in reader.schemes and name != table
        if entry.dtype not in FLOATS and not may_be_codes:
            raise entry.error(f"is {entry.dtype}, but must be a float")
    for name, entry in unclaimed.items():
        if not name.endswith("rotary_emb.inv_freq"):  # old files keep what the config implies
            model = config.architecture.name
            raise entry.error(f"has no place in the {model} that {CONFIG} describes")
