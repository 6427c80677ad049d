"""Checks a checkpoint's tensors against its config, and reads them one at a time."""

import math

import jax
import numpy as np

from jaxquant._api.quantize import QuantizeKeywords
from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import PER_ROW, PER_TENSOR, Group, group_counts
from jaxquant._basics.types import CODES, FLOATS, FP8, Array, Shape
from jaxquant.checkpoint._schemes import Scheme, rules_of
from jaxquant.checkpoint._shards import Entry, find_entries
from jaxquant.checkpoint._source import CONFIG, Source

_SCALES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
_COMPANIONS = (*_SCALES, "weight_zero_point", "input_scale", "input_zero_point")
_FEATURES = {
    **dict.fromkeys(("k_scale", "v_scale", "kv_scale", "q_scale"), "a quantised KV cache"),
    **dict.fromkeys(("weight_packed", "qweight"), "packed weights"),
    **dict.fromkeys(("output_scale", "output_zero_point"), "quantised outputs"),
    "weight_g_idx": "reordered columns",
    "bitmask": "sparsity",
}


def _check_shape(entry: Entry, shape: Shape) -> None:
    """One scale, or one for each row, is stored with various axes of length 1."""
    flat = (
        shape[-1] == 1 and entry.shape in ((), (shape[0],)) and math.prod(entry.shape) == shape[0]
    )
    if entry.shape != shape and not flat:
        raise entry.error(f"has shape {list(entry.shape)}, but {CONFIG} implies {list(shape)}")


def _read_scale(entry: Entry, shape: Shape) -> Array:
    if entry.dtype not in FLOATS:
        raise entry.error(f"is {entry.dtype}, but a scale must be a float")
    _check_shape(entry, shape)
    scale = entry.read().astype(np.float32).reshape(shape)
    if not np.isfinite(scale).all():
        raise entry.error("holds a NaN or an infinity")
    return scale


class Reader:
    """Whatever is wrong is found on opening, before the first weight is read."""

    def __init__(self, source: Source) -> None:
        self.config = source.config
        self._rules = rules_of(source)
        self.entries = find_entries(source)
        self.schemes: dict[str, Scheme] = {}
        self._scales: dict[str, tuple[Array, Group]] = {}
        self._inputs: dict[str, dict[str, Array]] = {}

        for entry in list(self.entries.values()):
            if entry.name.endswith(".weight"):
                self._open_layer(entry)
        for name, entry in self.entries.items():
            kind = name.rpartition(".")[2]
            if kind in _FEATURES:
                raise entry.error(f"is for {_FEATURES[kind]}, which jaxquant lacks")
            if kind in _COMPANIONS:
                raise entry.error(f"has no use in the scheme that {CONFIG} gives its layer")
            if (entry.dtype == FP8 and name not in self.schemes) or kind.endswith("_scale_inv"):
                raise entry.error(
                    "is not a linear layer's weight or its scale: jaxquant lacks other quantised "
                    "tensors, such as fused experts"
                )

    @property
    def names(self) -> list[str]:
        """Those of the tensors, apart from scales and zero points."""
        return list(self.entries)

    def tensor(self, name: str) -> Array | Quantized:
        entry = self.entries[name]
        stored = entry.read()
        array = jax.device_put(stored)
        if array.dtype != stored.dtype and not np.array_equal(np.asarray(array), stored):
            raise entry.error("has values that need 64 bits: turn on jax_enable_x64")
        if name not in self.schemes:
            return array
        scale, group = self._scales[name]
        return Quantized(array, scale, group=group)

    def activations(self, name: str) -> QuantizeKeywords:
        scheme = self.schemes[name]
        keywords = QuantizeKeywords(group=scheme.input_group)
        if scheme.static:
            keywords.update(jax.device_put(self._inputs[name]))
        elif not scheme.symmetric:
            keywords["symmetric"] = False
        return keywords

    def _take(self, weight: Entry, *kinds: str) -> Entry:
        """Removes the first of these companions of `weight` from the tensors, and returns it."""
        names = [weight.name.removesuffix("weight") + kind for kind in kinds]
        for name in names:
            if name in self.entries:
                return self.entries.pop(name)
        raise weight.error(f"needs {' or '.join(names)}, which is missing")

    def _has(self, weight: Entry, kind: str) -> bool:
        return weight.name.removesuffix("weight") + kind in self.entries

    def _open_layer(self, weight: Entry) -> None:
        layer = weight.name.removesuffix(".weight")
        scheme = self._rules.scheme_of(layer)
        if weight.dtype not in CODES:
            # A file does not say which matrices are linear layers, but these surely are.
            surely_linear = layer.endswith("_proj") and self._rules.lists_every_float_layer
            if scheme and (surely_linear or any(self._has(weight, kind) for kind in _SCALES)):
                raise weight.error(f"is {weight.dtype}, but {CONFIG} says {scheme.dtype}")
            return
        if scheme is None or scheme.dtype != weight.dtype:
            says = scheme.dtype if scheme else "that it is not quantised"
            raise weight.error(f"is {weight.dtype}, but {CONFIG} says {says}")
        if len(weight.shape) != 2:
            raise weight.error(f"has shape {list(weight.shape)}, but must be a matrix")

        scale = self._take(weight, *_SCALES)
        group = scheme.weight_group or (PER_TENSOR if math.prod(scale.shape) == 1 else PER_ROW)
        self.schemes[weight.name] = scheme
        self._scales[weight.name] = _read_scale(scale, group_counts(weight.shape, group)), group
        if scheme.static:
            self._inputs[weight.name] = self._static_input(weight, scheme)
        # Some writers store the zeros of a symmetric scheme.
        for kind in ("weight_zero_point", "input_zero_point"):
            if self._has(weight, kind) and (zeros := self._take(weight, kind)).read().any():
                raise zeros.error(f"is not zero, but {CONFIG} gives its layer no stored zero point")

    def _static_input(self, weight: Entry, scheme: Scheme) -> dict[str, Array]:
        scale = self._take(weight, "input_scale")
        arrays = {"scale": _read_scale(scale, (1, 1)).reshape(())}
        if arrays["scale"] <= 0:
            raise scale.error(f"is {float(arrays['scale']):g}, but must be positive")
        if not scheme.symmetric:
            zero_point = self._take(weight, "input_zero_point")
            if zero_point.dtype not in ("int8", "int16", "int32"):
                raise zero_point.error(f"is {zero_point.dtype}, but must be int8, int16 or int32")
            _check_shape(zero_point, (1, 1))
            arrays["zero_point"] = zero_point.read().astype(np.int32).reshape(())
        return arrays
