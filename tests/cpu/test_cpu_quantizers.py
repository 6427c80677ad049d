"""The CPU's quantisers, on inputs that are large enough to be shared among threads."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_codes, assert_same_floats, check_producer, check_quantize

pytestmark = pytest.mark.only("cpu")


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("shape", "group"),
    [
        ((300, 1027), jq.PER_ROW),
        ((300, 1027), jq.PER_TENSOR),
        ((300, 1027), jq.PER_COLUMN),
        ((300, 1027), (128, 128)),
        ((300, 1027), (290, 3)),
        ((1, 270_001), jq.PER_ROW),
        ((1, 270_001), (1, 100)),
    ],
    ids=str,
)
def test_each_way_of_sharing_the_work(on, shape, group):
    x = data.floats(shape)
    check_quantize(on, x, data.all_modes(shape, group))
    q = oracle.quantize(x, "int8", group=group, symmetric=False)
    assert_same_floats(on.call(jq.dequantize, q), oracle.dequantize(q))


@pytest.mark.parametrize("group", [jq.PER_TENSOR, jq.PER_COLUMN], ids=str)
def test_a_nan_that_one_thread_sees_reaches_the_scale(on, group):
    x = data.floats((300, 1027))
    x[200, 1026] = np.nan
    check_quantize(on, x, data.dynamic_modes(group))


@pytest.mark.only("torch")
@pytest.mark.parametrize("shape", [(300, 1027), (2, 140_001)], ids=str)
@pytest.mark.parametrize("producer", data.FUSED)
def test_producers(on, producer, shape):
    modes = [data.RULES[name] for name in ("int8_row", "fp8_tensor")]
    check_producer(on, producer, data.producer_inputs(producer, shape), modes)


@pytest.mark.only("torch")
@pytest.mark.parametrize("shape", [(1027, 300), (270_001, 2), (2051, 128)], ids=str)
@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_transposed_kernels(on, scheme, shape):
    kernel = data.floats(shape)
    got = on.call(jq.quantize_weight, kernel, scheme, contract_axes=0)
    assert_same_codes(got, oracle.quantize_weight(kernel.T, scheme))


def test_subnormals_are_kept_whichever_thread_meets_them(on):
    x = np.full((300, 1027), 1e-39, np.float32)
    assert (on.call(jq.quantize, x, "int8").scale > 0).all()
