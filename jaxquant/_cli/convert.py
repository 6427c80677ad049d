"""`jaxquant convert`: a float Llama checkpoint as a compressed-tensors one."""

import argparse
import codecs
import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.extras import progress
from jaxquant._basics.groups import ACTIVATION_BLOCK, BLOCK, PER_ROW
from jaxquant._basics.types import Array
from jaxquant._cli.arguments import model_parser
from jaxquant.checkpoint._codes import Codes
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._source import TEXT_FILES, CheckpointError, Source, read_text
from jaxquant.checkpoint._writer import new_folder, write_checkpoint
from jaxquant.decoder._loading import open_decoder


def is_quantized(tensor_name: str) -> bool:
    return tensor_name.endswith("_proj.weight")


def _layers(reader: Reader, scheme: str) -> Iterator[tuple[str, Array | Codes]]:
    for name, entry in progress(reader.entries.items(), "Converting"):
        if not is_quantized(name):
            if not np.isfinite(tensor := entry.read()).all():
                raise entry.error("holds a NaN or an infinity")
            yield name, tensor
            continue
        weight = jq.quantize_weight(entry.read(), scheme, contract_axes=1)
        if not np.isfinite(scale := np.asarray(weight.scale)).all():
            raise entry.error("holds a NaN or an infinity")
        group = ACTIVATION_BLOCK if scheme == "fp8-block" else PER_ROW
        yield name, Codes(np.asarray(weight.values), scale, weight.group, {"group": group})


def _copy_without_mark(path: Path, copy: Path) -> None:
    """Other readers fail on a byte-order mark, or put it in the prompt."""
    try:
        data = path.read_bytes()
    except OSError as error:  # which would otherwise be taken for a fault of OUT
        raise CheckpointError(path, error.strerror) from error
    marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
    is_marked = path.suffix != ".model" and data.startswith(marks)
    copy.write_bytes(read_text(path).encode() if is_marked else data)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Lets a kill or a closed terminal remove the draft, as Ctrl-C does."""
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def run(arguments: argparse.Namespace) -> int:
    scheme = arguments.scheme
    source = Source(arguments.source, arguments.revision)
    with _unwinding_on_signals(), new_folder(arguments.out) as folder:
        reader, config = open_decoder(source, to_quantize=True)
        for name in TEXT_FILES:
            if source.find(name):
                _copy_without_mark(source.file(name), folder / name)
        size = write_checkpoint(folder, source.config, _layers(reader, scheme), ["lm_head"])

    shapes = config.linear_shapes()
    print(f"{arguments.out}: {len(shapes) * config.layers} layers in {scheme}, {size / 1e6:.1f} MB")
    if scheme == "fp8-block" and any(k % BLOCK for _, k in shapes.values()):
        print(
            f"note: a layer's input width is no multiple of {BLOCK}, so transformers cannot run "
            "this checkpoint; jaxquant can",
            file=sys.stderr,
        )
    return 0


def add_parser(commands: Any) -> None:
    parser = model_parser(commands, "convert", "write a compressed-tensors checkpoint")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--scheme", choices=SCHEMES, required=True)
    parser.set_defaults(run=run)
