"""Writes a compressed-tensors checkpoint that appears whole, or not at all."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._basics.extras import require
from jaxquant._basics.groups import PER_ROW, PER_TENSOR
from jaxquant._basics.types import Array, dtype_name
from jaxquant.checkpoint._codes import Codes
from jaxquant.checkpoint._compressed_tensors import inexpressible, quantization_config
from jaxquant.checkpoint._rules import Scheme
from jaxquant.checkpoint._schemes import without_quantization
from jaxquant.checkpoint._source import CONFIG, INDEX, SINGLE_FILE, CheckpointError

SHARD_BYTES = 2 * 10**9


def _write_json(path: Path, document: dict[str, Any]) -> None:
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
        for path in (*draft.rglob("*"), draft):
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


def _write_shards(folder: Path, layers: Iterable[dict[str, Array]]) -> int:
    """Holds one shard's NumPy arrays at a time, and splits no layer. Returns the bytes written."""
    shards: list[list[str]] = []
    pending: dict[str, Array] = {}
    total = 0

    def flush() -> None:
        _save(pending, folder / f".shard-{len(shards)}")
        shards.append(list(pending))
        pending.clear()

    for layer in layers:
        size = sum(array.nbytes for array in layer.values())
        if pending and size + sum(array.nbytes for array in pending.values()) > SHARD_BYTES:
            flush()
        # safetensors writes an array's memory as it lies, whatever its strides.
        pending |= {name: np.asarray(array, order="C") for name, array in layer.items()}
        total += size
    flush()

    if len(shards) == 1:
        (folder / ".shard-0").rename(folder / SINGLE_FILE)
        return total
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        shard = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f".shard-{index}").rename(folder / shard)
        weight_map |= dict.fromkeys(names, shard)
    _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _scheme_of(name: str, codes: Codes) -> Scheme:
    if codes.values.ndim != 2 or not name.endswith(".weight"):
        raise CheckpointError(name, "is in 8 bits, but is not the matrix of a linear layer")
    keywords: Any = codes.keywords
    static = keywords.get("scale") is not None
    scheme = Scheme(
        dtype_name(codes.values.dtype),
        codes.group,
        PER_TENSOR if static else keywords.get("group") or PER_ROW,
        static,
        keywords.get("symmetric", True) and keywords.get("zero_point") is None,
        keywords.get("amax_limit"),
        bool(keywords.get("power_of_two")),
    )
    if feature := inexpressible(scheme):
        raise CheckpointError(name, f"has {feature}, which compressed-tensors cannot store")
    return scheme


def _layer_tensors(layer: str, codes: Codes) -> dict[str, Array]:
    scale = codes.scale.reshape(1) if codes.group == PER_TENSOR else codes.scale
    tensors = {f"{layer}.weight": codes.values, f"{layer}.weight_scale": scale}
    if (input_scale := codes.keywords.get("scale")) is not None:
        tensors[f"{layer}.input_scale"] = np.asarray(input_scale, np.float32).reshape(1)
    if (zero_point := codes.keywords.get("zero_point")) is not None:
        if not -128 <= (number := np.asarray(zero_point).item()) <= 127:
            raise CheckpointError(layer, f"has the zero point {number}, which int8 cannot hold")
        tensors[f"{layer}.input_zero_point"] = np.array([number], np.int8)
    return tensors


def write_checkpoint(
    folder: Path,
    config: dict[str, Any],
    tensors: Iterable[tuple[str, Array | Codes]],
    ignore: list[str],
) -> int:
    """Writes the weights and the config into a `new_folder`, and returns the weights' bytes.

    `ignore` names the linear layers that are in float.
    """
    layers: dict[Scheme, list[str]] = {}

    def stored() -> Iterator[dict[str, Array]]:
        for name, tensor in tensors:
            if isinstance(tensor, Codes):
                layer = name.removesuffix(".weight")
                layers.setdefault(_scheme_of(name, tensor), []).append(layer)
                yield _layer_tensors(layer, tensor)
            else:
                yield {name: tensor}

    size = _write_shards(folder, stored())
    config = without_quantization(config)
    if layers:
        config["quantization_config"] = quantization_config(layers, ignore)
    # Last, so that the draft left by a power cut is no checkpoint to any reader.
    _write_json(folder / CONFIG, config)
    return size
