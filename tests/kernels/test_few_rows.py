"""Products that quantise their few rows themselves, beside a quantiser and then a product."""

import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _core
from jaxquant._api.gated import _run_gated
from jaxquant._api.linear import prepare_linear
from jaxquant._api.operands import as_weight

from support import data, oracle
from support.checks import assert_same_bits, assert_same_floats, case

pytestmark = pytest.mark.only("cuda")

KINDS = ["int8", "fp8", "fp8-fast"]
PLANS = [f"hopper m=16 n={n} swap=1 split={split}" for n, split in [(64, 1), (64, 3), (128, 8)]]


def together_and_apart(on, kind, x, n, plan="", *, gated=False, out_dtype="float32"):
    scheme = kind.removesuffix("-fast")
    w = oracle.quantize_weight(data.floats((n, x.shape[1]), seed=1), scheme)

    def product(x, w, bias):
        fast = kind == "fp8-fast"
        ready = prepare_linear(x, as_weight("w", w), bias, out_dtype, fast, None, {})
        ready = ready._replace(options=ready.options._replace(plan=plan))
        return _run_gated("silu", [ready]) if gated else ready.run()

    def run(x, w, bias):
        codes = jq.quantize(x, scheme, group=jq.PER_ROW)
        return product(x, w, bias), product(codes, w, bias)

    return on.call(on.jit(run), x, w, data.floats((n,)))


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [8, 136, 1024, 1032, 2048, 3072, 4096, 5120, 8192, 16384, 16392])
def test_every_number_of_rows(on, k, kind):
    """The limit lies at fewer rows as they grow longer."""
    for m in range(1, 18):
        with case(f"{m} rows"):
            x = data.floats((m, k), ("bfloat16", "float16")[m % 2])
            assert_same_bits(*together_and_apart(on, kind, x, 72, PLANS[k % 3]))


@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("plan", PLANS)
def test_blocks_that_split_k(on, plan, kind, gated, guard_bands_are_intact):
    for shape, dtype in [((1, 4104), "float32"), ((3, 2064), "bfloat16"), ((16, 1024), "float32")]:
        with case(shape):
            x = data.floats(shape)
            assert_same_bits(
                *together_and_apart(on, kind, x, 512, plan, gated=gated, out_dtype=dtype)
            )
    assert guard_bands_are_intact()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [64 * 100, 64 * 200])
def test_fewer_and_more_tiles_than_multiprocessors(on, n, kind):
    assert_same_bits(*together_and_apart(on, kind, data.floats((5, 400)), n, PLANS[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_special_rows_leave_the_others_alone(on, kind):
    x = data.floats((6, 1024))
    x[0], x[1, 700], x[2, 3], x[3] = 0, np.nan, np.inf, 1e-38
    together, apart = together_and_apart(on, kind, x, 72, PLANS[0])
    assert_same_floats(together, apart)
    assert np.isfinite(together[[0, 3, 4, 5]]).all()


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("m", "k", "kernels"),
    [(1, 16384, 1), (1, 16400, 2), (4, 4096, 1), (5, 4096, 2), (16, 1024, 1), (17, 1024, 2)],
)
def test_linear_is_one_kernel_up_to_the_limit(on, m, k, kernels):
    x, w = on.put((data.floats((m, k)), data.operand((2048, k), "fp8")))
    before = sum(_core.cuda_launch_counts())
    jq.linear(x, w)
    assert sum(_core.cuda_launch_counts()) - before == kernels


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_pair_of_stacks_and_part_of_each_row(on, dtype):
    _, gate = data.operands(dtype, 1, 1024, 4096, stack=(2,))
    up = gate._replace(values=gate.values[::-1].copy())

    def run(wide, gate, up, index):
        x = wide[:, 64:4160]
        codes = jq.quantize(x, dtype, group=jq.PER_ROW)
        return [jq.gated_linear(a, (gate, up), index=index) for a in (x, codes)]

    index = np.array(1, np.int32)
    assert_same_bits(*on.call(on.jit(run), data.floats((2, 4352)), gate, up, index))
