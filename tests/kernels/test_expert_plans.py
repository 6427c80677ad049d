"""Each form of the CUDA kernels for experts, forced by its plan."""

import itertools

import numpy as np
import pytest

from jaxquant._api.experts import as_experts
from jaxquant._api.moe import prepare_moe
from jaxquant._api.ragged import prepare_ragged

from support import data, experts
from support.checks import assert_product, assert_same_bits, case

PLANS = [
    "portable",
    "portable m=32 n=32",
    "hopper m=16 n=64 swap=1 split=4",
    "hopper m=16 n=128 swap=1 split=2 share_a=2",
    "hopper m=32 n=64 swap=1",
    "hopper m=80 n=128 swap=1 share_a=2",
    "hopper m=160 n=128 swap=1",
    "hopper m=128 n=128",
    "hopper m=128 n=256 share_a=2",
]

pytestmark = pytest.mark.only("torch", "cuda")
each_plan = pytest.mark.parametrize(
    ("plan", "scheme"), list(itertools.product(PLANS, data.SCHEMES))
)


def run_with(plan, call):
    return call._replace(options=call.options._replace(plan=plan)).run()


def ragged_with_plan(x, w, sizes, bias, index=None, *, plan):
    weight = as_experts("w", w, index)
    return run_with(plan, prepare_ragged(x, weight, sizes, bias, "bfloat16", False, index, {}))


def moe_with_plan(x, gate_up, down, expert_ids, expert_weights, *, plan):
    arguments = x, gate_up, down, expert_ids, expert_weights
    return run_with(plan, prepare_moe("silu", *arguments, None, None, False, None, {}))


def check_ragged(on, plan, scheme, sizes, m, n, k):
    """With the last layer of a stack, and a bias."""
    a, stack = data.operands(scheme.replace("-", "_"), m, n, k, stack=(2, len(sizes)))
    sizes, bias = np.array(sizes, np.int32), data.floats((len(sizes), n))
    with case(f"M, N, K = {m}, {n}, {k}"):
        got = on.call(ragged_with_plan, a, stack, sizes, bias, np.array(1, np.int32), plan=plan)
        expected = experts.ragged_linear(a, data.layer_of(stack, 1), sizes, bias)
        assert_product(got, expected, "bfloat16")


@pytest.mark.sanitize
@each_plan
def test_plan_on_small_groups(on, plan, scheme):
    check_ragged(on, plan, scheme, [3, 0, 1, 2], 7, 136, 1168)
    check_ragged(on, plan, scheme, [0, 170, 17, 200], 300, 35, 131)
    check_ragged(on, plan, scheme, [0, 0], 20, 136, 256)


@each_plan
def test_plan_with_many_tiles_and_several_bands(on, plan, scheme):
    check_ragged(on, plan, scheme, [5, 2200, 0, 129, 700], 3100, 1096, 144)
    check_ragged(on, plan, scheme, [1, 0, 2] * 200, 600, 72, 32)


@pytest.mark.parametrize("plan", PLANS)
def test_plan_deals_out_a_group_of_every_size(on, plan):
    sizes = range(330)
    check_ragged(on, plan, "int8", sizes, sum(sizes), 8, 512)


@pytest.mark.sanitize
@each_plan
def test_plan_on_a_layer_of_experts(on, plan, scheme):
    for sizes, pair in [((3, 2, 5, 640, 128), False), ((150, 3, 3, 136, 200), True)]:
        with case(f"tokens, top_k, E, D, H = {sizes}"):
            layer = experts.layer(scheme, *sizes, pair=pair)
            got = on.call(moe_with_plan, **layer, plan=plan)
            experts.assert_moe(got, experts.moe(**layer), scheme)


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_a_layer_repeats_its_bits_though_its_rows_change_places(on, scheme):
    layer = experts.layer(scheme, 3000, 4, 6, 256, 128)
    first, again = (on.call(moe_with_plan, **layer, plan="") for _ in range(2))
    experts.assert_moe(first, experts.moe(**layer), scheme)
    assert_same_bits(again, first)


@pytest.mark.parametrize("plan", ["hopper m=8 n=64 swap=1", "hopper m=128 n=128 share_b=2"])
def test_a_plan_that_does_not_suit_experts_is_refused(on, plan):
    with pytest.raises(ValueError, match=r"too few rows|cannot share"):
        check_ragged(on, plan, "int8", [2, 2], 4, 8, 16)
