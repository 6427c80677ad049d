"""Finds a checkpoint's gated experts, however they are stored, and stacks them for `moe`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._basics.groups import BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK
from jaxquant._basics.types import Array
from jaxquant.checkpoint._codes import Codes
from jaxquant.checkpoint._shards import Entry

_FUSED = ("gate_up_proj", "down_proj")
_ONE_BY_ONE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_INSIDE_EXPERTS = re.compile(r"(.*\bexperts)\.")


class Experts(NamedTuple):
    """The experts of one layer.

    `parts` has the names of the tensors: one each for a fused gate and up and for down, or one for
    each expert's gate, up and down.
    """

    parts: tuple[tuple[str, ...], ...]
    count: int  # type: ignore[assignment]
    width: int
    hidden: int

    @property
    def names(self) -> list[str]:
        return [name for part in self.parts for name in part]

    @property
    def is_fused(self) -> bool:
        return len(self.parts) == len(_FUSED)


def is_transposed(entries: dict[str, Entry], name: str) -> bool:
    """Whether these are fused experts that are stored `[E, K, N]`, as Llama 4's are."""
    prefix, _, kind = name.rpartition(".")
    shapes = [entries[n].shape for part in _FUSED if (n := f"{prefix}.{part}") in entries]
    if kind not in _FUSED or [len(shape) for shape in shapes] != [3, 3]:
        return False
    count, hidden, width = shapes[1]
    return shapes[0] == (count, width, 2 * hidden)


def _fused(prefix: str, entries: dict[str, Entry]) -> Experts | None:
    for suffix in ("", ".weight"):
        gate_up, down = (f"{prefix}.{part}{suffix}" for part in _FUSED)
        if entries.keys() == {gate_up, down} and len(entries[down].shape) == 3:
            count, width, hidden = entries[down].shape
            if is_transposed(entries, down):
                return Experts(((gate_up,), (down,)), count, hidden, width)
            if entries[gate_up].shape == (count, 2 * hidden, width):
                return Experts(((gate_up,), (down,)), count, width, hidden)
    return None


def _one_by_one(prefix: str, entries: dict[str, Entry]) -> Experts | None:
    count = len(entries) // 3
    for kinds in _ONE_BY_ONE:
        parts = tuple(tuple(f"{prefix}.{j}.{kind}.weight" for j in range(count)) for kind in kinds)
        if entries.keys() == {name for part in parts for name in part}:
            shape = entries[parts[0][0]].shape
            shapes = [{entries[name].shape for name in part} for part in parts]
            if len(shape) == 2 and shapes == [{shape}, {shape}, {shape[::-1]}]:
                return Experts(parts, count, shape[1], shape[0])
    return None


def find_experts(entries: dict[str, Entry]) -> dict[str, Experts]:
    """By their module's name. Those with biases, with no gate or of unequal sizes are left out."""
    modules: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        if match := _INSIDE_EXPERTS.match(name):
            modules.setdefault(match[1], {})[name] = entry
    found = {name: _fused(name, own) or _one_by_one(name, own) for name, own in modules.items()}
    return {name: experts for name, experts in found.items() if experts}


def _combine(parts: Sequence[Any], combine: Callable[[Any], Array]) -> Any:
    if not isinstance(parts[0], Codes):
        return combine(parts)
    values, scales, *_ = zip(*parts, strict=True)
    return parts[0]._replace(values=combine(values), scale=combine(scales))


def stack(matrices: Sequence[Array | Codes]) -> Array | Codes:
    return _combine(matrices, np.stack)


def _by_row(part: Array | Codes) -> Array | Codes:
    if isinstance(part, Codes) and part.group == PER_TENSOR:
        return part._replace(scale=part.scale.repeat(part.values.shape[1], axis=1), group=PER_ROW)
    return part


def join(gate: Array | Codes, up: Array | Codes) -> Any:
    """Two stacks as one `[E, 2H, D]`, or as a pair if a block would hold rows of both."""
    if isinstance(gate, Codes) and gate.group == WEIGHT_BLOCK and gate.values.shape[1] % BLOCK:
        return gate, up
    return _combine([_by_row(gate), _by_row(up)], lambda halves: np.concatenate(halves, axis=1))
