"""Finds and reads the tensors of one safetensors file, or of several under an index."""

import json
import math
import os
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant._basics.extras import require
from jaxquant._basics.types import FP8, Array, Shape
from jaxquant.checkpoint._source import (
    CONFIG,
    INDEX,
    SINGLE_FILE,
    CheckpointError,
    Source,
    read_json,
)

E8M0 = "float8_e8m0fnu"  # a power of two
_DTYPES = {
    "BOOL": "bool",
    "F8_E4M3": FP8,
    "F8_E8M0": E8M0,
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32)},
}


class Entry(NamedTuple):
    """A tensor on disk."""

    name: str
    path: Path
    dtype: str
    shape: Shape
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(jnp.dtype(self.dtype).itemsize)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(self.path, f"{self.name} {cause}")

    def read(self) -> Array:
        # safetensors cannot hand fp8 to NumPy or JAX, so it only vouches for the header.
        count = math.prod(self.shape)
        array = np.fromfile(self.path, jnp.dtype(self.dtype), count, offset=self.offset)
        if array.size != count:
            raise self.error("is cut short: the file has changed since it was opened")
        try:
            return array.reshape(self.shape)
        except ValueError as error:
            raise self.error(f"has shape {list(self.shape)}, which no array can have") from error


def _entries_in(path: Path) -> dict[str, Entry]:
    safetensors = require("safetensors", "models")
    try:
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except OSError as error:
        raise CheckpointError(path, error.strerror or error) from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(path, f"truncated, or not a safetensors file ({error})") from error

    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise CheckpointError(path, f"{name} has dtype {fields['dtype']}, which jaxquant lacks")
        offset = start + fields["data_offsets"][0]
        entries[name] = Entry(name, path, _DTYPES[fields["dtype"]], tuple(fields["shape"]), offset)
    return entries


def _names_by_shard(index: Path) -> dict[str, set[str]]:
    weight_map = read_json(index).get("weight_map")
    if not (weight_map and isinstance(weight_map, dict)):
        raise CheckpointError(index, "has no weight_map")
    shards: dict[str, set[str]] = {}
    for name, shard in weight_map.items():
        # By name, not by resolved path: the Hub's cache links every file to a folder outside.
        path = PureWindowsPath(str(shard))  # which knows both kinds of slash
        if path.anchor or ".." in path.parts:
            raise CheckpointError(index, f"{shard!r} points outside the folder")
        if path.suffix != ".safetensors" or not str(shard).isprintable():
            raise CheckpointError(index, f"{shard!r} is not a safetensors file")
        shards.setdefault(str(shard), set()).add(name)
    return shards


def _refuse_other_files(source: Source) -> None:
    """With these fields, transformers would read another config or other weights than we do."""
    usual = {"configuration_files": ([], [CONFIG]), "transformers_weights": (SINGLE_FILE, INDEX)}
    for key, names in usual.items():
        if (value := source.config.get(key)) not in (None, *names):
            cause = f"{key} is {json.dumps(value)}, but only files of the usual names are read"
            raise CheckpointError(source.config_path, cause)


def find_entries(source: Source) -> dict[str, Entry]:
    """Every tensor of the checkpoint. Only headers are read."""
    _refuse_other_files(source)
    if not (source.find(INDEX) or source.find(SINGLE_FILE)):
        source.fetch([INDEX, SINGLE_FILE])
    index = source.find(INDEX)
    if single := source.find(SINGLE_FILE):
        if index and (others := _names_by_shard(index).keys() - {SINGLE_FILE}):
            cause = f"lies beside {INDEX}, which names {min(others)}: remove the stale one"
            raise CheckpointError(single, cause)
        return _entries_in(single)
    if index is None:
        raise CheckpointError(
            os.path.join(source.name, SINGLE_FILE),
            f"the file is missing, and so is {INDEX}; pickled weights (.bin, .pt) are never read",
        )
    entries: dict[str, Entry] = {}
    shards = _names_by_shard(index)
    source.fetch(list(shards))
    for shard, names in shards.items():
        path = source.file(shard)
        found = _entries_in(path)
        if absent := names - found.keys():
            raise CheckpointError(path, f"lacks {min(absent)}, which {INDEX} puts there")
        if unlisted := found.keys() - names:
            raise CheckpointError(path, f"holds {min(unlisted)}, which {INDEX} does not put there")
        entries |= found
    return entries
