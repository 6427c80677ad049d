"""Quantisers fused with the operation that produces their input."""

from typing import Unpack

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantize import Producer, QuantizeKeywords, check_keywords, prepare
from jaxquant._api.quantized import Quantized
from jaxquant._basics.arguments import as_eps
from jaxquant._basics.types import Array, DTypeLike


def silu_mul_quantize(
    x: Array, dtype: DTypeLike, *, up: Array | None = None, **as_quantize: Unpack[QuantizeKeywords]
) -> Quantized:
    """Quantises `silu(gate) * up`.

    `x` is `[..., 2 * H]` and holds the gate and then `up`; or, when `up` is given, it is the gate.
    The other keywords are those of `quantize`.
    """
    check_keywords("silu_mul_quantize", as_quantize)
    framework_of("x", x, up=up)
    return prepare(Producer(x, "silu_mul", up), dtype, **as_quantize).run()[0]


def rms_norm_quantize(
    x: Array,
    weight: Array,
    dtype: DTypeLike,
    *,
    eps: float = 1e-6,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Quantized:
    """Quantises `x * rsqrt(mean(x ** 2) + eps) * weight`, for `x` `[..., H]` and `weight` `[H]`.

    The other keywords are those of `quantize`.
    """
    check_keywords("rms_norm_quantize", as_quantize)
    framework_of("weight", weight, x=x)
    producer = Producer(x, "rms_norm", None, weight, as_eps(eps))
    return prepare(producer, dtype, **as_quantize).run()[0]


def add_rms_norm_quantize(
    x: Array,
    residual: Array,
    weight: Array,
    dtype: DTypeLike,
    *,
    eps: float = 1e-6,
    **as_quantize: Unpack[QuantizeKeywords],
) -> tuple[Quantized, Array]:
    """Returns `rms_norm_quantize` of `x + residual`, and that sum."""
    check_keywords("add_rms_norm_quantize", as_quantize)
    framework_of("residual", residual)
    framework_of("weight", weight, x=x, residual=residual)
    producer = Producer(x, "add_rms_norm", residual, weight, as_eps(eps))
    return prepare(producer, dtype, **as_quantize).run()
