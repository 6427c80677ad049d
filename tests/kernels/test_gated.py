"""`gated_linear`: both halves of a product, and the activation that joins them."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_bits, assert_same_floats, case, relative_error
from support.oracle import F32, Codes

ACTIVATIONS = ("silu", "gelu_tanh")
# M, H and K. H is and is not a multiple of a CPU's panel and of a scale block.
SHAPES = [(1, 256, 512), (2, 192, 80), (16, 131, 491), (70, 128, 272), (300, 72, 256), (5, 1, 3)]


def halves(w):
    """The pair that `w`, with scales per row, is made of."""
    parts = zip(np.split(w.values, 2, axis=-2), np.split(w.scale, 2, axis=-2), strict=True)
    return tuple(w._replace(values=values, scale=scale) for values, scale in parts)


def steps_apart(got, expected):
    """In representable values. Two NaNs are none apart, and neither are the two zeros."""

    def position(array):
        bits = array.view(f"i{array.itemsize}").astype(np.int64)
        return np.where(bits < 0, -(bits & np.iinfo(f"i{array.itemsize}").max), bits)

    both_nan = np.isnan(got.astype(F32)) & np.isnan(expected.astype(F32))
    return np.where(both_nan, 0, np.abs(position(got) - position(expected)))


def assert_gated(got, gate_up, activation="silu"):
    """`gate_up` is what `linear` gave, in the same dtype."""
    expected = oracle.gated(gate_up, activation=activation)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.dtype == F32:
        np.testing.assert_allclose(
            got, expected, rtol=2e-6 if activation == "silu" else 5e-5, atol=1e-35
        )
    elif activation == "silu":
        assert_same_floats(got, expected)
    else:  # one step in the activation is at most two in its product
        assert steps_apart(got, expected).max(initial=0) <= 2


def assert_gated_closely(got, gate_up):
    """For sums that may have run in another order."""
    assert relative_error(got, oracle.gated(gate_up).astype(np.float64)) < 2e-3


@pytest.mark.sanitize
@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_is_the_activation_of_linears_halves(on, shape, maths):
    m, h, k = shape
    a, w = data.operands(maths, m, 2 * h, k)
    bias = data.floats((2 * h,))
    forms = [("bfloat16", "silu"), ("float16", "gelu_tanh"), ("float32", "silu")]
    forms = forms[2:] if maths == "fp8_block" else forms  # whose blocks are added in any order

    def run(a, w, bias):
        return [
            (
                jq.gated_linear(a, weight, bias, activation=activation, **options),
                jq.linear(a, w, bias, **options),
            )
            for weight in (w, jq.pack(w))
            for dtype, activation in forms
            for options in [{"out_dtype": dtype, "fast_accum": maths == "fp8_fast"}]
        ]

    for (got, gate_up), form in zip(on.call(on.jit(run), a, w, bias), forms * 2, strict=True):
        with case(form):
            if maths == "fp8_block":
                assert relative_error(got, oracle.gated(gate_up).astype(np.float64)) < 1e-5
            else:
                assert_gated(got, gate_up, form[1])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rows", [1, 130])
def test_every_gate(on, rows, dtype, activation):
    """The gates come in through the bias, and each `up` is 1."""
    gates = data.every_value(dtype)
    bias = np.concatenate([gates, np.ones_like(gates)])
    x, w = np.zeros((rows, 16), dtype), data.operand((len(bias), 16), "int8")
    expected = np.broadcast_to(oracle.activate(gates, activation), (rows, len(gates)))
    fused = on.call(jq.gated_linear, x, w, bias, activation=activation)
    assert steps_apart(fused, expected).max() <= (activation == "gelu_tanh")

    # A float weight takes the separate steps. XLA's sum with the bias flushes subnormals.
    apart = on.call(jq.gated_linear, x, w.values.astype(dtype), bias, activation=activation)
    normal = ~(np.abs(gates.astype(F32)) < 2.0**-126)
    assert_same_floats(apart[:, normal], fused[:, normal])


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize("shape", [(3, 128, 256), (140, 200, 491)], ids=str)
def test_float_x_is_quantised_as_by_linear(on, shape, scheme):
    m, h, k = shape
    w = oracle.quantize_weight(data.floats((2 * h, k), seed=1) / np.sqrt(F32(k)), scheme)
    x = data.floats((2, m, k), "float32" if scheme != "int8" else "bfloat16")
    got, gate_up = on.call(on.jit(lambda x, w: (jq.gated_linear(x, w), jq.linear(x, w))), x, w)
    (assert_gated if scheme == "int8" else assert_gated_closely)(got, gate_up)


@pytest.mark.parametrize(
    "options",
    [
        {"symmetric": False},
        {"scale": 0.05, "zero_point": 9},
        {"scale": np.array(0.05, F32)},
        {"group": jq.PER_TENSOR},
        {"amax_limit": 2.0},
    ],
    ids=str,
)
def test_options_of_quantize(on, options):
    x, w = data.floats((2, 9, 272)), data.operand((128, 272), "int8")
    gate_up = on.call(jq.linear, x, w, **options)
    assert_gated(on.call(jq.gated_linear, x, w, **options), gate_up)
    assert_gated(on.call(jq.gated_linear, x, halves(w), **options), gate_up)


def weight(kind, shape, seed):
    if kind == "float":
        return data.summable(shape, seed=seed) / 8
    dtype, group = {"tensor": ("int8", (-1, -1)), "block": ("fp8", (128, 128))}.get(
        kind, (kind, (1, -1))
    )
    return data.operand(shape, dtype, group, seed=seed)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "kinds",
    [
        ("int8", "int8"),
        ("tensor", "int8"),
        ("fp8", "fp8"),
        ("block", "block"),
        ("float", "float"),
        ("int8", "fp8"),
        ("block", "fp8"),
        ("float", "int8"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize(("m", "k"), [(3, 261), (150, 256)])
def test_each_of_a_pair_has_its_own_scales_and_bias(on, m, k, kinds):
    h = 200
    x = data.summable((m, k), "float32")
    pair = tuple(weight(kind, (3, h, k), seed) for seed, kind in enumerate(kinds))
    biases = data.floats((h,), "float32"), data.floats((h,), seed=1)

    def run(x, pair, biases, index):
        gate, up = pair
        results = []
        for pair, own in (
            ((gate, up), biases),
            ([jq.pack(gate), jq.pack(up)], (None, biases[1])),
            ((jq.pack(gate), up), (biases[0], None)),
        ):
            apart = [jq.linear(x, *each, index=index) for each in zip(pair, own, strict=True)]
            results.append((jq.gated_linear(x, pair, own, index=index), apart))
        return results

    check = assert_gated_closely if {"fp8", "block"} & set(kinds) else assert_gated
    for got, apart in on.call(on.jit(run), x, pair, biases, np.array(2, np.int32)):
        check(got, np.concatenate(apart, axis=-1))


@pytest.mark.parametrize("kind", ["int8", "tensor", "block", "float"])
@pytest.mark.parametrize("h", [128, 37])
def test_a_layer_of_a_stack(on, h, kind):
    x, stack = data.summable((5, 144), "float32"), weight(kind, (3, 2 * h, 144), 1)
    layer = stack[1] if kind == "float" else data.layer_of(stack, 1)
    options = {"symmetric": False} if kind == "int8" else {}
    gate_up = on.call(jq.linear, x, layer, **options)
    for w in (on.put(stack), jq.pack(on.put(stack))):
        got = on.call(jq.gated_linear, x, w, index=np.array(1, np.int32), **options)
        (assert_gated_closely if kind == "block" else assert_gated)(got, gate_up)


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=str)
def test_empty_operands_give_nothing_or_the_gated_bias(on, shape, scheme):
    m, h, k = shape
    w, bias = oracle.quantize_weight(data.floats((2 * h, k)), scheme), data.floats((2 * h,))
    got = on.call(jq.gated_linear, data.floats((m, k)), w, bias)
    assert_same_bits(got, np.broadcast_to(oracle.gated(bias), (m, h)))


def test_a_nan_stays_in_its_row(on):
    x, w = data.floats((4, 32)), data.operand((16, 32), "int8")
    x[2, 5] = np.nan
    is_nan = np.isnan(on.call(jq.gated_linear, x, w).astype(F32))
    assert (is_nan == (np.arange(4) == 2)[:, None]).all()


@pytest.mark.only("torch")
@pytest.mark.parametrize("m", [2, 140])
def test_views_of_one_tensor_as_a_pair(on, m, guard_bands_are_intact):
    """Interleaved rows, which are not aligned either."""
    x, w = data.floats((m, 48)), data.operand((2 * 72, 48), "int8")
    rows = np.zeros((72, 2, 51), np.int8)
    rows[:, :, 3:] = np.stack(np.split(w.values, 2), axis=1)
    rows, scales = on.put(rows), on.put(np.split(w.scale, 2))
    pair = [jq.Quantized(rows[:, i, 3:], scales[i]) for i in range(2)]
    assert_gated(on.call(jq.gated_linear, x, pair), on.call(jq.linear, x, w))
    assert guard_bands_are_intact()


W = Codes(np.ones((6, 4), np.int8), np.ones((6, 1), F32), None, (1, -1))
GATE, UP = halves(W)
BIAS = np.ones(6, F32)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((W,), {"activation": "gelu"}, ValueError, "activation must be one of .*silu.*gelu_tanh"),
        ((W,), {"activation": np.tanh}, ValueError, "activation must be one of"),
        ((GATE,), {}, ValueError, r"w must be \[2H, K\].*\(3, 4\)"),
        ((np.ones((3, 4), F32),), {}, ValueError, r"w must be \[2H, K\]"),
        (((GATE, UP, UP),), {}, ValueError, r"w must be one weight or a pair \(gate, up\), got 3"),
        (((GATE, W),), {}, ValueError, r"w\[0\] and w\[1\] must have the same shape"),
        (((GATE, None),), {}, TypeError, r"w\[1\]"),
        (("w",), {}, TypeError, "w"),
        (((GATE, UP), BIAS), {}, TypeError, "bias must be a pair"),
        ((W, (BIAS[:3], BIAS[:3])), {}, TypeError, "bias is a pair but w is not"),
        ((W, BIAS[:3]), {}, ValueError, r"bias must have shape \(6,\)"),
        (((GATE, UP), (BIAS[:3], BIAS)), {}, ValueError, r"bias.* must have shape \(3,\)"),
        ((W,), {"index": 0}, ValueError, "index needs w to be a stack"),
        ((W,), {"out_dtype": "int8"}, TypeError, "out_dtype"),
        ((W,), {"scales": 1.0}, TypeError, "gated_linear.*scales"),
        ((np.ones((6, 4), F32),), {"scale": 1.0}, ValueError, "scale would be ignored"),
    ],
)
def test_bad_arguments(on, arguments, options, error, message):
    with pytest.raises(error, match=message):
        on.call(jq.gated_linear, np.ones((2, 4), F32), *arguments, **options)
