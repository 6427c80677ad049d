"""Shapes on both sides of each limit in the CUDA quantisers, for every producer and rule."""

import numpy as np
import pytest

import jaxquant as jq
from jaxquant._api.quantize import Producer, prepare

from support import data, oracle
from support.checks import assert_same_codes, case, check_producer, check_quantize

RULES = list(data.RULES.values())


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("producer", data.PRODUCERS)
@pytest.mark.parametrize("width", [1, 8, 37, 264, 4096, 4099, 20000, 20001, 131080])
def test_every_producer_rule_and_dtype(on, width, producer, dtype):
    """Widths for a thread, a warp, a block, a cluster and two passes; aligned and not."""
    shape = (2 if width > 5000 else 35, width)
    check_producer(on, producer, data.producer_inputs(producer, shape, dtype), RULES)


@pytest.mark.parametrize("step", [-1, 0, 1, 8])
@pytest.mark.parametrize("power", range(3, 18))
def test_widths_round_each_power_of_two(on, power, step):
    """The threads that hold a row double at these widths."""
    shape = (max(2, 2**13 >> power) + 1, 2**power + step)
    modes = [data.RULES[name] for name in ("int8_row_zero_point", "fp8_row", "fp8_group128")]
    for turn, producer in enumerate(data.PRODUCERS):
        dtype = data.FLOATS[(power + step + turn) % 3]
        check_producer(on, producer, data.producer_inputs(producer, shape, dtype), modes)


@pytest.mark.parametrize("width", [24, 1003, 4096, 16384, 16391, 49152, 131072, 140001])
def test_extreme_is_found_wherever_it_lies(on, width):
    places = np.unique([0, 7, 8, *np.linspace(0, width - 1, 9, dtype=int), width - 8, width - 2])
    x = data.floats((len(places), width))
    x[np.arange(len(places)), places] = np.where(places % 2, 100, -100)
    check_quantize(on, x, data.dynamic_modes(jq.PER_ROW))


@pytest.mark.parametrize("size", [2, 3, 7, 8, 24, 32, 100, 256, 384, 512, 1000, 2048, 17000])
@pytest.mark.parametrize("producer", data.PRODUCERS)
def test_row_groups_of_any_size(on, producer, size):
    for shape in ((5, 3 * size), (5, max(1000, 2 * size) + 3)):
        modes = data.all_modes(shape, (1, size))
        check_producer(on, producer, data.producer_inputs(producer, shape), modes)


@pytest.mark.parametrize("group", [(-1, -1), (-1, 1), (-1, 128), (4, 256), (128, 128)], ids=str)
@pytest.mark.parametrize("producer", data.FUSED)
def test_producers_with_groups_of_several_rows(on, producer, group):
    for shape, dtype in (
        ((130, 264), "bfloat16"),
        ((2, 67, 131), "float16"),
        ((9, 300), "float32"),
    ):
        modes = data.all_modes(shape, group)
        check_producer(on, producer, data.producer_inputs(producer, shape, dtype), modes)


@pytest.mark.parametrize("shape", [(70001, 8), (70001, 3), (3, 70001), (1100, 1032)], ids=str)
def test_tall_and_wide_arrays(on, shape):
    """Some have more rows, or columns, than the short side of a grid can count."""
    groups = ((-1, -1), (1, -1), (-1, 1), (2, 2), (128, 128))
    modes = [data.dynamic_modes(group)[turn % 3] for turn, group in enumerate(groups, shape[1])]
    check_quantize(on, data.floats(shape), modes)


@pytest.mark.parametrize("group", [(1, -1), (1, 128), (-1, -1), (-1, 1), (128, 128)], ids=str)
@pytest.mark.parametrize("producer", ["plain", "silu_mul"])
def test_given_range_replaces_the_measured_one(on, producer, group):
    """A shard of a row is quantised with the range of the whole row."""
    x = data.floats((130, 2 * 264))
    produced = (x if producer == "plain" else oracle.silu_mul(x)).astype(np.float32)
    low = oracle.reduce_groups(np.minimum, produced, group) - np.float32(0.5)
    high = oracle.reduce_groups(np.maximum, produced, group) * np.float32(0.75)
    for mode in data.dynamic_modes(group):
        symmetric = mode.get("symmetric", True)
        given = {"high": np.maximum(-low, high)} if symmetric else {"low": low, "high": high}
        request = prepare(Producer(on.put(x), producer), **mode)
        got, _ = request._replace(inputs=request.inputs | on.put(given)).run()
        with case(mode):
            assert_same_codes(
                on.get(got), oracle.quantize(produced, **mode, given_range=(low, high))
            )


@pytest.mark.sanitize
@pytest.mark.only("cuda")
@pytest.mark.parametrize(("shape", "dtype"), [((3000, 1040), "float16"), ((900, 4096), "bfloat16")])
def test_norm_of_more_rows_than_the_chip_holds_at_once(on, shape, dtype):
    """Blocks take unequal numbers of rows."""
    modes = [data.RULES[name] for name in ("int8_static", "fp8_row", "fp8_group128")]
    modes += [mode | {"amax_limit": np.array(0.75, "float32")} for mode in modes[1:]]
    inputs = data.producer_inputs("rms_norm_quantize", shape, dtype)
    check_producer(on, "rms_norm_quantize", inputs, modes)


@pytest.mark.sanitize
@pytest.mark.only("cuda")
@pytest.mark.parametrize("producer", data.FUSED)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2400, 1025), "float16"), ((900, 4099), "bfloat16"), ((290, 15363), "bfloat16")],
    ids=str,
)
def test_more_unaligned_rows_than_the_chip_holds_at_once(on, shape, dtype, producer):
    """Blocks take unequal numbers of rows, through shared memory."""
    modes = [data.RULES[name] for name in ("int8_static", "int8_row", "fp8_group128")]
    modes.append(data.RULES["fp8_row"] | {"amax_limit": np.array(0.75, "float32")})
    check_producer(on, producer, data.producer_inputs(producer, shape, dtype), modes)


@pytest.mark.sanitize
@pytest.mark.parametrize("producer", data.PRODUCERS)
@pytest.mark.parametrize("width", [1025, 1030, 1031, 1562, 5137, 9001])
def test_rows_that_start_at_every_alignment(on, width, producer):
    modes = [data.RULES[name] for name in ("int8_static", "int8_row", "fp8_row", "fp8_group128")]
    check_producer(on, producer, data.producer_inputs(producer, (9, width)), modes)


@pytest.mark.sanitize
@pytest.mark.only("torch")
@pytest.mark.parametrize("producer", data.PRODUCERS)
def test_last_group_of_every_length(on, producer, guard_bands_are_intact):
    for width in range(1024 + 8, 1024 + 129, 8):
        inputs = data.producer_inputs(producer, (3, width))
        check_producer(on, producer, inputs, [data.RULES["fp8_group128"]])
    assert guard_bands_are_intact()


def test_every_16_bit_significand_beside_every_tie(on):
    """Division of 16-bit values takes a short cut, which can go wrong nowhere else.

    Each tie of fp8 is a power of two times one of these.
    """
    x, ties = np.arange(1024, 2048, dtype=np.float32), np.arange(128, dtype=np.float32) + 0.5
    nearest = (x[:, None] / ties).view(np.int32)
    scale = (nearest[..., None] + np.arange(-4, 5, dtype=np.int32)).view(np.float32)
    scale = scale.reshape(len(x), -1)
    x = np.repeat(x[:, None], scale.shape[1], axis=1).astype(np.float16)
    check_quantize(on, x, [{"dtype": "int8", "scale": scale, "group": (1, 1)}])
