"""Follows transformers as it renames, stacks, joins and splits stored tensors into parameters."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers import core_model_loading as core

from jaxquant.torch._pretrained.regrouping import Regrouping, other_name


class Step(NamedTuple):
    """Stored tensors that become one or more parameters, of which the first is `key`."""

    key: str
    sources: dict[str, str]  # each one's name, and the converter's pattern that it matches
    converter: Any

    def run(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.key: read(next(iter(self.sources)))}
        if self.regroups:
            stored = {name: read(name) for name in self.sources}
            return self.converter.run(self.key, stored)  # type: ignore[no-any-return]
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.key, name, pattern, functools.partial(read, name))
        made = converter.convert(self.key, model=model, config=model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    @property
    def regroups(self) -> bool:
        """transformers knows nothing of such a step, so it loads not even floats through it."""
        return isinstance(self.converter, Regrouping)

    @property
    def transposes(self) -> bool:
        return any(
            isinstance(op, core.Transpose) for op in getattr(self.converter, "operations", ())
        )


def split(conversions: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that rename a tensor, and those that change it."""
    converters = [each for each in conversions if isinstance(each, core.WeightConverter)]
    return [each for each in conversions if each not in converters], converters


def find_steps(
    names: Iterable[str], conversions: Sequence[Any], model: Any
) -> tuple[list[Step], list[str]]:
    """The steps that fill the model's parameters, and the names that fill none."""
    state, prefix = model.state_dict(), model.base_model_prefix
    renamings, converters = split(conversions)
    attempts: Any = (renamings, converters), ([], [])
    steps: dict[str, Step] = {}
    unused = []
    for name in sorted(names, key=core.dot_natural_key):
        for attempt in attempts:
            key, pattern = core.rename_source_key(name, attempt[0], attempt[1], prefix, state)
            if key in state:
                matching = [each for each in attempt[1] if pattern in each.source_patterns]
                converter = matching[-1] if matching else None
                break
        else:
            key, pattern = core.rename_source_key(other_name(name), renamings, [], prefix, state)
            if key not in state:
                unused.append(core.rename_source_key(name, renamings, converters)[0])
                continue
            converter = Regrouping.into(model, key)
        steps.setdefault(key, Step(key, {}, converter)).sources[name] = pattern or name
    return list(steps.values()), unused
