"""Follows transformers as it renames, stacks, joins and splits stored tensors into parameters."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers import core_model_loading as core


class Step(NamedTuple):
    """Stored tensors that become one or more parameters, of which the first is `key`."""

    key: str
    sources: dict[str, str]  # each one's name, and the converter's pattern that it matches
    converter: Any

    def run(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.key: read(next(iter(self.sources)))}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.key, name, pattern, functools.partial(read, name))
        made = converter.convert(self.key, model=model, config=model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    @property
    def transposes(self) -> bool:
        return any(
            isinstance(op, core.Transpose) for op in getattr(self.converter, "operations", ())
        )


def split(conversions: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that rename a tensor, and those that change it."""
    converters = [each for each in conversions if isinstance(each, core.WeightConverter)]
    return [each for each in conversions if each not in converters], converters


def _stacking_experts() -> list[Any]:
    """llm-compressor stores experts one by one, even where transformers expects them fused."""
    stack, join = core.MergeModulelist(dim=0), core.Concatenate(dim=1)
    gate, up, down = (f"experts.*.{part}_proj.weight" for part in ("gate", "up", "down"))
    return [
        core.WeightConverter([gate, up], "experts.gate_up_proj", [stack, join]),
        core.WeightConverter([down], "experts.down_proj", [stack]),
    ]


def find_steps(
    names: Iterable[str], conversions: Sequence[Any], model: Any
) -> tuple[list[Step], list[str]]:
    """The steps that fill the model's parameters, and the names that fill none."""
    state, prefix = model.state_dict(), model.base_model_prefix
    renamings, converters = split(conversions)
    attempts: Any = (renamings, converters), ([], []), (renamings, _stacking_experts())
    steps: dict[str, Step] = {}
    unused = []
    for name in sorted(names, key=core.dot_natural_key):
        for attempt in attempts:
            key, pattern = core.rename_source_key(name, attempt[0], attempt[1], prefix, state)
            if key in state:
                matching = [each for each in attempt[1] if pattern in each.source_patterns]
                step = steps.setdefault(key, Step(key, {}, matching[-1] if matching else None))
                step.sources[name] = pattern or name
                break
        else:
            unused.append(core.rename_source_key(name, renamings, converters)[0])
    return list(steps.values()), unused
