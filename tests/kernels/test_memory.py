"""Kernels take no memory beyond their results, and write nowhere else."""

import jax
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_product, assert_same_codes, case, check_matmul, check_producer

MODES = [
    *data.RULES.values(),
    {"dtype": "fp8", "group": (128, 128)},
    {"dtype": "int8", "group": jq.PER_COLUMN, "symmetric": False},
    {"dtype": "int8", "group": (1, 24)},
]
SMALL = 4096  # bytes, for a static scale or XLA's table of results


def bytes_beyond_results(on, function, *args):
    args = on.put(args)
    if on.framework == "jax":
        return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
    torch = pytest.importorskip("torch")
    torch.cuda.reset_peak_memory_stats()
    results = function(*args)
    stats = torch.cuda.memory_stats()
    del results
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


@pytest.mark.only("cuda")
@pytest.mark.parametrize("producer", data.PRODUCERS)
def test_quantisers_need_no_workspace(on, producer):
    def run(inputs):
        return [getattr(jq, producer)(**inputs, **mode) for mode in MODES]

    for shape in ((512, 1027), (4, 140_000)):
        assert bytes_beyond_results(on, run, data.producer_inputs(producer, shape)) < SMALL


@pytest.mark.only("cuda")
@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_quantize_weight_makes_no_transposed_copy(on, scheme):
    def run(kernel):
        return jq.quantize_weight(kernel, scheme, contract_axes=0)

    assert bytes_beyond_results(on, run, data.floats((512, 1024))) < SMALL


@pytest.mark.only("cuda")
@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8", "fp8_block"])
def test_aligned_or_packed_weight_is_not_copied(on, maths):
    """There is room for a few float32 outputs, which is far less than the weight's 2 MiB."""
    for k, lay_out in ((2048, lambda b: b), (2047, jq.pack)):
        a, b = on.put(data.operands(maths, 8, 1024, k))
        assert bytes_beyond_results(on, jq.scaled_matmul, a, lay_out(b)) < 8 * (8 * 1024 * 4)


# Together these reach every kernel, with partial tiles on every side.
@pytest.mark.sanitize
@pytest.mark.only("torch")
class TestGuardBands:
    @pytest.mark.parametrize("producer", data.PRODUCERS)
    def test_quantisers(self, on, guard_bands_are_intact, producer):
        shapes = [(35, 5), (131, 136), (3, 1027), (2, 8200), (2, 16392), (1, 16391), (1, 131081)]
        for turn, shape in enumerate(shapes, data.PRODUCERS.index(producer)):
            inputs = data.producer_inputs(producer, shape, data.FLOATS[turn % 3])
            check_producer(on, producer, inputs, MODES)
        assert guard_bands_are_intact()

    @pytest.mark.parametrize("scheme", data.SCHEMES)
    def test_weights(self, on, guard_bands_are_intact, scheme):
        for shape in ((136, 264), (131, 259)):
            kernel = data.floats(shape)
            q = jq.quantize_weight(on.put(kernel), scheme, contract_axes=0)
            expected = oracle.quantize_weight(kernel.T, scheme)
            assert_same_codes(on.get(q), expected)
            assert (on.get(jq.dequantize(q)) == oracle.dequantize(expected)).all()
        assert guard_bands_are_intact()

    @pytest.mark.parametrize("maths", data.MATHS)
    def test_products(self, on, guard_bands_are_intact, maths):
        for shape in ((3, 131, 1171), (35, 200, 272), (261, 136, 144), (259, 131, 131)):
            check_matmul(on, maths, *shape, ["bfloat16", "float32"], index=2)
        assert guard_bands_are_intact()

    def test_linear_with_a_column_major_weight(self, on, guard_bands_are_intact):
        for m, n, k in ((3, 136, 272), (131, 67, 131)):
            x, w = data.floats((m, k)), data.operand((n, k), "int8")
            got = jq.linear(on.put(x), jq.Quantized(on.put(w.values.T).T, on.put(w.scale)))
            with case((m, n, k)):
                expected = oracle.scaled_matmul(oracle.quantize(x, "int8"), w)
                assert_product(on.get(got), expected, "bfloat16")
        assert guard_bands_are_intact()
