"""The quantiser that gives a matrix's codes by rows and by columns, in every bit."""

import numpy as np
import pytest

from jaxquant._api.backward import NOT_WANTED, backward_side, quantize_both_ways
from jaxquant._api.frameworks import framework_of
from jaxquant._ops.training import (
    MEASURE_LINES,
    QUANTIZE_BOTH_WAYS,
    BothWaysOptions,
    MeasureOptions,
    Side,
)

from support import data, oracle, training
from support.checks import assert_same_bits, case
from support.targets import Portable

# Each side, and the oracle's keywords for it.
SIDES = {
    Side("int8_dynamic", "line"): {"dtype": "int8"},
    Side("fp8_row", "line"): {"dtype": "fp8"},
    Side("fp8_group", "line"): {"dtype": "fp8", "group": (1, 2**20), "amax_floor": 0},
    Side("fp8_group", "run", 1e-10): {"dtype": "fp8", "group": (1, 128)},
    Side("fp8_group", "block"): {"dtype": "fp8", "group": (128, 128), "amax_floor": 0},
    NOT_WANTED: None,
}
# Each kind is on each side, and meets its like and others.
PAIRS = [(a, list(SIDES)[(i + step) % 6]) for step in (0, 2) for i, a in enumerate(SIDES)]
PAIRS.remove((NOT_WANTED, NOT_WANTED))


def check_dense(on, x):
    def run(x):
        return [
            tuple(map(tuple, quantize_both_ways(framework_of("x", x), x, *pair))) for pair in PAIRS
        ]

    for pair, results in zip(PAIRS, on.call(on.jit(run), x), strict=True):
        for side, (values, scale), matrix in zip(pair, results, (x, x.mT), strict=True):
            with case(f"{side} of {pair}"):
                if SIDES[side] is None:
                    assert (values, scale) == (None, None)
                    continue
                expected = oracle.quantize(matrix, **SIDES[side])
                assert_same_bits(scale, expected.scale, "scale")
                assert_same_bits(values, expected.values, "values")


def with_special_values(shape, dtype):
    x = data.floats(shape, dtype)
    x[0], x[:, 1], x[3, 130], x[140, 5], x[2] = 0, 0, np.nan, -np.inf, x[2] * 1e-20
    x[141, 131] = 2.0**80  # too large for the short division
    return x


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((256, 384), "bfloat16"),
        ((144, 264), "float32"),
        ((131, 257), "float16"),
        ((3, 130, 136), "bfloat16"),
        ((1, 1), "float32"),
    ],
    ids=str,
)
def test_every_pair_of_sides(on, shape, dtype):
    check_dense(on, data.floats(shape, dtype))


def test_zeros_nans_infinities_and_tiny_rows(on):
    check_dense(on, with_special_values((150, 136), "bfloat16"))


def check_groups(on, scheme, sizes, m, k):
    x, sizes, side = data.floats((m, k)), np.array(sizes, np.int32), backward_side(scheme)

    def run(x, sizes):
        runs = framework_of("x", x).runs_of(sizes, m, x)
        saved = {"runs": runs.table, "starts": runs.starts}
        return (
            *map(tuple, quantize_both_ways(framework_of("x", x), x, side, side, saved)),
            runs.starts,
            runs.lengths,
        )

    rows, (values, scale), starts, lengths = on.call(on.jit(run), x, sizes)
    assert_same_bits(rows[0], training.backward_codes(x, scheme).values)
    for expert, (start, end) in enumerate(training.bounds(sizes, m)):
        assert lengths[expert] == max(-((start - end) // 128), 1)
        runs = slice(starts[expert], starts[expert] + lengths[expert])
        padded = np.pad(x[start:end], [(0, 128 * lengths[expert] - end + start), (0, 0)])
        expected = training.backward_codes(padded.T, scheme)
        assert_same_bits(values[:, runs.start * 128 : runs.stop * 128], expected.values)
        assert_same_bits(scale[:, runs] if scheme == "fp8-block" else scale[expert], expected.scale)


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_each_group_of_rows_has_runs_and_scales_of_its_own(on, scheme):
    check_groups(on, scheme, [130, 0, 128, -4, 7], 300, 136)
    check_groups(on, scheme, [1, 500], 257, 35)


def test_the_jax_numpy_form():
    tpu = Portable("cpu")
    with tpu.as_default():
        check_dense(tpu, with_special_values((150, 136), "bfloat16"))
        for scheme in ("int8", "fp8-block"):
            check_groups(tpu, scheme, [130, 0, 128, -4, 7], 300, 136)


@pytest.mark.sanitize
@pytest.mark.only("torch")
def test_no_table_of_runs_reaches_outside_the_arrays(on, dice, guard_bands_are_intact):
    x = on.put(data.floats((200, 136)))
    run = framework_of("x", x).run
    entries = [-(2**31), -1, 0, 1, 2, 127, 129, 199, 200, 201, 2**31 - 1]
    for side in (Side("int8_dynamic", "line"), Side("fp8_group", "run")) * 5:
        runs = on.put(dice.rng.choice(entries, (6, 3)).astype(np.int32))
        maxima = run(MEASURE_LINES, MeasureOptions(True, True, 3), x=x, runs=runs)
        given = dict(zip(("row_maxima", "column_maxima"), maxima, strict=True))
        options = BothWaysOptions(*side, *side, 3)
        run(QUANTIZE_BOTH_WAYS, options, x=x, runs=runs, **(given if side.span == "line" else {}))
        assert guard_bands_are_intact()
