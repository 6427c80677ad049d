"""The public functions as docs/api.md and docs/vllm.md describe them, over the oracle.

Each fails on arguments that have no meaning, and so does a test in which jaxquant accepted them.
An in-place operator returns its outputs.
"""

import math
import numbers
from typing import NamedTuple

import numpy as np

from support import data, oracle
from support.fuzz.draws import PER_ROW, PER_TENSOR, counts_of
from support.oracle import F32, FP8, Codes


class Rounded(NamedTuple):
    """A product. Where its sums are not exact, their error is a small fraction of `spread`."""

    product: oracle.Product
    dtype: str
    sums: str = "exact"  # or "fp8", "fp8_fast", "float" or "float16"
    spread: np.ndarray | float = 0.0
    depth: int = 0


def _flag(value):
    assert value is None or value in (True, False)
    return bool(value)


def _float_dtype(dtype):
    assert np.dtype(dtype).name in data.FLOATS
    return np.dtype(dtype).name


def _code_dtype(dtype):
    return {"int8": "int8", "fp8": "fp8", FP8.name: "fp8"}[getattr(dtype, "name", dtype)]


def _floats(array):
    _float_dtype(array.dtype)
    return array


@oracle.quiet
def _float32(value):
    if isinstance(value, numbers.Real):
        return np.array(min(max(value, -1e39), 1e39) if value == value else value, F32)
    return _floats(value).astype(F32)


def _int32(value):
    assert isinstance(value, numbers.Integral) or value.dtype == np.int32
    return np.array(value, np.int32)


def _group(group):
    assert isinstance(group, tuple | list | np.ndarray)
    rows, columns = map(int, group)
    return rows, columns


def _fit(array, shape, group):
    shared = (1,) * len(shape[:-2]) + counts_of(shape, group)
    if array.size == 1:
        return np.full(shared, array.reshape(()))
    if array.ndim == 1:
        assert array.size == max(shared) or not array.size
        return array.reshape(shared)
    assert (array.ndim, array.shape[-2:]) == (len(shape), shared[-2:])
    np.broadcast_to(array, shape[:-2] + shared[-2:])
    return array


def _scales(shape, scale, zero_point, group):
    scale = _float32(scale)
    if group is None and scale.size == 1:
        group = PER_TENSOR
    elif group is None:
        each_row = len(shape) == 1 or scale.shape[-2] == shape[-2]
        group = (1 if each_row else -1, -1 if scale.shape[-1] == 1 else 1)
    rows, columns = _group(group)
    group = (1 if len(shape) == 1 else rows, columns)
    scale = _fit(scale, shape, group)
    if zero_point is not None:
        scale, zero_point = np.broadcast_arrays(scale, _fit(_int32(zero_point), shape, group))
    return scale, zero_point, group


def Quantized(values, scale, zero_point=None, group=None):
    assert _code_dtype(values.dtype) == "int8" or zero_point is None
    return Codes(values, *_scales(values.shape, scale, zero_point, group))


def quantize(
    x,
    dtype,
    group=None,
    scale=None,
    zero_point=None,
    symmetric=True,
    amax_limit=None,
    power_of_two=False,
):
    x, dtype = _floats(x), _code_dtype(dtype)
    power_of_two = power_of_two is not None and _flag(power_of_two)
    assert not power_of_two or (dtype == "fp8" and scale is None)
    if scale is not None:
        assert amax_limit is None
        scale, zero_point, group = _scales(x.shape, scale, zero_point, group)
        return oracle.quantize(x, dtype, group=group, scale=scale, zero_point=zero_point)
    assert zero_point is None
    return oracle.quantize(
        x,
        dtype,
        group=None if group is None else _group(group),
        symmetric=_flag(symmetric),
        amax_limit=None if amax_limit is None else _float32(amax_limit),
        power_of_two=power_of_two,
    )


def silu_mul_quantize(x, up=None, **mode):
    assert up is None or (up.shape, up.dtype) == (x.shape, x.dtype)
    return quantize(oracle.silu_mul(x, up), **mode)


def rms_norm_quantize(x, weight, eps, **mode):
    assert weight.shape == x.shape[-1:]
    return quantize(oracle.rms_norm(x, _floats(weight), _float32(eps)), **mode)


def add_rms_norm_quantize(x, residual, **others):
    assert (residual.shape, residual.dtype) == (x.shape, x.dtype)
    total = oracle.add(x, residual)
    return rms_norm_quantize(total, **others), total


