"""`jaxquant convert`: a float checkpoint as a compressed-tensors one."""

import argparse
import contextlib
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.extras import progress
from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW
from jaxquant._basics.types import Array
from jaxquant._cli.arguments import add_skip, model_parser
from jaxquant._cli.linear_layers import Choice, choose_layers, path_of
from jaxquant.checkpoint._codes import Codes
from jaxquant.checkpoint._experts import is_transposed
from jaxquant.checkpoint._other_files import copy_other_files
from jaxquant.checkpoint._other_readers import Conversion, ignore_list, objections
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._shards import Entry
from jaxquant.checkpoint._source import Source
from jaxquant.checkpoint._writer import new_folder, write_checkpoint

_NUMBERED_EXPERTS = ("kimi_linear", "lfm2_moe", "minimax", "minimax_m2", "mixtral", "phimoe")


def _read_finite(entry: Entry) -> Array:
    tensor = entry.read()
    may_be_infinite = not entry.name.endswith((".weight", ".bias", "_proj"))  # a mask or a bound
    if (np.isnan(tensor) if may_be_infinite else ~np.isfinite(tensor)).any():
        raise entry.error("holds a NaN or an infinity")
    return tensor


def _matrices(reader: Reader, name: str, tensor: Array) -> Iterator[tuple[str, Array]]:
    """The linear layers in a tensor. compressed-tensors stores fused experts one by one."""
    if tensor.ndim == 2:
        yield path_of(name), tensor
        return
    prefix, _, kind = path_of(name).rpartition(".")
    is_numbered = reader.config.get("model_type") in _NUMBERED_EXPERTS
    gate, up, down = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
    kinds = [down] if kind == "down_proj" else [gate, up]
    for index, expert in enumerate(tensor):
        parts = np.split(expert.T if is_transposed(reader.entries, name) else expert, len(kinds))
        for own_kind, part in zip(kinds, parts, strict=True):
            yield f"{prefix}.{index}.{own_kind}", part


def _conversion(reader: Reader, choice: Choice, scheme: str) -> Conversion:
    shapes = {name: entry.shape for name, entry in reader.entries.items()}
    quantized = {
        layer: matrix.shape
        for name in choice.quantized
        for layer, matrix in _matrices(reader, name, np.broadcast_to(0, shapes[name]))  # no memory
    }
    floats = {path_of(name): shapes[name] for name in choice.floats}
    splits_experts = any(len(shapes[name]) == 3 for name in choice.quantized)
    return Conversion(
        scheme, str(reader.config.get("model_type")), quantized, floats, splits_experts
    )


def _layers(reader: Reader, choice: Choice, scheme: str) -> Iterator[tuple[str, Array | Codes]]:
    quantized = set(choice.quantized)
    group = ACTIVATION_BLOCK if scheme == "fp8-block" else PER_ROW
    # transformers reads the experts of a quantised Llama 4 only one by one, even in float.
    is_llama4 = str(reader.config.get("model_type")).startswith("llama4")
    for name, entry in progress(reader.entries.items(), "Converting"):
        if name not in quantized:
            tensor = _read_finite(entry)
            if is_llama4 and is_transposed(reader.entries, name):
                yield from ((f"{n}.weight", each) for n, each in _matrices(reader, name, tensor))
            else:
                yield name, tensor
            continue
        for layer, matrix in _matrices(reader, name, entry.read()):
            weight = jq.quantize_weight(matrix, scheme, contract_axes=1)
            if not np.isfinite(scale := np.asarray(weight.scale)).all():
                raise entry.error("holds a NaN or an infinity")
            codes = Codes(np.asarray(weight.values), scale, weight.group, {"group": group})
            yield f"{layer}.weight", codes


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
        reader = Reader.of_floats(source)
        choice = choose_layers(reader, arguments.skip)
        result = _conversion(reader, choice, scheme)
        copy_other_files(source, folder)
        size = write_checkpoint(
            folder, source.config, _layers(reader, choice, scheme), ignore_list(result)
        )

    print(f"{arguments.out}: {len(result.quantized)} layers in {scheme}, {size / 1e6:.1f} MB")
    for objection in objections(result):
        warnings.warn(objection, stacklevel=1)
    return 0


def add_parser(commands: Any) -> None:
    parser = model_parser(commands, "convert", "write a compressed-tensors checkpoint")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--scheme", choices=SCHEMES, required=True)
    add_skip(parser)
    parser.set_defaults(run=run)
