"""torch views as inputs give what their contiguous copies give."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import (
    assert_product,
    assert_same_bits,
    assert_same_codes,
    case,
    producer_checker,
)
from support.layouts import LAYOUTS, view_of

pytestmark = pytest.mark.only("torch")

MODES = [
    *data.RULES.values(),
    {"dtype": "fp8", "group": (128, 128)},
    {"dtype": "int8", "group": (-1, 1)},
]


def quantized_view(on, layout, q):
    values, scale = view_of(on, layout, q.values), view_of(on, layout, q.scale)
    zero_point = None if q.zero_point is None else view_of(on, layout, q.zero_point)
    return jq.Quantized(values, scale, zero_point=zero_point, group=q.group)


@pytest.mark.parametrize("producer", data.PRODUCERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantizer_inputs(on, layout, producer):
    check = producer_checker(on, producer, MODES)
    for shape, dtype in (((19, 272), "bfloat16"), ((5, 1027), "float32"), ((2, 16400), "float16")):
        inputs = data.producer_inputs(producer, shape, dtype)
        views = {name: view_of(on, layout, np.atleast_2d(x)) for name, x in inputs.items()}
        if "weight" in views:
            views["weight"] = views["weight"][0]
        check(inputs, views)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_second_input_has_a_layout_of_its_own(on, layout):
    for producer, name in (("silu_mul_quantize", "up"), ("add_rms_norm_quantize", "residual")):
        inputs = {"x": data.summable((9, 272)), name: data.summable((9, 272), seed=1)}
        inputs |= {"weight": data.floats((272,))} if name == "residual" else {}
        views = on.put(inputs) | {name: view_of(on, layout, inputs[name])}
        producer_checker(on, producer, MODES)(inputs, views)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[0, :1].expand(7, -1), id="expanded_rows"),
        pytest.param(lambda x: x[0, :, :1].expand(-1, 40), id="expanded_columns"),
        pytest.param(lambda x: x[:1].expand(4, -1, -1), id="expanded_stack"),
        pytest.param(lambda x: x[:, 1:4], id="uneven_rows"),
        pytest.param(lambda x: x[:, 2:3, 8:], id="one_row_of_each"),
        pytest.param(lambda x: x.transpose(0, 1), id="swapped_leading_axes"),
        pytest.param(lambda x: x.flatten().unfold(0, 48, 8), id="overlapping_rows"),
        pytest.param(lambda x: x[0, :, 3], id="strided_vector"),
        pytest.param(lambda x: x._neg_view(), id="lazily_negated"),
    ],
)
def test_other_views(on, view):
    x = view(on.put(data.floats((3, 5, 48))))
    producer_checker(on, "quantize", MODES)({"x": on.get(x.clone())}, {"x": x})
    w = data.operand((24, x.shape[-1]), "int8")
    assert_same_bits(on.call(jq.linear, x, w), on.call(jq.linear, on.get(x.clone()), w))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernel_of_a_weight(on, layout):
    kernel = data.floats((136, 272))
    for scheme in data.SCHEMES:
        for axis, matrix in ((0, kernel.T), (1, kernel)):
            got = jq.quantize_weight(view_of(on, layout, kernel), scheme, contract_axes=axis)
            with case((scheme, axis)):
                assert_same_codes(on.get(got), oracle.quantize_weight(matrix, scheme))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dequantize(on, layout):
    q = data.operand((19, 272), "int8", (4, 64), zero_point=True)
    assert_same_bits(on.get(jq.dequantize(quantized_view(on, layout, q))), oracle.dequantize(q))


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8", "fp8_block"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_of_a_product(on, layout, maths):
    for shape in ((5, 136, 272), (130, 131, 144), (19, 40, 131)):
        a, b = data.operands(maths, *shape)
        bias = data.floats(shape[1:2])
        expected = oracle.scaled_matmul(a, b, bias)
        a, b = quantized_view(on, layout, a), quantized_view(on, layout, b)
        bias = view_of(on, layout, bias[None])[0]
        with case(shape):
            for weight in (b, jq.pack(b)):
                assert_product(on.get(jq.scaled_matmul(a, weight, bias)), expected, "bfloat16")


def test_expanded_operands_of_a_product(on):
    a, b = data.operands("int8", 1, 1, 48)
    expected = oracle.Product(*(np.tile(x, (70, 24)) for x in oracle.scaled_matmul(a, b)))
    a, b = (
        jq.Quantized(on.put(q.values).expand(rows, -1), on.put(q.scale).expand(rows, -1))
        for q, rows in ((a, 70), (b, 24))
    )
    assert_product(on.get(jq.scaled_matmul(a, b)), expected, "bfloat16")


@pytest.mark.parametrize("cut", [np.s_[::2], np.s_[:, 8:], np.s_[:, :, :32]], ids=str)
def test_slice_of_a_stack(on, cut):
    stack = data.operand((4, 32, 48), "int8", jq.PER_TENSOR)
    scale = np.float32([[0.01]])
    b = oracle.Codes(stack.values[cut][1], scale, None, jq.PER_TENSOR)
    a = data.operand((5, b.values.shape[1]), "int8", zero_point=True)
    sliced = jq.Quantized(on.put(stack.values)[cut], on.put(scale))
    got = on.call(jq.scaled_matmul, a, sliced, index=1)
    assert_product(got, oracle.scaled_matmul(a, b), "bfloat16")


@pytest.mark.only("torch", "cpu")
def test_tensors_that_start_at_an_odd_byte(on):
    import torch

    def shifted(tensor):
        memory = bytearray(b"\0" + tensor.numpy().tobytes())
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)

    x, bias = torch.randn(3, 64), torch.randn(40)
    w = jq.quantize(torch.randn(40, 64), "int8")
    odd = shifted(x), jq.Quantized(w.values, shifted(w.scale)), shifted(bias)
    for _ in range(2):  # the second could be a replay
        assert torch.equal(jq.linear(*odd), jq.linear(x, w, bias))