def _as_matrix(array, k_axes, first_axes=()):
    k_axes, first_axes = list(k_axes), list(first_axes)
    others = [axis for axis in range(array.ndim) if axis not in k_axes + first_axes]
    sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (others, k_axes)]
    array = _floats(array).transpose(first_axes + others + k_axes)
    return array.reshape(*array.shape[: len(first_axes)], *sizes)


def quantize_weight(kernel, scheme, contract_axes, batch_axes=()):
    k_axes, first_axes = (
        [range(kernel.ndim)[axis] for axis in np.atleast_1d(axes).tolist()]
        for axes in (contract_axes, batch_axes)
    )
    return oracle.quantize_weight(_as_matrix(kernel, k_axes, first_axes), scheme)


def dequantize(q, dtype):
    return oracle.dequantize(q, _float_dtype(dtype))


def pack(w):
    return Packed(w)


def to_jax(q):
    return q


to_torch = to_jax


class Packed(NamedTuple):
    w: Codes | np.ndarray


def _layer(w, index):
    w = w.w if isinstance(w, Packed) else w
    if index is not None:
        assert np.shape(index) == ()
        assert type(index) is int or index.dtype.kind in "iu"
        arrays = [w.values, w.scale] if isinstance(w, Codes) else [w]
        arrays = [array[min(max(int(index), 0), len(array) - 1)] for array in arrays]
        w = Codes(*arrays, w.zero_point, w.group) if isinstance(w, Codes) else arrays[0]
    assert (w.values if isinstance(w, Codes) else w).ndim == 2
    return w


