"""Finds a checkpoint's `quantization_config`, and reads it in the way of its `quant_method`."""

import json
from collections.abc import Callable
from typing import Any

from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK
from jaxquant._basics.types import FP8
from jaxquant.checkpoint import _compressed_tensors
from jaxquant.checkpoint._patterns import LINEAR
from jaxquant.checkpoint._rules import Rules, Scheme, Section
from jaxquant.checkpoint._source import MODELOPT_CONFIG, Source

_KEYS = ("quantization_config", "compression_config")  # the second is the older name
_TEXT = "text_config"
_FBGEMM_LIMIT = 1200.0  # transformers' default


def _fp8_rules(config: Section) -> Rules:
    config.choice("fmt", ("e4m3",), "e4m3")
    config.choice("expert_dtype", ("fp8",), "fp8")
    static = config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    power_of_two = config.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    if config.choice("weight_block_size", (None, [128, 128])):
        scheme = Scheme(FP8, WEIGHT_BLOCK, ACTIVATION_BLOCK, static)
    else:
        scheme = Scheme(FP8, None, PER_TENSOR if static else PER_ROW, static)
    ignore = config.patterns("ignored_layers") + config.patterns("modules_to_not_convert")
    return Rules(config.path, {LINEAR: scheme._replace(power_of_two=power_of_two)}, ignore)


def _fbgemm_rules(config: Section) -> Rules:
    limit = config.fields.get("activation_scale_ub", _FBGEMM_LIMIT)
    if limit is not None and not (type(limit) in (int, float) and 0 < limit < 2.0**128):
        raise config.error(f"has activation_scale_ub {json.dumps(limit)}, which must be positive")
    scheme = Scheme(FP8, PER_ROW, PER_ROW, static=False, amax_limit=limit and float(limit))
    return Rules(config.path, {LINEAR: scheme}, config.patterns("modules_to_not_convert"))


def _modelopt_rules(config: Section) -> Rules:
    if "quantization" in config.fields:
        config = config.section("quantization")
    schemes = {
        "FP8": Scheme(FP8, PER_TENSOR, PER_TENSOR, static=True),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, PER_ROW, PER_ROW, static=False),
    }
    algorithm = config.choice("quant_algo", (*schemes, "fp8")).upper()
    # What it excludes is stored as floats, and so needs no list.
    return Rules(config.path, {LINEAR: schemes[algorithm]}, [])


_METHODS: dict[str, Callable[[Section], Rules]] = {
    "compressed-tensors": _compressed_tensors.read_rules,
    "compressed_tensors": _compressed_tensors.read_rules,
    "fp8": _fp8_rules,
    "fbgemm_fp8": _fbgemm_rules,
    "modelopt": _modelopt_rules,
}


def _find(config: dict[str, Any]) -> tuple[str, Any]:
    """The place and the value of the quantisation's config, which is `None` if there is none."""
    for prefix, parent in (("", config), (f"{_TEXT}.", config.get(_TEXT))):
        for key in _KEYS:
            if isinstance(parent, dict) and parent.get(key) is not None:
                return prefix + key, parent[key]
    return "", None


def quantization_config_of(config: dict[str, Any]) -> Any:
    return _find(config)[1]


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == _TEXT and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def rules_of(source: Source) -> Rules:
    """A float checkpoint has no targets."""
    place, fields = _find(source.config)
    if fields is None:
        if path := source.find(MODELOPT_CONFIG):
            return _modelopt_rules(Section(path, "the file", source.optional_json(MODELOPT_CONFIG)))
        return Rules(source.config_path, {}, [])
    config = Section(source.config_path, place, fields)
    # Some versions of ModelOpt name no method.
    implied = "modelopt" if fields.keys() & {"quant_algo", "quantization"} else None
    method = config.choice("quant_method", tuple(_METHODS), implied)
    config.refuse_features()
    return _METHODS[method](config)
