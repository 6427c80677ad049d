"""`ragged_linear` against the oracle, with the routings that have broken other libraries."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, experts
from support.checks import assert_product, assert_same_bits, case
from support.oracle import F32

BIG = 2**31 - 1
ROUTINGS = {  # for 70 rows
    "an_empty_group": [2, 0, 68],
    "one_expert": [0, 70, 0],
    "no_groups": [0, 0, 0],
    "rows_left_over": [33, 1, 17],
    "negative": [-5, 40, -BIG - 1],
    "past_the_end": [60, 20, 5],
    "a_sum_that_overflows": [3, BIG, BIG],
}


def sizes(*values):
    return np.array(values, np.int32)


@pytest.mark.sanitize
@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize(("n", "k"), [(256, 256), (133, 137)])
def test_every_routing(on, guard_bands_are_intact, maths, n, k):
    a, w = data.operands(maths, 70, n, k, stack=(3,))
    bias, options = data.floats((3, n)), {"fast_accum": maths == "fp8_fast"}
    for name, routing in ROUTINGS.items():
        with case(name):
            got = on.call(jq.ragged_linear, a, w, sizes(*routing), bias, **options)
            assert_product(got, experts.ragged_linear(a, w, routing, bias), "bfloat16")
    assert guard_bands_are_intact()


@pytest.mark.parametrize("maths", ["int8", "fp8", "fp8_block"])
def test_large_groups_beside_small_ones(on, maths):
    a, w = data.operands(maths, 900, 392, 144, stack=(5,))
    routing = sizes(1, 530, 2, 17, 333)
    got = on.call(jq.ragged_linear, a, w, routing, out_dtype="float32")
    assert_product(got, experts.ragged_linear(a, w, routing), "float32")


@pytest.mark.sanitize
def test_512_experts_of_which_most_are_empty(on):
    a, w = data.operands("int8", 20, 24, 32, stack=(512,))
    routing = np.bincount([0, 7, 7, 300, *[511] * 15], minlength=512).astype(np.int32)
    got = on.call(jq.ragged_linear, a, w, routing)
    assert_product(got, experts.ragged_linear(a, w, routing), "bfloat16")


@pytest.mark.sanitize
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
def test_empty_arrays(on, m, n, k):
    x, w = data.floats((m, k)), data.operand((2, n, k), "int8")
    bias = data.floats((2, n))
    got = on.call(jq.ragged_linear, x, w, sizes(1, 2), bias)
    assert_same_bits(got, np.concatenate([bias[[0, 1, 1]], np.zeros_like(bias[:1])])[:m])


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_rows_past_the_last_group_give_zeros_whatever_they_hold(on, scheme):
    x, w = data.floats((6, 136)), experts.weight(scheme, 2, 40, 136)
    x[4:] = np.nan
    got = on.call(jq.ragged_linear, x, w, sizes(2, 2), data.floats((2, 40)))
    assert_same_bits(got[4:], np.zeros_like(got[4:]))
    assert np.isfinite(got.astype(F32)).all()


@pytest.mark.parametrize(
    ("scheme", "keywords"),
    [
        *((scheme, {}) for scheme in data.SCHEMES),
        ("int8", {"symmetric": False}),
        ("int8", {"scale": 0.05, "zero_point": 3}),
        ("fp8", {"amax_limit": 2.0}),
        ("fp8-block", {"power_of_two": True}),
    ],
)
def test_floats_are_quantised_to_suit_the_weight(on, scheme, keywords):
    x, w = data.floats((9, 136)), experts.weight(scheme, 3, 40, 136)
    got = on.call(jq.ragged_linear, x, w, sizes(4, 0, 5), **keywords)
    a = experts.quantize_for(x, w, **keywords)
    assert_same_bits(got, on.call(jq.ragged_linear, a, w, sizes(4, 0, 5)))


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8_block"])
def test_a_layer_of_a_stack_packed_or_not(on, maths):
    a, w = data.operands(maths, 9, 133, 137, stack=(2, 3))
    for weight in (on.put(w), jq.pack(on.put(w))):
        for index, layer in ((1, 1), (-4, 0), (9, 1)):
            got = on.call(jq.ragged_linear, a, weight, sizes(4, 1, 3), index=np.array(index, "i4"))
            expected = experts.ragged_linear(a, experts.expert_of(w, layer), [4, 1, 3])
            assert_product(got, expected, "bfloat16")


def test_no_expert_sees_the_scale_of_another(on):
    codes = data.operand((1, 24, 32), "int8").values.repeat(2, 0)
    w = experts.Codes(codes, np.array([1, 4], F32).reshape(2, 1, 1), None, (-1, -1))
    x = data.floats((3, 32))
    got = on.call(jq.ragged_linear, np.concatenate([x, x]), w, sizes(3, 3), out_dtype="float32")
    assert_same_bits(got[3:], 4 * got[:3])


@pytest.mark.parametrize("scale_shape", [(1, 1, 1, 1), (2, 1, 1, 1), (1, 3, 24, 1)])
def test_scales_that_layers_or_experts_share(on, scale_shape):
    a, w = data.operands("int8", 6, 24, 32, stack=(2, 3))
    scale = w.scale[tuple(slice(size) for size in scale_shape)]
    w = w._replace(scale=scale, group=(1 if scale_shape[2] > 1 else -1, -1))
    got = on.call(jq.ragged_linear, a, w, sizes(1, 2, 3), index=1)
    assert_product(got, experts.ragged_linear(a, experts.expert_of(w, 1), [1, 2, 3]), "bfloat16")


def test_a_small_row_has_the_same_bits_beside_a_large_one(on):
    x, w = (
        data.floats((2, 64), "float32") * [[F32(0.01)], [F32(1000)]],
        experts.weight("int8", 2, 24, 64),
    )
    alone = on.call(jq.ragged_linear, x[:1], w, sizes(1, 0))
    assert_same_bits(on.call(jq.ragged_linear, x, w, sizes(2, 0))[:1], alone)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_sizes_of_any_integer_type(on, dtype):
    a, w = data.operands("int8", 6, 24, 32, stack=(3,))
    routing = np.array([2, np.iinfo(dtype).max, 1], dtype)
    given = routing if on.framework == "jax" and dtype == "int64" else on.put(routing)
    got = on.get(jq.ragged_linear(*on.put((a, w)), given))
    assert_product(got, experts.ragged_linear(a, w, routing), "bfloat16")
