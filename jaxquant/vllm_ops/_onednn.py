"""vLLM's products for the CPU, whose weights are packed into a handler."""

import math
from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.linear import linear
from jaxquant._api.matmul import multiply
from jaxquant._api.operands import as_weight
from jaxquant._api.packed import Packed, pack_with_cache
from jaxquant._api.quantized import Quantized
from jaxquant._basics.arguments import as_count, as_flag, unless_number
from jaxquant._basics.groups import PER_ROW, PER_TENSOR
from jaxquant._basics.pytrees import Pytree
from jaxquant._basics.types import FLOATS, INT8, Array, DTypeLike, check_dtype, dtype_name
from jaxquant._ops.layouts import DEFAULT_CACHE_SIZE
from jaxquant.vllm_ops._operands import as_activations, as_bias, check_output, is_vector, shape_of


class Handler(Pytree):
    """A packed `[K, N]` weight, and what it was made for. Only `n` and `k` are public."""

    _arrays = ("_packed",)
    _static = ("_output_type", "_dynamic_quant", "_use_azp")

    _packed: Packed
    _output_type: str | None  # a float weight has none
    _dynamic_quant: bool
    _use_azp: bool

    def __init__(self) -> None:
        raise TypeError("a handler is made by create_onednn_scaled_mm or create_onednn_mm")

    @property
    def n(self) -> int:
        return self._packed.shape[-2]

    @property
    def k(self) -> int:
        return self._packed.shape[-1]

    def __repr__(self) -> str:
        return f"Handler({self._packed!r})"


def _transposed(weight: Array, dtypes: tuple[str, ...]) -> Array:
    framework_of("weight", weight)
    check_dtype("weight", weight.dtype, dtypes)
    if weight.ndim != 2:
        raise ValueError(f"weight must be [K, N], got shape {tuple(weight.shape)}")
    return weight.T


def _as_cache_size(size: Any) -> int:
    return as_count("primitive_cache_size", size, 1, 2**63 - 1)


def _check_handler(handler: Any, x: Array, *, scaled: bool) -> None:
    if not isinstance(handler, Handler) or (handler._output_type is not None) != scaled:
        maker = "create_onednn_scaled_mm" if scaled else "create_onednn_mm"
        found = repr(handler) if isinstance(handler, Handler) else type(handler).__name__
        raise TypeError(f"handler must come from {maker}, got {found}")
    framework_of("x", x, handler=handler._packed._values)
    check_dtype("x", x.dtype, [INT8] if scaled else FLOATS)
    if tuple(x.shape[-1:]) != (handler.k,):
        raise ValueError(f"x must be [..., K] with K = {handler.k}, got shape {tuple(x.shape)}")


def create_onednn_scaled_mm(
    weight: Array,
    weight_scales: Array | float,
    output_type: DTypeLike,
    dynamic_quant: bool,
    use_azp: bool,
    primitive_cache_size: int = DEFAULT_CACHE_SIZE,
) -> Handler:
    """Packs an int8 weight `[K, N]` for `onednn_scaled_mm`.

    Args:
        weight_scales: one element, or one for each of the N channels.
        output_type: float32, float16 or bfloat16.
        dynamic_quant: whether activations may have a scale for each token.
        use_azp: whether they have a zero point.
        primitive_cache_size: for how many values of M oneDNN's primitives are kept.
    """
    values = _transposed(weight, (INT8,))
    framework_of("weight", weight, weight_scales=unless_number(weight_scales))
    static = (
        check_dtype("output_type", output_type, FLOATS),
        as_flag("dynamic_quant", dynamic_quant),
        as_flag("use_azp", use_azp),
    )
    n, shape = values.shape[0], shape_of("weight_scales", weight_scales, FLOATS)
    scales: Any = weight_scales
    if math.prod(shape) == 1:
        q = Quantized(values, scales, group=PER_TENSOR)
    elif is_vector(shape, n):
        q = Quantized(values, scales.reshape(n, 1), group=PER_ROW)
    else:
        raise ValueError(f"weight_scales must have one element or shape {(1, n)}, got {shape}")
    return Handler._unflatten(static, [pack_with_cache(q, _as_cache_size(primitive_cache_size))])


def _as_activations(handler: Handler, x: Array, input_scale: Any, input_zp: Any) -> Quantized:
    if (input_zp is not None) != handler._use_azp:
        raise ValueError(
            f"input_zp must {'' if handler._use_azp else 'not '}be given, since the handler was "
            f"made with use_azp={handler._use_azp}"
        )
    a = as_activations(("x", "input_scale", "input_zp"), x, input_scale, input_zp, blocks=False)
    if math.prod(a.scale.shape) != 1 and not handler._dynamic_quant:
        raise ValueError(
            "input_scale and input_zp must have one element each, since the handler was made "
            "with dynamic_quant=False"
        )
    return a


def _check_adjustment(handler: Handler, x: Array, input_zp_adj: Array) -> None:
    framework_of("x", x, input_zp_adj=input_zp_adj)
    if not is_vector(shape := shape_of("input_zp_adj", input_zp_adj, ("float32",)), handler.n):
        raise ValueError(f"input_zp_adj must have shape {(1, handler.n)}, got {shape}")


def _check_output(handler: Handler, x: Array, output: Array, **others: Any) -> None:
    check_output("x", x, output)
    if dtype_name(output.dtype) != handler._output_type:
        raise TypeError(f"output must be {handler._output_type}, got {dtype_name(output.dtype)}")
    if tuple(output.shape) != (shape := (*x.shape[:-1], handler.n)):
        raise ValueError(f"output must have shape {shape}, got {tuple(output.shape)}")
    from jaxquant._torch.overlap import refuse_overlaps

    refuse_overlaps("output", output, x=x, **others)


def onednn_scaled_mm(
    handler: Handler,
    x: Array,
    output: Array | None,
    input_scale: Array | float,
    input_zp: Array | int | None,
    input_zp_adj: Array | None,
    bias: Array | None,
) -> Array:
    """Returns `((x - input_zp) * input_scale) @ (weight * weight_scales) + bias`, for an int8 `x`.

    Args:
        output: a torch tensor `[..., N]` to write into, or `None`.
        input_scale: one element, or `[M, 1]`.
        input_zp: int32, with one element or `[M, 1]`.
        input_zp_adj: float32 `[1, N]`, or `None`. Its values are not read: the handler has the
            weight's column sums, as exact integers. vLLM passes it without a zero point too.
    """
    _check_handler(handler, x, scaled=True)
    a = _as_activations(handler, x, input_scale, input_zp)
    if input_zp_adj is not None:
        _check_adjustment(handler, x, input_zp_adj)
    if output is not None:
        _check_output(handler, x, output, input_scale=input_scale, input_zp=input_zp, bias=bias)
    weight = as_weight("handler", handler._packed)
    out = multiply("x", a, weight, as_bias(bias, handler.n), out_dtype=handler._output_type)
    return out if output is None else output.copy_(out)


def create_onednn_mm(weight: Array, primitive_cache_size: int = DEFAULT_CACHE_SIZE) -> Handler:
    """Packs a float weight `[K, N]` for `onednn_mm`."""
    packed = pack_with_cache(_transposed(weight, FLOATS), _as_cache_size(primitive_cache_size))
    return Handler._unflatten((None, False, False), [packed])


def onednn_mm(handler: Handler, x: Array, bias: Array | None) -> Array:
    """Returns `x @ weight + bias`, summed in float32 and rounded once to the dtype of `x`."""
    _check_handler(handler, x, scaled=False)
    return linear(x, handler._packed, as_bias(bias, handler.n))
