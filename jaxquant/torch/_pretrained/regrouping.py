"""Experts that the file holds one by one and the model in stacks, or the reverse.

llm-compressor stores them one by one, even where transformers has no rule for that. And
transformers holds a quantised Llama 4's one by one, however they are stored.
"""

import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jaxquant.torch._extended import DOWN, GATE_UP

_OF_ONE_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")


def one_by_one(module: str, name: str, stack: Tensor) -> dict[str, Tensor]:
    """The linear layers' weights in the stack `[E, N, K]` of this name, as views."""
    parts = [DOWN] if name == DOWN else ["gate_proj", "up_proj"]
    return {
        f"{module}.{index}.{part}.weight": matrix
        for index, expert in enumerate(stack)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def other_name(name: str) -> str:
    """That of the stack which holds this tensor, or of the first tensor in this stack."""
    if match := _OF_ONE_EXPERT.fullmatch(name):
        stack = DOWN if match[2] == "down" else GATE_UP
        return f"{match[1]}.{stack}" + ("_bias" if match[3] == "bias" else "")
    return re.sub(r"\bexperts\.(gate|down)(_up)?_proj$", r"experts.0.\1_proj.weight", name)


class Regrouping(NamedTuple):
    transposed: bool  # the stack is `[E, K, N]`
    interleaved: bool = False  # its gate and up rows alternate

    @classmethod
    def into(cls, model: nn.Module, key: str) -> "Regrouping":
        if _OF_ONE_EXPERT.fullmatch(key):
            return cls(transposed=True)
        experts = model.get_submodule(key.rpartition(".")[0])
        transposed = getattr(experts, "is_transposed", False) and not key.endswith("_bias")
        return cls(transposed, not getattr(experts, "is_concatenated", True))

    def run(self, key: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        if match := _OF_ONE_EXPERT.fullmatch(key):
            (stack,) = stored.values()
            rows = stack.mT if self.transposed else stack
            parts = one_by_one(match[1], DOWN if match[2] == "down" else GATE_UP, rows)
            return {k: parts[k].clone(memory_format=torch.contiguous_format) for k in parts}
        kinds = (
            [t for n, t in stored.items() if f".{k}_proj." in n] for k in ("gate", "up", "down")
        )
        halves = [torch.stack(each) for each in kinds if each]
        stack = torch.stack(halves, 2 if self.interleaved else 1).flatten(1, 2)
        return {key: stack.mT.contiguous() if self.transposed else stack}
