"""The quantisers of `jaxquant.vllm_ops`."""

import numpy as np
import pytest

from jaxquant import vllm_ops as ops

from support import data, oracle
from support.checks import assert_same_bits, relative_error
from support.oracle import F32

X = data.floats((8, 256))
SCALE, AZP = F32([0.06]), np.int32([-7])


def assert_results(got, *expected):
    for array, wanted in zip(got, expected, strict=True):
        assert (array is None) == (wanted is None)
        if wanted is not None:
            assert_same_bits(array, wanted)


def test_fp8_dynamic_per_tensor(on):
    q = oracle.quantize(X, "fp8", group=(-1, -1))
    assert_results(on.call(on.jit(ops.scaled_fp8_quant), X), q.values, q.scale.reshape(1))


@pytest.mark.parametrize("scale_ub", [None, 3.0, F32([3])], ids=repr)
def test_fp8_dynamic_per_token(on, scale_ub):
    q = oracle.quantize(X, "fp8", amax_limit=scale_ub)
    assert_results(on.call(ops.scaled_fp8_quant, X, None, None, scale_ub, True), q.values, q.scale)


@pytest.mark.parametrize(
    ("scale_shape", "group_shape", "group"),
    [
        *(((), None, (-1, -1)), ((1,), None, (-1, -1)), ((1, 1), None, (-1, -1))),
        *(((8, 1), None, (1, -1)), ((1, 256), None, (-1, 1)), ((2, 4), None, (4, 64))),
        *(((8,), (1, -1), (1, -1)), ((256,), (-1, 1), (-1, 1)), ((2,), (-1, 128), (-1, 128))),
        ((3, 3), (3, 100), (3, 100)),
    ],
    ids=str,
)
def test_fp8_static_scale_comes_back_as_it_was_passed(on, scale_shape, group_shape, group):
    mode = data.static_modes(X.shape, group)[2]
    scale = mode["scale"].reshape(scale_shape)
    got = on.call(ops.scaled_fp8_quant, X, scale, group_shape=group_shape)
    assert_results(got, oracle.quantize(X, **mode).values, scale)


@pytest.mark.parametrize("padding", [0, 5, 17])
def test_fp8_padding_rows_and_their_scales_are_zero(on, padding):
    def pad(array):
        return np.vstack([array, np.zeros((max(padding - 8, 0), array.shape[1]), array.dtype)])

    rules = ("fp8_row", "fp8_tensor", "fp8_static")
    token, tensor, static = (oracle.quantize(X, **data.RULES[rule]) for rule in rules)
    got = on.call(ops.scaled_fp8_quant, X, None, padding, use_per_token_if_dynamic=True)
    assert_results(got, pad(token.values), pad(token.scale))
    got = on.call(ops.scaled_fp8_quant, X, None, padding)
    assert_results(got, pad(tensor.values), tensor.scale.reshape(1))
    assert_results(on.call(ops.scaled_fp8_quant, X, SCALE, padding), pad(static.values), SCALE)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "options", [{}, {"scale": SCALE}, {"scale": 0.5}, {"use_per_token_if_dynamic": True}], ids=str
)
def test_fp8_into_output(on, options):
    output = on.put(np.zeros(X.shape, oracle.FP8))
    got = ops.scaled_fp8_quant(on.put(X), output=output, **on.put(options))
    assert got[0] is output
    assert_results(on.get(got), *on.call(ops.scaled_fp8_quant, X, **options))


def test_output_that_cannot_be_written_is_refused(on):
    x = on.put(X)
    with pytest.raises(TypeError, match=r"output (is for torch only|must be float8_e4m3fn)"):
        ops.scaled_fp8_quant(x, output=x)
    with pytest.raises(TypeError, match=r"out_q (is for torch only|must be float8_e4m3fn)"):
        ops.per_token_group_quant_fp8(x, 128, out_q=x)
    if on.framework == "torch":
        with pytest.raises(ValueError, match="output overlaps input"):
            ops.scaled_fp8_quant(x, output=x.view(on.dtype("float8_e4m3fn"))[:, :256])


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("shape", [(8, 256), (2, 4, 256)], ids=str)
def test_int8_dynamic_gives_a_scale_for_each_token(on, shape, symmetric):
    q = oracle.quantize(X, "int8", symmetric=symmetric)
    got = on.call(ops.scaled_int8_quant, X.reshape(shape), symmetric=symmetric)
    assert_results(got, q.values.reshape(shape), q.scale, q.zero_point)


def test_int8_static(on):
    plain, shifted = (oracle.quantize(X, "int8", scale=0.06, zero_point=z) for z in (None, -7))
    assert_results(on.call(ops.scaled_int8_quant, X, SCALE), plain.values, SCALE, None)
    assert_results(on.call(ops.scaled_int8_quant, X, SCALE, AZP, False), shifted.values, SCALE, AZP)
    got = on.call(ops.scaled_int8_quant, X, 0.06, -7, False)
    assert_results(got, shifted.values, SCALE.reshape(()), AZP.reshape(()))


@pytest.mark.parametrize("eps", [1e-10, 4.0])
@pytest.mark.parametrize("group_size", [64, 128, 100, 256])
def test_groups(on, group_size, eps):
    x = X.reshape(2, 4, 256).copy()
    x[0, 0] = 0
    q = oracle.quantize(x, "fp8", group=(1, group_size), amax_floor=eps)
    assert_results(on.call(ops.per_token_group_quant_fp8, x, group_size, eps), q.values, q.scale)


