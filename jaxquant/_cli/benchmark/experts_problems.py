"""The inputs and checks of the experts suite, and its limit. They need torch."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import torch_peers, torch_reference
from jaxquant._cli.benchmark.cases import Bound, Contestant, Problem, Setting
from jaxquant._cli.benchmark.experts_shapes import Layer
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.matmul_suite import SCALED_MM
from jaxquant._cli.benchmark.operands import Codes, Fixed, Floats, Operand
from jaxquant._cli.benchmark.products import LARGE_CUBE, LOSSY, ROUNDED_OUTPUT, WEIGHT_SPREAD
from jaxquant._cli.benchmark.quantize_suite import copies_of


def _problem(error: Callable[..., Array], tolerance: float, *operands: Operand) -> Problem:
    return Problem(operands, None, error, tolerance, in_torch=True)


def _used_weights(ids: np.ndarray, stacks: Sequence[Shape]) -> int:
    return len(np.unique(ids)) * sum(n * k for _, n, k in stacks)


class Limit(NamedTuple):
    """The time to stream the used experts' codes, or to do the operations, whichever is longer."""

    copies: tuple[Contestant, ...]
    copied_bytes: int  # read and written
    product: Contestant
    multiplications: int

    @classmethod
    def of(cls, setting: Setting) -> "Limit":
        copied, cube = ((16384, 8192), LARGE_CUBE) if setting.gpu else ((256, 1024), (128,) * 3)
        a, b = (Codes(cube[:2], "fp8", jq.PER_TENSOR, spread) for spread in (1, WEIGHT_SPREAD))
        problem = _problem(torch_reference.product_error, ROUNDED_OUTPUT, a, b)
        product = Contestant(SCALED_MM, problem, torch_peers.scaled_mm, "torch")
        return cls(copies_of(copied, setting), 2 * Floats(copied).nbytes, product, math.prod(cube))

    def bounds(self, ids: np.ndarray, *stacks: Shape) -> tuple[Bound, Bound]:
        multiplications = ids.size * sum(n * k for _, n, k in stacks)
        return (
            Bound(self.copies, _used_weights(ids, stacks) / self.copied_bytes),
            Bound((self.product,), multiplications / self.multiplications),
        )


def _stack(shape: Shape, scheme: str) -> Operand:
    if scheme == BFLOAT16:
        return Floats(shape, spread=WEIGHT_SPREAD)
    return Codes(shape, "fp8", SCHEMES[scheme][1], WEIGHT_SPREAD)


def _reading(problem: Problem, ids: np.ndarray, stacks: Sequence[Shape], scheme: str) -> Problem:
    """Each call of a batch has weights of its own, so a batch is as long as the used ones ask."""
    return problem._replace(bytes_read=_used_weights(ids, stacks) * (1 + (scheme == BFLOAT16)))


def layer_problem(layer: Layer, ids: np.ndarray, scheme: str) -> Problem:
    """The operands are those of `moe`. `scheme` may be `BFLOAT16`."""
    x, stacks = Floats((len(ids), layer.width)), [_stack(s, scheme) for s in layer.stacks()]
    weights = Floats(ids.shape, 1 / layer.top_k, 0.2 / layer.top_k, "float32")
    tolerance = 2 * (ROUNDED_OUTPUT if scheme == BFLOAT16 else LOSSY)
    problem = _problem(torch_reference.moe_error, tolerance, x, *stacks, Fixed(ids), weights)
    return _reading(problem, ids, layer.stacks(), scheme)


def ragged_problem(stack: Shape, ids: np.ndarray, scheme: str) -> Problem:
    """The operands are those of `ragged_linear`, with `x` in the weight's dtype."""
    experts, _, k = stack
    x = Floats((ids.size, k)) if scheme == BFLOAT16 else Codes((ids.size, k), scheme, jq.PER_ROW)
    sizes = Fixed(np.bincount(ids.ravel(), minlength=experts).astype(np.int32))
    w = _stack(stack, scheme)
    problem = _problem(torch_reference.ragged_error, ROUNDED_OUTPUT, x, w, sizes)
    return _reading(problem, ids, [stack], scheme)


def ragged_dot_problem(layer: Layer, ids: np.ndarray) -> Problem:
    """`layer_problem` in bfloat16, with the weights as `lax.ragged_dot` takes them: `[E, K, N]`."""

    def error(out: Array, x: Array, gate_up: Array, down: Array, *routing: Array) -> Array:
        return torch_reference.moe_error(out, x, gate_up.mT, down.mT, *routing)

    problem = layer_problem(layer, ids, BFLOAT16)
    x, _, _, *routing = problem.operands
    stacks = (_stack((experts, k, n), BFLOAT16) for experts, n, k in layer.stacks())
    return _problem(error, problem.tolerance, x, *stacks, *routing)


def ragged_dot_layer(x: Array, gate_up: Array, down: Array, ids: Array, weights: Array) -> Array:
    order, sizes = ids.ravel().argsort(), jnp.bincount(ids.ravel(), length=len(down))
    gate, up = jnp.split(jax.lax.ragged_dot(x[order // ids.shape[1]], gate_up, sizes), 2, axis=1)
    terms = jax.lax.ragged_dot(jax.nn.silu(gate) * up, down, sizes)
    terms = terms[order.argsort()].reshape(*ids.shape, -1)
    return (terms * weights[..., None]).sum(1).astype(x.dtype)
