"""Checks a checkpoint's tensors against its config, and reads them one at a time."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxquant._api.quantize import QuantizeKeywords
from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import PER_ROW, PER_TENSOR, Group
from jaxquant._basics.types import CODES, FP8, Array
from jaxquant.checkpoint import _experts, _scales
from jaxquant.checkpoint._codes import Codes, on_device
from jaxquant.checkpoint._rules import Scheme
from jaxquant.checkpoint._schemes import rules_of
from jaxquant.checkpoint._shards import Entry, find_entries
from jaxquant.checkpoint._source import CONFIG, CheckpointError, Source

_SCALES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
_INPUT_SCALES = ("activation_scale", "input_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_OF_CACHE = (
    *(f".{of}_{kind}" for of in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
    ".k_proj.output_scale",  # as older writers name them
    ".v_proj.output_scale",
)
_FEATURES = {
    **dict.fromkeys(("weight_packed", "qweight"), "packed weights"),
    **dict.fromkeys(("output_scale", "output_zero_point"), "quantised outputs"),
    "weight_g_idx": "reordered columns",
    "bitmask": "sparsity",
}


def _companion_names(weight: str, kinds: tuple[str, ...]) -> list[str]:
    """Beside `x.weight` lies `x.weight_scale`; beside `x`, `x_scale` or `x_weight_scale`."""
    if weight.endswith(".weight"):
        return [weight.removesuffix("weight") + kind for kind in kinds]
    endings = [ending for kind in kinds for ending in (kind.removeprefix("weight_"), kind)]
    return [f"{weight}_{ending}" for ending in dict.fromkeys(endings)]


def _dynamic_keywords(scheme: Scheme) -> QuantizeKeywords:
    keywords = QuantizeKeywords(group=scheme.input_group)
    if not scheme.symmetric:
        keywords["symmetric"] = False
    if scheme.amax_limit is not None:
        keywords["amax_limit"] = scheme.amax_limit
    if scheme.power_of_two:
        keywords["power_of_two"] = True
    return keywords


class Reader:
    """Whatever is wrong is found on opening, before the first weight is read."""

    def __init__(self, source: Source) -> None:
        self.config = source.config
        self.source_name = source.name
        self._rules = rules_of(source)
        self.entries = find_entries(source)
        self.schemes: dict[str, Scheme] = {}
        self._scales: dict[str, tuple[Array, Group]] = {}
        self._keywords: dict[str, QuantizeKeywords] = {}
        self._warned: set[str] = set()

        for entry in list(self.entries.values()):
            is_stack = len(entry.shape) == 3 and entry.dtype in CODES and self._has(entry, _SCALES)
            if entry.name.endswith(".weight") or is_stack:
                self._open_layer(entry)
        of_cache = [name for name in self.entries if name.endswith(_OF_CACHE) and self.schemes]
        for name in of_cache:
            del self.entries[name]
        for entry in self.entries.values():
            self._refuse_if_stray(entry)
        self.experts = _experts.find_experts(self.entries)
        if of_cache:
            self._warn("its scales for the KV cache are not used: the cache stays in float")

    @property
    def names(self) -> list[str]:
        """Those of the tensors, apart from scales and zero points."""
        return list(self.entries)

    def stored(self, name: str) -> Any:
        """A NumPy array or `Codes`, which are `[*E, N, K]` however they lie in the file."""
        values = self.entries[name].read()
        if name not in self.schemes:
            return values
        if _experts.is_transposed(self.entries, name):
            values = values.swapaxes(1, 2).copy()
        return Codes(values, *self._scales[name], self._keywords[name].copy())

    def tensor(self, name: str) -> Array | Quantized:
        stored = self.stored(name)
        array = on_device(stored)
        was_narrowed = name not in self.schemes and array.dtype != stored.dtype
        if was_narrowed and not np.array_equal(np.asarray(array), stored):
            raise self.entries[name].error("has values that need 64 bits: turn on jax_enable_x64")
        return array

    def activations(self, name: str) -> QuantizeKeywords:
        keywords = self._keywords[name].copy()
        for key in ("scale", "zero_point"):
            if key in keywords:
                keywords[key] = jax.device_put(keywords[key])
        return keywords

    def stored_experts(self, prefix: str) -> tuple[Any, Array | Codes, QuantizeKeywords]:
        """`moe`'s `gate_up` and `down`, on the host, and its keywords."""
        experts = self.experts[prefix]
        first = experts.names[0]
        for part in experts.parts:
            groups = {self._scales[name][1] for name in part if name in self._scales}
            for name in part:
                if self.schemes.get(name) != self.schemes.get(first) or len(groups) > 1:
                    cause = f"has another scheme than {first}, but a layer's experts need one"
                    raise self.entries[name].error(cause)
        keywords = self.expert_keywords(self.schemes[first]) if first in self.schemes else {}
        if experts.is_fused:
            gate_up, down = map(self.stored, experts.names)
            if first not in self.schemes and _experts.is_transposed(self.entries, first):
                return gate_up.swapaxes(1, 2).copy(), down.swapaxes(1, 2).copy(), keywords
            return gate_up, down, keywords
        gate, up, down = (_experts.stack([*map(self.stored, part)]) for part in experts.parts)
        return _experts.join(gate, up), down, keywords

    @classmethod
    def of_floats(cls, source: Source) -> "Reader":
        if rules_of(source).targets:
            cause = "the checkpoint is already quantised, and a scheme needs a float one"
            raise CheckpointError(source.config_path, cause)
        return cls(source)

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"{self.source_name}: {cause}", stacklevel=4)

    def expert_keywords(self, scheme: Scheme) -> QuantizeKeywords:
        if scheme.static:
            self._warn("its experts' static input scales are not used: each token gets its own")
        group = PER_ROW if scheme.input_group == PER_TENSOR else scheme.input_group
        return _dynamic_keywords(scheme._replace(input_group=group))

    def _has(self, weight: Entry, kinds: tuple[str, ...]) -> bool:
        return any(name in self.entries for name in _companion_names(weight.name, kinds))

    def _take(self, weight: Entry, kinds: tuple[str, ...]) -> Entry:
        """Removes the first of these companions of `weight` from the tensors, and returns it."""
        names = _companion_names(weight.name, kinds)
        for name in names:
            if name in self.entries:
                return self.entries.pop(name)
        raise weight.error(f"needs {' or '.join(names)}, which is missing")

    def _open_layer(self, weight: Entry) -> None:
        # A float weight with no scale is float whatever the config says: `ignore` may know it
        # by another name, and a file does not say which matrices are linear layers.
        if weight.dtype not in CODES and not self._has(weight, _SCALES):
            return
        name, shape = weight.name, weight.shape
        scheme = self._rules.scheme_of(name.removesuffix(".weight"))
        if scheme is None and weight.dtype not in CODES:
            return  # its scale is refused as a stray
        if scheme is None or scheme.dtype != weight.dtype:
            says = scheme.dtype if scheme else "that it is not quantised"
            raise weight.error(f"is {weight.dtype}, but {CONFIG} says {says}")
        if len(shape) not in (2, 3):
            raise weight.error(f"has shape {list(shape)}, but must be a matrix or a stack of them")

        if transposed := _experts.is_transposed(self.entries, name):
            shape = shape[0], shape[2], shape[1]
        scale = self._take(weight, _SCALES)
        self.schemes[name] = scheme
        self._scales[name] = _scales.read_weight_scale(scale, shape, scheme, transposed=transposed)
        self._keywords[name] = self._take_keywords(weight, scheme)
        # Some writers store the zeros of a symmetric scheme.
        for kind in _ZERO_POINTS:
            if self._has(weight, (kind,)) and (zeros := self._take(weight, (kind,))).read().any():
                raise zeros.error(f"is not zero, but {CONFIG} gives its layer no stored zero point")

    def _take_keywords(self, weight: Entry, scheme: Scheme) -> QuantizeKeywords:
        unused = ["input_scale_ub"] if scheme.amax_limit else []  # a copy of the config's
        if len(weight.shape) == 3:
            keywords = self.expert_keywords(scheme)
            unused += [*_INPUT_SCALES, "input_zero_point"] if scheme.static else []
        elif scheme.static:
            scale = _scales.read_input_scale(self._take(weight, _INPUT_SCALES))
            keywords = QuantizeKeywords(group=scheme.input_group, scale=scale)
            if not scheme.symmetric:
                zero_point = self._take(weight, ("input_zero_point",))
                keywords["zero_point"] = _scales.read_input_zero_point(zero_point)
        else:
            keywords = _dynamic_keywords(scheme)
        for name in _companion_names(weight.name, tuple(unused)):
            self.entries.pop(name, None)
        return keywords

    def _refuse_if_stray(self, entry: Entry) -> None:
        kind = entry.name.rpartition(".")[2]
        if kind in _FEATURES:
            raise entry.error(f"is for {_FEATURES[kind]}, which jaxquant lacks")
        if kind in (*_SCALES, *_INPUT_SCALES, *_ZERO_POINTS) or kind.endswith("_scale_inv"):
            raise entry.error(f"has no use in the scheme that {CONFIG} gives its layer")
        if entry.dtype == FP8 and entry.name not in self.schemes:
            raise entry.error("is fp8, but is no linear layer's weight or experts' with a scale")
