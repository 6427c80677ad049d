"""A linear layer that fuses the quantisation of its input into whatever makes that input."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._basics.groups import ACTIVATION_BLOCK, BLOCK, WEIGHT_BLOCK, Group
from jaxquant._basics.types import CODES, Array, dtype_name

_DYNAMIC = "group", "symmetric", "amax_limit", "power_of_two"


_DYNAMIC = "group", "symmetric", "amax_limit", "power_of_two"


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype("float32")
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return normed.astype(x.dtype) * jnp.broadcast_to(weight, x.shape)


def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    total = x + residual
    return rms_norm(total, weight, eps), total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    """A float or 8-bit weight `[N, K]`. The fields after `bias` say how to quantise the input."""

    weight: Any
    bias: Array | None = None
    scale: Array | None = None
    zero_point: Array | None = None
    group: Group = field(default=jq.PER_ROW, metadata={"static": True})
    symmetric: bool = field(default=True, metadata={"static": True})
    amax_limit: float | None = field(default=None, metadata={"static": True})
    power_of_two: bool = field(default=False, metadata={"static": True})

    @classmethod
    def quantized(cls, weight: Array, bias: Array | None, scheme: str) -> "Linear":
        codes = jq.quantize_weight(weight, scheme, contract_axes=1)
        return cls(codes, bias, group=ACTIVATION_BLOCK if scheme == "fp8-block" else jq.PER_ROW)

    @property
    def is_float(self) -> bool:
        return dtype_name(self.weight.dtype) not in CODES

    @property
    def _keywords(self) -> dict[str, Any]:
        if self.scale is not None:
            return {"scale": self.scale, "zero_point": self.zero_point}
        return {name: getattr(self, name) for name in _DYNAMIC}

    @property
    def input_kind(self) -> tuple[Any, ...]:
        """All that decides the codes of the input, apart from a static scale and zero point."""
        return self.weight.dtype, *(getattr(self, name) for name in _DYNAMIC)

    def __call__(self, x: Array, out_dtype: Any = None) -> Array:
        # With no keywords, `linear` overlaps its quantiser with its product.
        plain = self.scale is None and self.amax_limit is None and not self.power_of_two
        usual = plain and self.group != jq.PER_TENSOR and self.symmetric
        keywords = {} if self.is_float or usual else self._keywords
        return jq.linear(x, self.weight, self.bias, out_dtype=out_dtype, **keywords)

    def of_norm(self, x: Array, residual: Array, norm: Array, eps: float) -> tuple[Array, Array]:
        """The layer's output for the RMS norm of `x + residual`, and that sum."""
        if self.is_float:
            normed, total = add_rms_norm(x, residual, norm, eps)
            return self(normed), total
        codes, total = self.quantized_norm(x, residual, norm, eps)
        return jq.linear(codes, self.weight, self.bias, out_dtype=x.dtype), total

    def quantized_norm(
        self, x: Array, residual: Array, norm: Array, eps: float
    ) -> tuple[jq.Quantized, Array]:
        dtype = self.weight.dtype
        return jq.add_rms_norm_quantize(x, residual, norm, dtype, eps=eps, **self._keywords)

    def of_silu(self, gate_up: Array) -> Array:
        """The layer's output for `silu(gate) * up`."""
        if self.is_float:
            gate, up = jnp.split(gate_up, 2, axis=-1)
            return self(jax.nn.silu(gate.astype("float32")).astype(up.dtype) * up)
        codes = jq.silu_mul_quantize(gate_up, self.weight.dtype, **self._keywords)
        return jq.linear(codes, self.weight, self.bias, out_dtype=gate_up.dtype)


def share_codes(parts: Sequence[Linear]) -> bool:
    """Whether they are all 8-bit, and known to quantise their input alike."""
    kinds = {part.input_kind for part in parts}
    dynamic = all(part.scale is None for part in parts)
    return not parts[0].is_float and len(kinds) == 1 and (dynamic or len(parts) == 1)


def gated_of_norm(
    gate_up: Sequence[Linear], x: Array, residual: Array, norm: Array, eps: float
) -> tuple[Array, Array]:
    """`silu(gate) * up` for the RMS norm of `x + residual`, and that sum. See `share_codes`."""
    codes, total = gate_up[0].quantized_norm(x, residual, norm, eps)
    weights, biases = zip(*((part.weight, part.bias) for part in gate_up), strict=True)
    w, bias = (weights, biases) if len(gate_up) == 2 else (weights[0], biases[0])
    return jq.gated_linear(codes, w, bias, out_dtype=x.dtype), total


def _can_follow(first: Linear, second: Linear) -> bool:
    same_input = (
        first.input_kind == second.input_kind
        and np.array_equal(first.scale, second.scale)  # type: ignore[arg-type]
        and np.array_equal(first.zero_point, second.zero_point)  # type: ignore[arg-type]
    )
    return same_input and (first.group != ACTIVATION_BLOCK or first.weight.shape[0] % BLOCK == 0)


def _join(first: Linear, second: Linear) -> Linear:
    weights = first.weight, second.weight
    bias = jax.tree.map(jnp.append, first.bias, second.bias)
    if first.is_float:
        return replace(first, weight=jnp.concatenate(weights), bias=bias)
    if first.group == ACTIVATION_BLOCK:
        group, scales = WEIGHT_BLOCK, [w.scale for w in weights]
    else:  # a weight with one scale gives it to each of its rows
        group, scales = jq.PER_ROW, [jnp.broadcast_to(w.scale, (w.shape[0], 1)) for w in weights]
    values = jnp.concatenate([w.values for w in weights])
    weight = jq.Quantized(values, jnp.concatenate(scales), group=group)
    return replace(first, weight=weight, bias=bias)


def merge(linears: Sequence[Linear]) -> tuple[Linear, ...]:
    """Joins neighbours that share an input into one product, where no code or scale must change."""
    merged = [linears[0]]
    for previous, linear in itertools.pairwise(linears):
        merged.append(_join(merged.pop(), linear) if _can_follow(previous, linear) else linear)
    return tuple(merged)
