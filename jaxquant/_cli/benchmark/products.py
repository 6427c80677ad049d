"""The shapes, M x N x K, and the problems that the matmul and linear suites share."""

import jax

from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark import reference
from jaxquant._cli.benchmark.cases import Problem, Setting
from jaxquant._cli.benchmark.operands import Operand

CUBE = (4096, 4096, 4096)
LARGE_CUBE = (8192, 8192, 8192)
_LLAMA_3_8B_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))

WEIGHT_SPREAD = 0.02
ROUNDED_OUTPUT = 0.01
LOSSY = 0.05  # for the tensor cores' narrow accumulator, or activations rounded to 8 bits


def model_shapes(setting: Setting) -> list[Shape]:
    if not setting.gpu:
        return [(m, 512, 512) for m in (1, 16, 128)]
    rows = (1, 16, 64, 128, 512, 4096)
    return [*((m, n, k) for m in rows for n, k in _LLAMA_3_8B_LAYERS), LARGE_CUBE]


def odd_shapes(setting: Setting) -> list[Shape]:
    small: list[Shape] = [(33, 971, 496), (64, 1023, 491)]
    return [(512, 20486, 496), *small] if setting.gpu else small


def product(a: Operand, b: Operand, *bias: Operand, tolerance: float = ROUNDED_OUTPUT) -> Problem:
    out = jax.ShapeDtypeStruct((a.shape[0], b.shape[0]), "bfloat16")
    return Problem((a, b, *bias), out, reference.product_error, tolerance)
