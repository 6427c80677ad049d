"""`quantize` and `dequantize` against the oracle, over shapes and groups."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import (
    assert_same_bits,
    assert_same_codes,
    assert_same_floats,
    case,
    check_producer,
    check_quantize,
)

WIDTHS = (16, 17, 67, 768, 1024, 1025, 1026, 2048, 5120, 5137, 8192, 8193)
GROUPS = (
    *(jq.PER_TENSOR, jq.PER_ROW, jq.PER_COLUMN),
    *((-1, 128), (1, 128), (1, 64), (1, 16), (4, 256), (128, 128)),
    *((1, 1), (3, 5), (2, -1), (128, -1), (64, 1), (1000, 1000)),
)


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_every_rule(on, width, dtype):
    for rows in (1, 7, 83):
        check_quantize(on, data.floats((rows, width), dtype), list(data.RULES.values()))


@pytest.mark.parametrize("width", WIDTHS)
def test_4096_rows(on, width):
    """The rows repeat, which spares the oracle. Rules and dtypes take turns over the widths."""
    turn = WIDTHS.index(width)
    pattern, rows = data.floats((83, width), data.FLOATS[turn % 3]), np.arange(4096) % 83
    x = on.put(pattern[rows])
    for mode in list(data.RULES.values())[turn % 4 :: 4]:
        q = oracle.quantize(pattern, **mode)
        arrays = [a if a is None or len(a) == 1 else a[rows] for a in q[:3]]
        with case(mode):
            assert_same_codes(on.get(jq.quantize(x, **mode)), oracle.Codes(*arrays, q.group))


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_groups(on, group, dtype):
    for shape in ((256, 512), (131, 328), (133, 261)):  # whole tiles, partial ones, odd ones
        check_quantize(on, data.floats(shape, dtype), data.all_modes(shape, group))


@pytest.mark.parametrize(
    "group", [(-1, -1), (1, -1), (-1, 1), (1, 16), (4, 8), (128, 128)], ids=str
)
@pytest.mark.parametrize("shape", [(1,), (300,), (3, 130, 136), (2, 3, 5, 37)], ids=str)
def test_any_rank(on, shape, group):
    check_quantize(on, data.floats(shape), data.all_modes(shape, group))


@pytest.mark.parametrize("group", [(-1, -1), (1, -1), (-1, 1), (2, 16)], ids=str)
def test_static_scale_shared_over_any_leading_axis(on, group):
    shape = (2, 3, 5, 40)
    modes = []
    for leading in ((1, 1), (2, 1), (1, 3), (2, 3)):
        codes = data.operand((*leading, 5, 40), "int8", group, zero_point=True)
        scales = {"scale": codes.scale * 20, "zero_point": codes.zero_point}
        modes.append({"dtype": "int8", "group": group, **scales})
    check_quantize(on, data.floats(shape), modes)


@pytest.mark.parametrize("group", [(-1, -1), (1, -1), (-1, 1), (1, 128), (128, 128)], ids=str)
def test_amax_limit(on, group):
    limits = (3, 0.7, 1e6, np.array(2.5, "float32"), np.array([[1.5]], "bfloat16"))
    modes = [
        {"dtype": dtype, "group": group, "amax_limit": limit}
        for dtype in ("int8", "fp8")
        for limit in limits
    ]
    check_quantize(on, data.floats((130, 264)), modes)


@pytest.mark.parametrize("group", [(-1, -1), (1, -1), (-1, 1), (1, 128), (128, 128)], ids=str)
@pytest.mark.parametrize("producer", data.PRODUCERS)
def test_power_of_two(on, producer, group):
    mode = {"dtype": "fp8", "group": group, "power_of_two": True}
    for shape, dtype in (((130, 264), "float32"), ((3, 2048), "bfloat16"), ((3, 1562), "float16")):
        inputs = data.producer_inputs(producer, shape, dtype)
        check_producer(on, producer, inputs, [mode, mode | {"amax_limit": 0.7}])


def test_power_of_two_rounds_up_only_what_is_not_one(on):
    amax = np.array([448, np.nextafter(np.float32(448), 500), 447, 0, np.inf, np.nan], "float32")
    q = on.call(jq.quantize, amax[:, None].repeat(8, 1), "fp8", power_of_two=True)
    np.testing.assert_array_equal(q.scale[:, 0], [1, 2, 1, 2.0**-17, np.inf, np.nan])
    np.testing.assert_array_equal(q.values[:4, 0].astype("float32"), [448, 224, 448, 0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_input(on, dtype):
    modes = [
        {"dtype": codes, "scale": scale, **extra}
        for codes, extra in (("int8", {}), ("int8", {"zero_point": -7}), ("fp8", {}))
        for scale in (1.0, 0.6, -3.0, 1e-3)
    ]
    check_quantize(on, data.every_value(dtype).reshape(64, 1024), modes)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_input_with_dynamic_scales(on, dtype):
    x = data.every_value(dtype).reshape(-1, 64)
    # The floor keeps scales clear of float32's subnormals, which may be flushed.
    floor = np.full((len(x), 8), 1e-30 if dtype == "bfloat16" else 0, dtype)
    check_quantize(on, np.hstack([x, floor]), data.dynamic_modes(jq.PER_ROW)[::2])


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_dequantize(on, group):
    def run(q):
        return [jq.dequantize(q), *(jq.dequantize(q, dtype) for dtype in data.FLOATS[1:])]

    for shape in ((136, 272), (2, 131, 133), (67,)):
        qs = [oracle.quantize(data.floats(shape), **mode) for mode in data.dynamic_modes(group)]
        results = on.call(on.jit(lambda qs: [run(q) for q in qs]), qs)
        for q, outputs in zip(qs, results, strict=True):
            for got, dtype in zip(outputs, data.FLOATS, strict=True):
                with case((shape, q.values.dtype, dtype)):
                    assert_same_bits(got, oracle.dequantize(q, dtype))


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("codes", ["int8", "float8_e4m3fn"])
def test_dequantize_every_code(on, codes, dtype):
    values = np.tile(np.arange(256, dtype=np.uint8).view(codes), (4, 1))
    q = oracle.Codes(values, np.float32([[1], [-0.37], [1e-6], [600]]), None, jq.PER_ROW)
    assert_same_floats(on.call(jq.dequantize, q, dtype), oracle.dequantize(q, dtype))


def test_dequantize_takes_any_int32_zero_point(on):
    zero_point = np.int32([[2**31 - 1], [-(2**31)], [2**24 + 1]])
    q = data.operand((3, 64), "int8")._replace(zero_point=zero_point)
    assert_same_bits(on.call(jq.dequantize, q), oracle.dequantize(q))
