"""Copies all that a checkpoint holds besides its weights: tokenizer, licence, code and so on."""

import codecs
import fnmatch
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from jaxquant.checkpoint._source import CONFIG, CheckpointError, Source, UnreachableError, read_text

_SUFFIXES = (
    "safetensors pt pth ckpt h5 msgpack ot onnx onnx_data onnx.data gguf tflite mlmodel nemo"
)
# Weights in any format, and their indices. Other `.bin` files hold such things as vocabularies.
_WEIGHTS = (
    *(f"*.{suffix}" for suffix in _SUFFIXES.split()),
    *(f"*{stem}*.bin" for stem in ("pytorch_model", "adapter_model", "openvino_model", "ggml")),
    "*.mlpackage/*",
    "*.index.json",
    "model.bin",
)
_TEXT = (".json", ".jinja", ".txt")
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def _files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not in circles. Hidden folders are tools' own, as `.git` is."""
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif not path.name.startswith(".") and path.resolve() not in above:
            yield from _files_in(path, above)


def _copy(path: Path, copy: Path) -> None:
    """Without a byte-order mark, on which other readers fail, or which they put in the prompt."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb") as file:
        is_marked = path.suffix in _TEXT and file.read(3).startswith(_MARKS)
    if is_marked:
        copy.write_bytes(read_text(path).encode())
    else:
        shutil.copyfile(path, copy)


def copy_other_files(source: Source, folder: Path) -> None:
    try:
        source.fetch_all_but(_WEIGHTS)
    except UnreachableError:
        cause = "some of its files cannot be fetched, so only those in the local cache are copied"
        warnings.warn(f"{source.name}: {cause}", stacklevel=2)
    try:
        for path in list(_files_in(source.folder)):
            name = path.relative_to(source.folder).as_posix()
            if name != CONFIG and not any(fnmatch.fnmatchcase(name, each) for each in _WEIGHTS):
                _copy(source.file(name), folder / name)
    except OSError as error:  # which would otherwise be taken for a fault of `folder`
        if error.filename2 or not os.fspath(error.filename or folder).startswith(
            str(source.folder)
        ):
            raise
        raise CheckpointError(error.filename, error.strerror) from error
