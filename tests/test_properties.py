"""Seeded random shapes, groups and strides."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxquant as jq

from support import data, oracle
from support.checks import check_matmul, check_producer, producer_checker

dtypes = st.sampled_from(data.FLOATS)
widths = st.integers(1, 300) | st.integers(1, 300).map(lambda chunks: 8 * chunks)
shapes = st.tuples(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 70), widths).map(
    lambda parts: (*parts[0], *parts[1:])
)
sides = st.sampled_from([-1, 1, 8, 128]) | st.integers(1, 200)
groups = st.tuples(sides, sides)


@given(producer=st.sampled_from(data.PRODUCERS), shape=shapes, group=groups, dtype=dtypes)
def test_any_shape_and_group(on, producer, shape, group, dtype):
    inputs = data.producer_inputs(producer, shape, dtype)
    check_producer(on, producer, inputs, data.all_modes(shape, group))


@pytest.mark.only("torch")
@given(shape=shapes, group=groups, dtype=dtypes, draws=st.data())
def test_any_strides(on, shape, group, dtype, draws):
    steps = st.sampled_from([0, 1, 1, 2, shape[-1], shape[-1] + 8]) | st.integers(0, 500)
    strides, start = [draws.draw(steps) for _ in shape], draws.draw(st.integers(0, 17))
    buffer = data.floats((start + int(np.dot(shape, strides)) + 1,), dtype)
    x = np.lib.stride_tricks.as_strided(
        buffer[start:], shape, np.multiply(strides, buffer.itemsize)
    )
    view = on.put(buffer).as_strided(shape, strides, start)
    producer_checker(on, "quantize", data.all_modes(shape, group))({"x": x}, {"x": view})


@given(shape=shapes, group=groups, symmetric=st.booleans())
def test_int8_comes_back_within_a_step(on, shape, group, symmetric):
    """Half a step, and another half where the zero point was rounded."""

    def there_and_back(x):
        q = jq.quantize(x, "int8", group=group, symmetric=symmetric)
        return q.scale, jq.dequantize(q)

    x = data.floats(shape, "float32")
    scale, back = on.call(on.jit(there_and_back), x)
    steps = 0.5 if symmetric else 1
    rounding = 4 * np.spacing(np.abs(x))
    assert (np.abs(back - x) <= steps * oracle.spread(scale, shape, group) + rounding).all()


@given(maths=st.sampled_from(data.MATHS), m=st.integers(1, 300), n=widths, k=widths, dtype=dtypes)
def test_any_product(on, maths, m, n, k, dtype):
    check_matmul(on, maths, m, min(n, 600), k, [dtype])
