"""What a `quantization_config` says about each layer."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Group
from jaxquant._basics.types import FP8, INT8
from jaxquant.checkpoint._patterns import LINEAR, Matcher, compile_pattern
from jaxquant.checkpoint._source import CheckpointError, Source

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_FEATURES = {
    "kv_cache_scheme": "a quantised KV cache",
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


class Rules:
    """Targets and ignored layers are layer names, `re:` patterns or class names."""

    def __init__(
        self,
        config_path: Path,
        targets: dict[str, Scheme],
        ignore: list[str],
        *,
        lists_every_float_layer: bool = True,
    ) -> None:
        self.targets = targets
        self.lists_every_float_layer = lists_every_float_layer
        self._targeted, self._ignored = Matcher(config_path, targets), Matcher(config_path, ignore)

    def scheme_of(self, layer: str) -> Scheme | None:
        """The scheme of a linear layer."""
        if self._ignored.find(layer) is not None:
            return None
        target = self._targeted.find(layer)
        return None if target is None else self.targets[target]


class _Section:
    """An object in the config, which knows its own place for the sake of errors."""

    def __init__(self, path: Path, place: str, fields: Any) -> None:
        self.path, self._place = path, place
        if not isinstance(fields, dict):
            raise self.error(f"must be an object, got {json.dumps(fields)}")
        self.fields: dict[str, Any] = fields

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(self.path, f"{self._place} {cause}")

    def section(self, key: str) -> "_Section":
        return _Section(self.path, f"{self._place}.{key}", self.fields.get(key))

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


def _code_dtype(arguments: _Section) -> str:
    arguments.choice("num_bits", (8,), 8)
    return INT8 if arguments.choice("type", ("int", "float"), "int") == "int" else FP8


def _weight_group(weights: _Section, dtype: str) -> Group:
    weights.choice("symmetric", (True,), True)
    weights.choice("dynamic", (False,), False)
    groups = {"tensor": PER_TENSOR, "channel": PER_ROW}
    if dtype == FP8:
        groups["block"] = WEIGHT_BLOCK
    implied = {"None": "tensor", "-1": "channel"}.get(
        str(weights.fields.get("group_size")), "group"
    )
    group = groups[weights.choice("strategy", tuple(groups), implied)]
    if group == WEIGHT_BLOCK:
        weights.choice("block_structure", ([128, 128], "128x128"))
    return group


def _group_scheme(group: _Section) -> Scheme:
    group.refuse_features()
    weights = group.section("weights")
    dtype = _code_dtype(weights)
    weight_group = _weight_group(weights, dtype)
    group.choice("format", _FORMATS, _FORMATS[0])
    if group.fields.get("input_activations") is None:
        raise group.error("has no input_activations, and jaxquant lacks weight-only quantisation")

    inputs = group.section("input_activations")
    if _code_dtype(inputs) != dtype:
        raise group.error("has weights and input_activations of different types")
    symmetric = inputs.choice("symmetric", (True, False) if dtype == INT8 else (True,), True)
    if weight_group == WEIGHT_BLOCK:
        inputs.choice("dynamic", (True,), False)
        inputs.choice("strategy", ("group",), "group")
        inputs.choice("group_size", (128,))
        return Scheme(dtype, weight_group, ACTIVATION_BLOCK, static=False)
    dynamic = inputs.choice("dynamic", (True, False), False)
    strategy = inputs.choice("strategy", ("tensor", "token") if dynamic else ("tensor",), "tensor")
    input_group = PER_ROW if strategy == "token" else PER_TENSOR
    return Scheme(dtype, weight_group, input_group, not dynamic, symmetric)


def _compressed_tensors_rules(config: _Section) -> Rules:
    groups = config.section("config_groups")
    targets: dict[str, Scheme] = {}
    for group in map(groups.section, groups.fields):
        targets |= dict.fromkeys(group.patterns("targets"), _group_scheme(group))
    config.choice("format", _FORMATS, _FORMATS[0])
    return Rules(config.path, targets, config.patterns("ignore"))


def _fp8_rules(config: _Section) -> Rules:
    config.choice("fmt", ("e4m3",), "e4m3")
    config.choice("scale_fmt", ("float",), "float")
    if config.choice("weight_block_size", (None, [128, 128])):
        config.choice("activation_scheme", ("dynamic",), "dynamic")
        scheme = Scheme(FP8, WEIGHT_BLOCK, ACTIVATION_BLOCK, static=False)
    else:
        static = config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
        scheme = Scheme(FP8, None, PER_TENSOR if static else PER_ROW, static)
    ignore = config.patterns("ignored_layers") + config.patterns("modules_to_not_convert")
    # Writers differ in how they spell those names, so here the weight's dtype has the last word.
    return Rules(config.path, {LINEAR: scheme}, ignore, lists_every_float_layer=False)


def rules_of(source: Source) -> Rules:
    """A float checkpoint has no targets."""
    for key in ("quantization_config", "compression_config"):  # the second is the older name
        if source.config.get(key) is not None:
            config = _Section(source.config_path, key, source.config[key])
            method = config.choice("quant_method", ("compressed-tensors", "fp8"))
            config.refuse_features()
            return _fp8_rules(config) if method == "fp8" else _compressed_tensors_rules(config)
    return Rules(source.config_path, {}, [])
