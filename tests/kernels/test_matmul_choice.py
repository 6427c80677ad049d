"""Every tile of the Hopper kernel, and every shape at which the cost model changes its mind.

They are too many for the oracle. The portable kernel, which the oracle checks, stands in for it.
"""

import functools
import itertools

import pytest

import jaxquant as jq
from jaxquant import _core

from support import data
from support.checks import case, check_matmul, gated_with_plan, matmul_with_plan

pytestmark = pytest.mark.only("torch", "cuda")

torch = pytest.importorskip("torch")


def random_operand(maths, rows, k, *, is_weight):
    """As `data.operand`, but made on the GPU."""
    if maths.startswith("int8"):
        values = torch.randint(-128, 128, (rows, k), dtype=torch.int8, device="cuda")
    else:
        values = torch.randint(-3, 4, (rows, k), dtype=torch.int8, device="cuda")
        values = values.to(torch.float8_e4m3fn)
    group = jq.PER_ROW if maths != "fp8_block" else (128, 128) if is_weight else (1, 128)
    counts = -(-rows // group[0]), -(-k // 128) if maths == "fp8_block" else 1
    # Powers of two keep the sum of the blocks exact too, in any order.
    scale = 2.0 ** torch.randint(-8, -6, counts, device="cuda")
    zero_point = None
    if maths == "int8_zero_point" and not is_weight:
        zero_point = torch.randint(-128, 128, counts, dtype=torch.int32, device="cuda")
    return jq.Quantized(values, scale, zero_point=zero_point, group=group)


class Product:
    def __init__(self, maths, m, n, k, *, gated=False):
        torch.manual_seed(0)
        self.name = f"{maths}, M, N, K = {m}, {n}, {k}"
        a = random_operand(maths, m, k, is_weight=False)
        weights = [random_operand(maths, n, k, is_weight=True) for _ in range(1 + gated)]
        biases = list(torch.randn(len(weights), n, device="cuda"))
        run = (
            functools.partial(gated_with_plan, a, weights, biases)
            if gated
            else functools.partial(matmul_with_plan, a, *weights, *biases)
        )
        self.run = functools.partial(run, fast_accum=maths == "fp8_fast")
        self.expected = self.run(plan="portable")

    def check(self, plan=""):
        # The allocator would hand back the last result, which is the right one.
        torch.empty_like(self.expected).fill_(float("nan"))
        got = self.run(plan=plan)
        with case(f"{self.name}, plan {plan!r}"):
            assert torch.equal(got, self.expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("maths", data.MATHS)
def test_every_tile(on, maths, gated):
    """With more tiles than multiprocessors, and with a block for each, aligned and not."""
    widths, heights = range(16, 257, 16), (64, 128)
    tiles = [f"m={w} n={h} swap=1" for w, h in itertools.product(widths, heights)]
    tiles += [f"m={h} n={w}" for w, h in itertools.product(widths, heights)]
    shapes = [(2500, 4104, 1296), (300, 520, 656), (300, 523, 656)]
    products = [Product(maths, *shape, gated=gated) for shape in shapes]
    compiled = 0
    for tile, share in itertools.product(tiles, ["", "share_a=2", "share_b=2"]):
        try:
            for product in products:
                product.check(f"hopper {tile} {share}")
            compiled += not share
        except ValueError as error:
            if "not compiled" not in str(error):
                raise
    assert compiled >= 20


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("maths", ["int8", "fp8", "fp8_block"])
def test_every_number_of_rows(on, maths, gated):
    for m in range(1, 301):
        Product(maths, m, 2560, 2048, gated=gated).check()


@pytest.mark.parametrize("m", [1, 33, 130, 300])
def test_the_chosen_plan_against_the_oracle(on, m):
    for maths in data.MATHS:
        check_matmul(on, maths, m, 2560, 2048, ["bfloat16"])


def changes_between(plan_of, low, high):
    """Yields, by bisection, sizes whose plan differs from that of the next size."""
    if plan_of(low) == plan_of(high):
        return
    if high == low + 1:
        yield low
        return
    yield from changes_between(plan_of, low, (low + high) // 2)
    yield from changes_between(plan_of, (low + high) // 2, high)


@functools.cache
def boundaries(maths):
    """The cheapest pair of neighbouring shapes for each pair of plans that meet."""
    flags = (maths != "int8", maths == "fp8_block", maths == "fp8_fast")
    sizes = (1, 8, 32, 128, 512, 2048, 8192)
    found = {}
    for axis, others in itertools.product(range(3), itertools.product(sizes, repeat=2)):

        def shape_at(size, axis=axis, others=others):
            return (*others[:axis], size, *others[axis:])

        @functools.cache
        def plan_of(size, shape_at=shape_at):
            return _core.cuda_matmul_plan(0, *shape_at(size), *flags)

        for low, high in itertools.pairwise(sizes):
            for size in changes_between(plan_of, low, high):
                m, n, k = shape_at(size)
                pairs = found.setdefault(frozenset((plan_of(size), plan_of(size + 1))), [])
                pairs.append((m * n + (m + n) * k, shape_at(size), shape_at(size + 1)))
    return sorted(min(pairs)[1:] for pairs in found.values())


@pytest.mark.parametrize("maths", ["int8", "fp8", "fp8_fast", "fp8_block"])
def test_both_sides_of_every_boundary_of_the_cost_model(on, maths):
    shapes = sorted({shape for pair in boundaries(maths) for shape in pair})
    assert shapes
    for shape in shapes:
        Product(maths, *shape).check()
