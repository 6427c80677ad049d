"""Gated layers and experts, made of `reference.linear`."""

import numbers

import ml_dtypes
import numpy as np

from support import oracle
from support.fuzz import reference
from support.fuzz.reference import Packed, Rounded
from support.oracle import Codes


def _integers(array):
    """As Python's, which cannot overflow."""
    assert isinstance(array, numbers.Integral) or array.dtype.kind in "iu"
    return np.asarray(array).astype(object)


def _experts(w, index):
    """A `Codes` for each."""
    w = w.w if isinstance(w, Packed) else w
    scales = np.broadcast_to(w.scale, w.values.shape[:-2] + w.scale.shape[-2:])
    values = w.values
    if index is not None:
        layer = min(max(_integers(index).item(), 0), len(values) - 1)
        values, scales = values[layer], scales[layer]
    assert values.ndim == 3
    return [w._replace(values=own, scale=scale) for own, scale in zip(values, scales, strict=True)]


def ragged_linear(x, w, group_sizes, bias=None, index=None, **others):
    experts, sizes = _experts(w, index), _integers(group_sizes)
    assert sizes.shape == (len(experts),)
    assert bias is None or len(bias) == len(experts)
    some = reference.linear(x, experts[0], None if bias is None else bias[0], **others)
    m, n = some.product.exact.shape
    exact, slack, spread = np.zeros((3, m, n))
    end, sums = 0, "exact"
    for e, size in enumerate(sizes):
        start, end = end, min(end + max(size, 0), m)
        if start < end:
            one = reference.linear(x, experts[e], None if bias is None else bias[e], **others)
            for whole, own in zip((exact, slack, spread), (*one.product, one.spread), strict=True):
                whole[start:end] = np.broadcast_to(own, (m, n))[start:end]
            sums = sums if one.sums == "exact" else one.sums
    depth = experts[0].values.shape[1]
    return Rounded(oracle.Product(exact, slack), some.dtype, sums, spread, depth)


def ragged_dot(lhs, rhs, group_sizes, preferred_element_type, scheme):
    w = reference.quantize_weight(rhs, scheme, contract_axes=1, batch_axes=0)
    dtype = preferred_element_type or (lhs.dtype if lhs.dtype == rhs.dtype else "float32")
    return ragged_linear(lhs, w, group_sizes, out_dtype=dtype)


def pair(gate, up):
    return gate, up


def _parts(w):
    return [w] if isinstance(w, Codes | Packed) or not isinstance(w, tuple | list) else w


@oracle.quiet
def gated_linear(x, w, bias, activation, **options):
    """The halves' errors carry over: no activation's slope is over 1.2."""
    assert activation in ("silu", "gelu_tanh")
    parts = _parts(w)
    biases = [bias] * len(parts) if bias is None or len(parts) == 1 else bias
    halves = [reference.linear(x, *each, **options) for each in zip(parts, biases, strict=True)]
    dtype, each = halves[0].dtype, [np.broadcast_arrays(*h.product, h.spread) for h in halves]
    exact, slack, spread = np.concatenate(each, -1)
    limits = ml_dtypes.finfo(dtype)
    eps, least = max(float(limits.eps), 2.0**-20), float(limits.smallest_subnormal)
    gate, up = np.split(exact.astype(np.float32).astype(dtype), 2, -1)
    active, up = oracle.activate(gate, activation).astype(np.float64), up.astype(np.float64)

    def carried(errors):
        of_gate, of_up = np.split(errors, 2, -1)
        return 1.2 * of_gate * (np.abs(up) + of_up) + np.abs(active) * of_up

    slack = carried(slack + eps * np.abs(exact) + least) + eps * np.abs(active * up)
    product = oracle.Product(np.where(np.isfinite(slack), active * up, np.nan), slack)
    sums = max((half.sums for half in halves), key="exact".__ne__)
    return Rounded(product, dtype, sums, carried(spread), halves[0].depth)


def _hidden(x, parts, activation, options):
    """The gated values, and how far the codes that are made of them may be from the oracle's.

    That is not at all where every step has only one right result. Otherwise a step of a code is
    allowed, and what the sums' errors add.
    """
    halves = [reference.linear(x, part, **options) for part in parts]
    dtype = halves[0].dtype
    each = [np.broadcast_arrays(*half.product, half.spread) for half in halves]
    exact, slack, spread = np.concatenate(each, -1)
    low, high = ((exact + sign * slack).astype(np.float32).astype(dtype) for sign in (-1, 1))
    hidden = oracle.gated(low, activation=activation)
    has_one_rounding = (low == high).all(1, keepdims=True) & ~spread.any(1, keepdims=True)
    is_known = has_one_rounding & (activation == "silu" and dtype != "float32")
    (gate, up), (gate_spread, up_spread) = (np.split(np.abs(a), 2, 1) for a in (exact, spread))
    size = np.abs(hidden.astype(np.float64))
    step = size.max(1, keepdims=True) / 127 + (size / 8 if parts[0].values.dtype != np.int8 else 0)
    errors = (gate * up + gate * up_spread + gate_spread * up) / 128 + 2.0**-24
    return hidden, np.where(is_known, 0, step + errors)


@oracle.quiet
def moe(x, gate_up, down, expert_ids, expert_weights, activation, first_expert, index, **options):
    assert expert_ids.shape == expert_weights.shape == (*x.shape[:-1], expert_ids.shape[-1])
    assert activation in ("silu", "gelu_tanh")
    parts = _parts(gate_up)
    firsts, seconds = zip(*(_experts(w, index) for w in parts), strict=True), _experts(down, index)
    tokens, ids, weights = map(reference.as_tokens, (x, expert_ids, expert_weights))
    ids = _integers(ids) - _integers(first_expert).item()
    dtype = options["out_dtype"] = np.dtype(options["out_dtype"] or x.dtype).name
    exact, slack, spread = np.zeros((3, *tokens.shape))
    for e, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        rows, slots = np.nonzero(ids == e)
        hidden, doubt = _hidden(tokens[rows], first, activation, options)
        term = reference.linear(hidden, second, **options)
        weight = weights[rows, slots, None].astype(np.float64)
        moved = 2 * np.sqrt(doubt**2 @ oracle.dequantize(second).astype(np.float64).T ** 2)
        limits = ml_dtypes.finfo(dtype)  # a term is rounded, before or after its weight
        rounding = (float(limits.eps) / 2 + 2.0**-20) * np.abs(term.product.exact)
        least = float(limits.smallest_subnormal) * (1 + np.abs(weight))
        np.add.at(exact, rows, weight * term.product.exact)
        np.add.at(slack, rows, np.abs(weight) * (term.product.slack + moved + rounding) + least)
        np.add.at(spread, rows, np.abs(weight) * term.spread)
    exact, slack, spread = (array.reshape(x.shape) for array in (exact, slack, spread))
    sums = "fp8_fast" if options["fast_accum"] else "fp8"
    return Rounded(oracle.Product(exact, slack), dtype, sums, spread, hidden.shape[1])
