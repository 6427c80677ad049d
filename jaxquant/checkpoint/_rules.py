"""Which scheme each layer has, and the checked fields of the config that says so."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._basics.groups import Group
from jaxquant.checkpoint._patterns import Matcher, compile_pattern
from jaxquant.checkpoint._source import CheckpointError

_FEATURES = {
    "transform_config": "transforms",
    "moe_sparsity_config": "sparsity",
    "output_activations": "quantised outputs",
}


class Scheme(NamedTuple):
    dtype: str
    weight_group: Group | None  # `None` leaves it to the scale's shape: per tensor, or per row
    input_group: Group
    static: bool
    symmetric: bool = True
    amax_limit: float | None = None
    power_of_two: bool = False


class Rules:
    """Targets and ignored layers are layer names, `re:` patterns or class names."""

    def __init__(self, config_path: Path, targets: dict[str, Scheme], ignore: list[str]) -> None:
        self.targets = targets
        self._targeted, self._ignored = Matcher(config_path, targets), Matcher(config_path, ignore)
        schemes = set(targets.values())
        self._only_scheme = schemes.pop() if len(schemes) == 1 else None

    def scheme_of(self, layer: str) -> Scheme | None:
        """The scheme of a layer that is stored with scales."""
        if self._ignored.find(layer) is not None:
            return None
        target = self._targeted.find(layer)
        # Targets name transformers' modules, and some models' tensors are stored under other names.
        return self._only_scheme if target is None else self.targets[target]


class Section:
    """An object in the config, which knows its own place for the sake of errors."""

    def __init__(self, path: Path, place: str, fields: Any) -> None:
        self.path, self._place = path, place
        if not isinstance(fields, dict):
            raise self.error(f"must be an object, got {json.dumps(fields)}")
        self.fields: dict[str, Any] = fields

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(self.path, f"{self._place} {cause}")

    def section(self, key: str) -> "Section":
        return Section(self.path, f"{self._place}.{key}", self.fields.get(key))

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        value = default if self.fields.get(key) is None else self.fields[key]
        if value not in allowed:
            choices = " or ".join(map(json.dumps, allowed))
            raise self.error(f"has {key} {json.dumps(value)}, but only {choices} is supported")
        return value

    def patterns(self, key: str) -> list[str]:
        patterns = self.fields.get(key) or []
        if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
            raise self.error(f"has {key} {json.dumps(patterns)}, which is not a list of strings")
        for pattern in patterns:
            try:
                compile_pattern(pattern)
            except ValueError as error:
                raise self.error(f"has a bad pattern in {key}, {pattern!r} ({error})") from error
        return patterns

    def refuse_features(self) -> None:
        for key, feature in _FEATURES.items():
            if self.fields.get(key):
                raise self.error(f"asks for {feature} ({key}), which jaxquant lacks")
        # Older writers add this section to every model, with the format "dense".
        if self.fields.get("sparsity_config"):
            self.section("sparsity_config").choice("format", ("dense",))
