"""Reads compiled programs."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?\S+ = (\(.*?\)|\S+) ([\w-]+)\(", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_COLLECTIVES = ("all-", "collective-", "reduce-scatter", "ragged-all-to-all")
VIEWS = ("parameter", "bitcast", "get-tuple-element", "tuple", "while", "call")


class Result(NamedTuple):
    """One array that an instruction gives."""

    opcode: str
    dtype: str
    shape: tuple[int, ...]


def results(compiled):
    return [
        Result(opcode, dtype, tuple(int(size) for size in sizes.split(",") if size))
        for types, opcode in _INSTRUCTION.findall(compiled.as_text())
        for dtype, sizes in _ARRAY.findall(types)
    ]


def collectives(compiled):
    return sorted(each for each in results(compiled) if each.opcode.startswith(_COLLECTIVES))


def kernels(compiled):
    return re.findall(r'custom_call_target="jaxquant_(\w+)_v\d+"', compiled.as_text())


def copies_of(compiled, matrix_shape):
    """What is computed in the shape of a weight, or of a stack of them."""
    return [r for r in results(compiled) if r.shape[-2:] == matrix_shape and r.opcode not in VIEWS]
