"""Reads and writes the `quantization_config` of compressed-tensors."""

from typing import Any

from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Group
from jaxquant._basics.types import FP8, INT8
from jaxquant.checkpoint._patterns import LINEAR
from jaxquant.checkpoint._rules import Rules, Scheme, Section

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_WEIGHT_FIELDS: dict[Group | None, dict[str, Any]] = {
    PER_TENSOR: {"strategy": "tensor"},
    PER_ROW: {"strategy": "channel"},
    WEIGHT_BLOCK: {"strategy": "block", "block_structure": [128, 128]},
}
_INPUT_FIELDS: dict[Group, dict[str, Any]] = {
    PER_TENSOR: {"strategy": "tensor"},
    PER_ROW: {"strategy": "token"},
    ACTIVATION_BLOCK: {"strategy": "group", "group_size": 128},
}


def _code_dtype(arguments: Section) -> str:
    arguments.choice("num_bits", (8,), 8)
    return INT8 if arguments.choice("type", ("int", "float"), "int") == "int" else FP8


def _weight_group(weights: Section, dtype: str) -> Group:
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


def _group_scheme(group: Section) -> Scheme:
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


def _is_for_attention(group: Section) -> bool:
    """Such a group has scales for the queries and the KV cache, which the reader passes over."""
    names = [target.lower() for target in group.patterns("targets")]
    of_attention = all(name.rstrip("$").endswith(("attention", "attn")) for name in names)
    return of_attention and group.fields.get("weights") is None


def read_rules(config: Section) -> Rules:
    groups = config.section("config_groups")
    targets: dict[str, Scheme] = {}
    for group in map(groups.section, groups.fields):
        if not _is_for_attention(group):
            targets |= dict.fromkeys(group.patterns("targets"), _group_scheme(group))
    config.choice("format", _FORMATS, _FORMATS[0])
    return Rules(config.path, targets, config.patterns("ignore"))


def inexpressible(scheme: Scheme) -> str | None:
    """What compressed-tensors has no words for, if anything."""
    if scheme.amax_limit is not None:
        return "a limit on its activations' scales"
    if scheme.power_of_two:
        return "power-of-two scales for its activations"
    if scheme.static and scheme.weight_group == WEIGHT_BLOCK:
        return "static activations with weights in blocks"
    return None


def _config_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    codes = {"num_bits": 8, "type": "int" if scheme.dtype == INT8 else "float", "symmetric": True}
    inputs = {"symmetric": scheme.symmetric, "dynamic": not scheme.static}
    return {
        "targets": targets,
        "weights": {**codes, **_WEIGHT_FIELDS[scheme.weight_group], "dynamic": False},
        "input_activations": {**codes, **_INPUT_FIELDS[scheme.input_group], **inputs},
    }


def quantization_config(layers: dict[Scheme, list[str]], ignore: list[str]) -> dict[str, Any]:
    """The commonest scheme targets the class `Linear`, and each other one names its layers."""
    commonest, *others = sorted(layers, key=lambda scheme: -len(layers[scheme]))
    groups = [_config_group(commonest, [LINEAR]), *(_config_group(s, layers[s]) for s in others)]
    formats = [f"{group['weights']['type']}-quantized" for group in groups]
    is_mixed = len(set(formats)) > 1
    if is_mixed:
        groups = [group | {"format": own} for group, own in zip(groups, formats, strict=True)]
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if is_mixed else formats[0],
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
    }
