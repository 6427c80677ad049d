"""Writes a compressed-tensors checkpoint that appears whole, or not at all."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxquant._basics.extras import require
from jaxquant._basics.types import Array
from jaxquant.checkpoint._source import INDEX, SINGLE_FILE, CheckpointError

SHARD_BYTES = 2 * 10**9


def quantization_config(scheme: str) -> dict[str, Any]:
    """For a model whose linear layers, apart from the head, follow `scheme`."""
    kind = "int" if scheme == "int8" else "float"
    codes = {"num_bits": 8, "type": kind, "symmetric": True}
    weights: dict[str, Any] = {"strategy": "channel"}
    inputs: dict[str, Any] = {"strategy": "token"}
    if scheme == "fp8-block":
        weights = {"strategy": "block", "block_structure": [128, 128]}
        inputs = {"strategy": "group", "group_size": 128}
    group = {
        "targets": ["Linear"],
        "weights": {**codes, **weights, "dynamic": False},
        "input_activations": {**codes, **inputs, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Yields a draft folder, which takes this name when the block ends without an error."""
    out = Path(os.path.realpath(os.path.expanduser(name)))
    draft = out.parent / f".{out.name[:100]}.partial-{secrets.token_hex(4)}"
    new_parents = [parent for parent in out.parents if not os.path.exists(parent)]
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise CheckpointError(name, "already exists, and is not an empty folder")
        if out == Path.cwd() or out.is_mount():
            raise CheckpointError(name, "cannot be replaced in one step: name a folder inside it")
        draft.mkdir(parents=True)
        if out.exists():
            shutil.copymode(out, draft)
        yield draft
        for path in (*draft.iterdir(), draft):
            _flush_to_disk(path)
        draft.rename(out)  # fails if files have appeared there since
    except OSError as error:
        raise CheckpointError(name, f"cannot be written ({error.strerror})") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):  # it stays if it holds `out`, or anything else
                parent.rmdir()


def _save(tensors: dict[str, Array], path: Path) -> None:
    try:
        require("safetensors.numpy", "models").save_file(tensors, path, {"format": "pt"})
    except require("safetensors", "models").SafetensorError as error:
        raise OSError(None, str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors keeps it from other users


def write_shards(folder: Path, layers: Iterable[dict[str, Array]]) -> int:
    """Holds one shard's NumPy arrays at a time, and splits no layer. Returns the bytes written."""
    shards: list[list[str]] = []
    pending: dict[str, Array] = {}
    total = 0

    def flush() -> None:
        _save(pending, folder / str(len(shards)))
        shards.append(list(pending))
        pending.clear()

    for layer in layers:
        size = sum(array.nbytes for array in layer.values())
        if pending and size + sum(array.nbytes for array in pending.values()) > SHARD_BYTES:
            flush()
        pending |= layer
        total += size
    flush()

    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return total
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        shard = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / shard)
        weight_map |= dict.fromkeys(names, shard)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total
