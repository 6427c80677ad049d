"""`scaled_matmul`, beside torch's and XLA's 8-bit products."""

import functools
from collections.abc import Iterator

import jax

import jaxquant as jq
from jaxquant._basics.groups import ACTIVATION_BLOCK, WEIGHT_BLOCK, Group
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import products, reference
from jaxquant._cli.benchmark.cases import (
    DTYPES,
    OURS,
    XLA,
    Case,
    Contestant,
    Problem,
    Setting,
)
from jaxquant._cli.benchmark.operands import Codes, Floats
from jaxquant._cli.benchmark.products import CUBE, LARGE_CUBE, LOSSY, WEIGHT_SPREAD, product

# On a GPU these are cuBLASLt. The first two have per-tensor scales and no bias: the least work.
SCALED_MM, FAST, BLOCK = "_scaled_mm", "_scaled_mm fast", "_scaled_mm block"
INT_MM = "_int_mm"


def _operands(shape: Shape, dtype: str, a_group: Group, b_group: Group) -> tuple[Codes, Codes]:
    m, n, k = shape
    return Codes((m, k), dtype, a_group), Codes((n, k), dtype, b_group, WEIGHT_SPREAD)


def _per_row(shape: Shape, dtype: str) -> Problem:
    return product(*_operands(shape, dtype, jq.PER_ROW, jq.PER_ROW), Floats((shape[1],)))


def _block_scaled(shape: Shape) -> Problem:
    return product(*_operands(shape, "fp8", ACTIVATION_BLOCK, WEIGHT_BLOCK))


def _sums_error(sums: Array, a: jq.Quantized, b: jq.Quantized) -> Array:
    return reference.product_error(sums, a.values, b.values)


def _torch_peers(shape: Shape) -> dict[str, Contestant]:
    from jaxquant._cli.benchmark import torch_peers

    per_tensor = _operands(shape, "fp8", jq.PER_TENSOR, jq.PER_TENSOR)
    int8 = _operands(shape, "int8", jq.PER_ROW, jq.PER_ROW)
    sums = jax.ShapeDtypeStruct(shape[:2], "int32")
    fast = functools.partial(torch_peers.scaled_mm, fast_accum=True)
    peers = (
        Contestant(SCALED_MM, product(*per_tensor), torch_peers.scaled_mm, "torch"),
        Contestant(FAST, product(*per_tensor, tolerance=LOSSY), fast, "torch"),
        Contestant(
            BLOCK, _block_scaled(shape), torch_peers.scaled_mm, "torch", torch_peers.arrange_blocks
        ),
        Contestant(INT_MM, Problem(int8, sums, _sums_error, 0.01), torch_peers.int_mm, "torch"),
    )
    return {peer.name: peer for peer in peers}


def _ours(setting: Setting, problem: Problem, fast_accum: bool = False) -> Contestant:
    """Launched in the same way as torch's products, where there are any."""
    function = functools.partial(jq.scaled_matmul, fast_accum=fast_accum)
    return Contestant(OURS, problem, function, "torch" if setting.torch else "jax")


def _model_cases(setting: Setting, shape: Shape) -> Iterator[Case]:
    installed = _torch_peers(shape) if setting.torch else {}

    def case(variant: str, ours: Contestant, *peers: str) -> Case:
        present = tuple(installed[name] for name in peers if name in installed)
        return Case("matmul", shape, variant, ours, present)

    with_int_mm = shape in (CUBE, LARGE_CUBE) or not setting.gpu
    int8_peers = [SCALED_MM, INT_MM] if with_int_mm else [SCALED_MM]
    fp8, int8 = _per_row(shape, "fp8"), _per_row(shape, "int8")
    fast = _ours(setting, fp8._replace(tolerance=LOSSY), fast_accum=True)
    block = _ours(setting, _block_scaled(shape))
    yield case("int8", _ours(setting, int8), *int8_peers)
    yield case("fp8", _ours(setting, fp8), SCALED_MM)
    yield case("fp8-fast", fast, FAST)
    yield case("fp8-block", block, BLOCK, SCALED_MM)


def cases(setting: Setting) -> Iterator[Case]:
    for shape in products.model_shapes(setting):
        yield from _model_cases(setting, shape)
    for shape in products.odd_shapes(setting):
        for dtype in DTYPES:
            problem = _per_row(shape, dtype)
            ours = Contestant(OURS, problem, jq.scaled_matmul)
            xla = Contestant(XLA, problem._replace(tolerance=LOSSY), reference.scaled_matmul)
            yield Case("matmul", shape, dtype, ours, (xla,))