def test_ue8m0_rounds_each_scale_up_to_a_power_of_two(on):
    x = X.copy()
    x[0], x[1] = 0, 448  # the floor, and a scale that is a power of two already
    groups = x.astype(F32).reshape(8, 2, 128)
    scale = np.exp2(np.ceil(np.log2(np.maximum(abs(groups).max(-1), 1e-10) / 448.0))).astype(F32)
    codes = (groups / scale[..., None]).astype(oracle.FP8).reshape(x.shape)
    out_q = np.zeros_like(codes) if on.framework == "torch" else None
    for keywords in ({}, {"out_q": out_q, "column_major_scales": True}):
        got = on.call(ops.per_token_group_quant_fp8, x, 128, use_ue8m0=True, **keywords)
        assert_results(got, codes, scale)


def test_column_major_scales(on):
    q = oracle.quantize(X, "fp8", group=(1, 64))
    got = ops.per_token_group_quant_fp8(
        on.put(X), 64, 1e-10, on.dtype("float8_e4m3fn"), True, False
    )
    assert_results(on.get(got), q.values, q.scale)
    assert on.framework == "jax" or got[1].stride() == (1, 8)


@pytest.mark.parametrize(
    ("shape", "column_major", "strides"),
    [((6, 512), True, (1, 8)), ((2, 3, 512), True, (16, 1, 4)), ((6, 512), False, (4, 1))],
    ids=str,
)
def test_tma_aligned_scales_feed_the_product(on, shape, column_major, strides):
    x = data.floats(shape)
    q, b = oracle.quantize(x, "fp8", group=(1, 128)), data.operands("fp8_block", 6, 256, 512)[1]
    got = ops.per_token_group_quant_fp8(
        on.put(x), group_size=128, column_major_scales=column_major, tma_aligned_scales=True
    )
    assert_results(on.get(got), q.values, q.scale)
    assert on.framework == "jax" or got[1].stride() == strides
    product, with_dense_scales = (
        on.call(ops.cutlass_scaled_mm, got[0], b.values.T, scale, b.scale.T, "float32")
        for scale in (got[1], q.scale)
    )
    assert_same_bits(product, with_dense_scales, "product")
    # Tensor cores cannot add these codes exactly.
    assert relative_error(product, oracle.scaled_matmul(q, b).exact) < 1e-3


@pytest.mark.only("torch")
@pytest.mark.parametrize("shape", [(8, 256), (2, 4, 256), (2048,), (0, 256)], ids=str)
def test_groups_into_out_q(on, shape):
    x = data.floats(shape)
    q = oracle.quantize(x, "fp8", group=(1, 100), amax_floor=4.0)
    out_q = on.put(np.zeros((*shape[:-1], shape[-1] + 16), oracle.FP8))[..., 16:]
    got = ops.per_token_group_quant_fp8(on.put(x), 100, 4.0, column_major_scales=True, out_q=out_q)
    assert got[0] is out_q
    assert_results(on.get(got), q.values, q.scale)


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (ops.scaled_fp8_quant, {"scale": np.ones(8, F32)}, ValueError, "scale .* group_shape"),
        (ops.scaled_fp8_quant, {"scale": np.ones((3, 1), F32)}, ValueError, "scale .* evenly"),
        (ops.scaled_fp8_quant, {"scale": SCALE, "group_shape": (0, 1)}, ValueError, "group_shape"),
        (ops.scaled_fp8_quant, {"group_shape": (1, 128)}, ValueError, "group_shape needs"),
        (ops.scaled_fp8_quant, {"scale_ub": SCALE}, ValueError, "scale_ub needs"),
        (ops.scaled_fp8_quant, {"num_token_padding": -1}, ValueError, "num_token_padding must"),
        (ops.scaled_fp8_quant, {"num_token_padding": 9, "output": X}, ValueError, "with output"),
        (ops.scaled_int8_quant, {"azp": AZP}, ValueError, "azp needs a scale"),
        (ops.scaled_int8_quant, {"scale": SCALE, "azp": AZP}, ValueError, "symmetric=False"),
        (ops.scaled_int8_quant, {"scale": SCALE, "symmetric": False}, ValueError, "no azp"),
        (ops.scaled_int8_quant, {"scale": AZP}, TypeError, "scale must be .* got int32"),
        (ops.per_token_group_quant_fp8, {"group_size": -1}, ValueError, "group_size must"),
        (ops.per_token_group_quant_fp8, {"group_size": 8, "eps": -1}, ValueError, "eps must"),
        (
            ops.per_token_group_quant_fp8,
            {"group_size": 8, "dtype": "int8"},
            TypeError,
            "dtype must",
        ),
        (ops.per_token_group_quant_fp8, {"group_size": 8, "use_ue8m0": "no"}, ValueError, "ue8m0"),
    ],
)
def test_bad_argument(on, function, options, error, message):
    with pytest.raises(error, match=message):
        on.call(function, X, **options)


def test_a_static_number_comes_back_from_an_empty_input(on):
    codes, scale = on.call(
        ops.scaled_fp8_quant, np.zeros((0, 4), F32), scale=0.5, group_shape=(1, -1)
    )
    assert (codes.shape, scale.shape, scale) == ((0, 4), (), 0.5)