@oracle.quiet
def _spread(a, b, exact):
    """The size of a sum's partial sums, whether its terms cancel or not."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.sqrt(a**2 @ b.T**2) + np.abs(exact)


def scaled_matmul(a, b, bias=None, out_dtype="bfloat16", fast_accum=False, index=None):
    b = _layer(b, index)
    n, k = b.values.shape
    assert (a.values.dtype, a.values.shape[-1], b.zero_point) == (b.values.dtype, k, None)
    assert a.scale.shape[-1] == b.scale.shape[-1] or not a.values.size * n
    assert a.scale.shape[-1] <= 1 or a.group[1] == b.group[1] == 128 or not a.values.size * n
    assert bias is None or _floats(bias).shape == (n,)
    product, sums = oracle.scaled_matmul(a, b, bias), "fp8_fast" if _flag(fast_accum) else "fp8"
    fits_14_bits = (sums == "fp8" or k < 900) and all(
        map(_are_small_integers, (a.values, b.values))
    )
    if b.values.dtype == np.int8 or fits_14_bits:
        return Rounded(product, _float_dtype(out_dtype))
    spread = _spread(oracle.dequantize(a), oracle.dequantize(b), product.exact)
    return Rounded(product, _float_dtype(out_dtype), sums, spread, k)


def _are_small_integers(codes):
    values = np.nan_to_num(codes.astype(F32))
    return bool((np.clip(np.rint(values), -3, 3) == values).all())


@oracle.quiet
def _float_product(x, w, bias, out_dtype):
    exact = _floats(x).astype(np.float64) @ _floats(w).astype(np.float64).T
    spread = _spread(x, w, exact)
    if bias is not None:
        assert _floats(bias).shape == w.shape[:1]
        exact = exact + bias.astype(np.float64)
    product = oracle.Product(exact, 2.0**-23 * np.abs(exact))
    dtypes = {array.dtype.name for array in (x, w)}
    sums = "float" if dtypes == {"float32"} or len(dtypes) > 1 else "float16"
    return Rounded(product, _float_dtype(out_dtype), sums, spread)


def linear(x, w, bias=None, out_dtype=None, fast_accum=False, index=None, **keywords):
    w = _layer(w, index)
    if out_dtype is None:
        out_dtype = "bfloat16" if isinstance(x, Codes) else x.dtype
    if not isinstance(w, Codes):
        return _float_product(x, w, bias, out_dtype)
    if not isinstance(x, Codes):
        if keywords.get("group") is None and w.group == (128, 128):
            keywords["group"] = (1, 128)
        x = quantize(x, w.values.dtype, **keywords)
    return scaled_matmul(x, w, bias, out_dtype, fast_accum)


def dot_general(lhs, rhs, dimension_numbers, preferred_element_type, scheme):
    depths, batches = dimension_numbers
    x, kernel = map(_as_matrix, (lhs, rhs), depths, batches)
    shape = list(x.shape[:-2])
    for array, *paired in zip((lhs, rhs), depths, batches, strict=True):
        shape += np.delete(array.shape, [axis for axes in paired for axis in axes]).tolist()
    dtype = preferred_element_type or (lhs.dtype if lhs.dtype == rhs.dtype else "float32")
    exact, slack, spread = (np.zeros((*x.shape[:-1], kernel.shape[-2])) for _ in range(3))
    for at in np.ndindex(x.shape[:-2]):
        one = linear(x[at], oracle.quantize_weight(kernel[at], scheme), out_dtype=dtype)
        exact[at], slack[at], spread[at] = *one.product, one.spread
    exact, slack, spread = (
        array.reshape(list(map(int, shape))) for array in (exact, slack, spread)
    )
    return Rounded(oracle.Product(exact, slack), _float_dtype(dtype), "fp8", spread)


def as_tokens(array):
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _static(tokens, dtype, scale, azp=None, group_shape=None):
    if group_shape is None and np.size(scale) != 1:
        pairs = list(zip(tokens.shape, scale.shape, strict=True))
        assert not any(count and size % count for size, count in pairs)
        group_shape = [-1 if count == 1 else size // count if size else 1 for size, count in pairs]
    return quantize(tokens, dtype, group_shape, scale, azp).values


def _as_passed(value, convert):
    return convert(value) if isinstance(value, numbers.Real) else value


def _into(output, result):
    assert output is None or (output.shape, output.dtype) == (result.shape, result.dtype)
    return result


def scaled_fp8_quant(
    input,
    scale=None,
    num_token_padding=None,
    scale_ub=None,
    use_per_token_if_dynamic=False,
    output=None,
    group_shape=None,
):
    added = [(0, max((num_token_padding or 0) - len(as_tokens(input)), 0)), (0, 0)]
    if scale is not None:
        codes, scale = (
            _static(as_tokens(input), "fp8", scale, None, group_shape),
            _as_passed(scale, _float32),
        )
    elif _flag(use_per_token_if_dynamic):
        codes, scale, *_ = quantize(as_tokens(input), "fp8", amax_limit=scale_ub)
        scale = np.pad(scale, added)
    else:
        codes, scale, *_ = quantize(as_tokens(input), "fp8", PER_TENSOR)
        scale = scale.reshape(1)
    codes = np.pad(codes, added) if added[0][1] else codes.reshape(input.shape)
    return _into(output, codes), scale


def scaled_int8_quant(input, scale=None, azp=None, symmetric=True):
    if scale is None:
        codes, scale, azp, _ = quantize(as_tokens(input), "int8", None, None, azp, symmetric)
    else:
        assert _flag(symmetric) == (azp is None)
        codes = _static(as_tokens(input), "int8", scale, azp)
    return codes.reshape(input.shape), _as_passed(scale, _float32), _as_passed(azp, _int32)


def per_token_group_quant_fp8(x, group_size, eps, dtype, column_major_scales, use_ue8m0):
    _flag(column_major_scales)
    assert dtype is None or _code_dtype(dtype) == "fp8"
    group = (1, int(group_size))
    rule = {"amax_floor": _float32(eps), "power_of_two": _flag(use_ue8m0)}
    return oracle.quantize(_floats(x), "fp8", group=group, **rule)[:2]


def _for_tokens(a, scale, zero_point=None):
    """Codes whose scales have a row for each token."""
    rows, k = a.shape[:-1], a.shape[-1]

    def by_token(array, width):
        assert array.size in (1, math.prod(rows) * width)
        return np.full((*rows, 1), array.item()) if array.size == 1 else array.reshape(*rows, width)

    scale = _float32(scale)
    blocks = (scale.ndim > 1 or a.ndim == 1) and scale.shape[-1:] not in ((), (1,))
    scale = by_token(scale, -(-k // 128) if blocks else 1).astype(F32)
    zero_point = None if zero_point is None else by_token(_int32(zero_point), 1)
    return Codes(a, scale, zero_point, (1, 128) if blocks else PER_ROW)


def _for_channels(b, scale, by_blocks=False):
    values, scale = b.w.values if isinstance(b, Packed) else b.T, _float32(scale)
    if scale.size == 1:
        return Quantized(values, scale, group=PER_TENSOR)
    if scale.size == len(values) and not by_blocks:
        return Quantized(values, scale.reshape(-1, 1), group=PER_ROW)
    return Quantized(values, scale.T, group=(128, 128))


def _flat(bias):
    return bias[0] if np.ndim(bias) == 2 and len(bias) == 1 else bias


def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias):
    a = _for_tokens(a, scale_a)
    return scaled_matmul(a, _for_channels(b, scale_b, a.group != PER_ROW), _flat(bias), out_dtype)


def triton_scaled_mm(input, weight, **others):
    return cutlass_scaled_mm(input, weight, **others)


@oracle.quiet
def cutlass_scaled_mm_azp(a, b, scale_a, scale_b, out_dtype, azp_adj, azp, bias):
    a, b = _for_tokens(a, scale_a, 1 if azp is None else azp), _for_channels(b, scale_b)
    assert a.values.dtype == b.values.dtype == np.int8
    sums = a.values.astype(np.float64) @ b.values.astype(np.float64).T
    sums = sums - a.zero_point.astype(np.float64) * _int32(azp_adj).reshape(len(b.values))
    term = sums * a.scale * b.scale[:, 0]
    bias = 0 if bias is None else _floats(bias).astype(np.float64).reshape(len(b.values))
    slack = 5 * 2.0**-24 * (np.abs(term) + np.abs(bias))
    return Rounded(oracle.Product(term + bias, slack), _float_dtype(out_dtype))


def create_onednn_scaled_mm(weight, weight_scales, output_type, dynamic_quant, use_azp, **_):
    _flag(dynamic_quant)
    return _for_channels(weight, weight_scales), output_type, _flag(use_azp)


def onednn_scaled_mm(handler, x, output, input_scale, input_zp, input_zp_adj, bias):
    b, out_dtype, use_azp = handler
    assert use_azp == (input_zp is not None)
    result = scaled_matmul(_for_tokens(x, input_scale, input_zp), b, _flat(bias), out_dtype)
    _into(output, np.empty(result.product.exact.shape, result.dtype))
    return result


def create_onednn_mm(weight, primitive_cache_size):
    return weight.T


def onednn_mm(handler, x, bias):
    return linear(x, handler, _flat(bias))


def _written(out, codes, **buffers):
    """`buffers` pairs each other output with what goes into it."""
    assert out.shape[-1] == codes.shape[-1]
    written = {"out": _into(out, codes.reshape(out.shape))}
    for name, (buffer, values) in buffers.items():
        if buffer is not None:
            written[name] = _into(buffer, values.reshape(buffer.shape))
    return written


def _written_above_padding(out, input, codes, **buffers):
    """The fp8 operators leave alone the rows of a 2-D `out`, and of its scales, past `input`'s."""
    if out.ndim == input.ndim == 2 and len(out) > len(input):
        codes = np.concatenate([codes, out[len(input) :]])
        for name, (buffer, values) in buffers.items():
            if buffer.shape[:1] == out.shape[:1]:
                buffers[name] = buffer, np.append(values, buffer[len(input) :])
    return _written(out, codes, **buffers)


def static_scaled_int8_quant(out, input, scale, azp):
    return _written(out, _static(as_tokens(input), "int8", scale, azp))


def dynamic_scaled_int8_quant(out, input, scale, azp):
    q = quantize(as_tokens(input), "int8", symmetric=azp is None)
    return _written(out, q.values, scale=(scale, q.scale), azp=(azp, q.zero_point))


def static_scaled_fp8_quant(out, input, scale, group_shape):
    return _written_above_padding(
        out, input, _static(as_tokens(input), "fp8", scale, None, group_shape)
    )


def dynamic_scaled_fp8_quant(out, input, scale):
    q = quantize(input, "fp8", PER_TENSOR)
    scales = np.append(q.scale, scale.ravel()[1:]).reshape(scale.shape)
    return _written_above_padding(out, input, q.values) | {"scale": _into(scale, scales)}


def dynamic_per_token_scaled_fp8_quant(out, input, scale, scale_ub):
    q = quantize(as_tokens(input), "fp8", amax_limit=scale_ub)
    return _written_above_padding(out, input, q.values, scale=(scale, q.scale))


def silu_and_mul_quant(out, input, scale):
    return _written(out, _static(as_tokens(oracle.silu_mul(input)), "fp8", scale))
