"""`quantize_weight`: every scheme, from every layout."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_codes, case

SHAPES = [(1, 1), (1, 300), (300, 1), (128, 128), (256, 384), (136, 576), (131, 259), (971, 67)]


def check_schemes(on, kernel, contract_axes, matrix, **others):
    def run(kernel):
        return [
            jq.quantize_weight(kernel, scheme, contract_axes=contract_axes, **others)
            for scheme in data.SCHEMES
        ]

    for scheme, got in zip(data.SCHEMES, on.call(on.jit(run), kernel), strict=True):
        with case(f"{scheme}, contract_axes={contract_axes}"):
            assert_same_codes(got, oracle.quantize_weight(matrix, scheme))


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("shape", [*SHAPES, (40, 4104), (24, 20001), (9001, 24)], ids=str)
def test_both_orders_of_a_matrix(on, shape, dtype):
    matrix = data.floats(shape, dtype)
    check_schemes(on, np.ascontiguousarray(matrix.T), 0, matrix)
    check_schemes(on, matrix, 1, matrix)


@pytest.mark.sanitize
@pytest.mark.only("torch", "cuda")
@pytest.mark.parametrize("depth", [8, 520, 4096, 4104, 8200, 16384, 16392])
def test_every_width_of_a_strip(on, depth):
    stack = data.floats((2, 136, depth))
    stack[0, 3, -1], stack[1, 70, 0], stack[1, 5] = np.nan, -np.inf, 0
    stack[0, 40] *= 2.0**80  # too large for the short division
    check_schemes(on, np.ascontiguousarray(stack.mT), 1, stack, batch_axes=0)


@pytest.mark.parametrize("axes", [0, -1, 1, (0, 1), (1, 2), (1, 0), [0, 2], (0, 1, 2)], ids=str)
def test_contract_axes_become_k_in_order(on, axes):
    kernel = data.floats((40, 6, 33))
    k_axes = [axis % 3 for axis in np.atleast_1d(axes)]
    moved = np.moveaxis(kernel, k_axes, range(-len(k_axes), 0))
    depth = np.prod([kernel.shape[axis] for axis in k_axes])
    check_schemes(on, kernel, axes, moved.reshape(-1, depth))


@pytest.mark.parametrize(
    ("shape", "batch_axes", "contract_axes"),
    [
        ((3, 130, 200), 0, 2),
        ((3, 200, 130), (0,), 1),
        ((200, 3, 2, 65), -3, 0),
        ((2, 3, 40, 33), (1, 0), 3),
        ((3, 40), 0, 1),
        ((0, 4, 5), 0, 1),
    ],
    ids=str,
)
def test_batch_axes_lead_and_blocks_restart_in_each_matrix(on, shape, batch_axes, contract_axes):
    kernel = data.floats(shape)
    batch = [axis % len(shape) for axis in np.atleast_1d(batch_axes)]
    moved = np.moveaxis(kernel, [*batch, contract_axes], [*range(len(batch)), -1])
    leading, n = moved.shape[: len(batch)], int(np.prod(moved.shape[len(batch) : -1]))
    stack = moved.reshape(*leading, n, moved.shape[-1])
    check_schemes(on, kernel, contract_axes, stack, batch_axes=batch_axes)


@pytest.mark.parametrize("batch_axes", [3, (0, 0), 1, (0, -2), None, 0.0], ids=str)
def test_wrong_batch_axes_are_named(on, batch_axes):
    def run(kernel):
        return jq.quantize_weight(kernel, "fp8", contract_axes=1, batch_axes=batch_axes)

    with pytest.raises(ValueError, match="batch_axes"):
        on.call(run, data.floats((2, 3, 4)))


def test_special_values_stay_in_their_channel_or_block(on):
    matrix = data.floats((400, 264))
    matrix[3], matrix[130, 5], matrix[260, 200], matrix[384:] = -0.0, np.nan, -np.inf, 0
    check_schemes(on, np.ascontiguousarray(matrix.T), 0, matrix)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)], ids=str)
def test_empty_kernel(on, shape):
    matrix = data.floats(shape)
    check_schemes(on, np.ascontiguousarray(matrix.T), 0, matrix)
    check_schemes(on, matrix, 1, matrix)
