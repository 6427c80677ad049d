"""What surrounds the kernels, by the wall clock: launches, torch's eager calls, and compilation."""

import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import reference
from jaxquant._cli.benchmark.cases import DTYPES, OURS, Case, Setting, Stopwatch
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.operands import Codes, Floats, Operand
from jaxquant._cli.benchmark.results import check_within

NUMPY = "jax.numpy"

# Each fp8 layer adds 3 %, so that 100 of them stray by 30 %. Unrelated rows differ by 140 %.
_CHAIN_TOLERANCE = 0.5
_CHAINS_PER_BATCH = 4

Layer = Callable[[Array, Any], Array]


def _seeds(*count: int) -> Array:
    return np.random.default_rng(len(count)).integers(2**32, size=(*count, 4), dtype=np.uint32)


def _unrolled(layer: Layer, x: Array, weights: list[Any]) -> Array:
    return functools.reduce(layer, weights, x)


def _scan_by_slices(layer: Layer, x: Array, stack: Any) -> Array:
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


def _scan_by_index(x: Array, stack: jq.Quantized) -> Array:
    layers = jnp.arange(stack.shape[0])
    return lax.scan(lambda x, index: (jq.linear(x, stack, index=index), None), x, layers)[0]


def _numpy_linear(dtype: str, x: Array, w: jq.Quantized) -> Array:
    a = jq.Quantized(*reference.quantize(x.astype("float32"), dtype, jq.PER_ROW))
    return reference.scaled_matmul(a, w, 0.0)


@functools.partial(jax.jit, compiler_options=reference.UNTUNED)
def _chain_error(out: Array, x: Array, stack: Any) -> Array:
    exact = _scan_by_slices(reference.product, x.astype("float32"), stack)
    return jnp.linalg.norm(out - exact) / jnp.linalg.norm(exact)


@functools.partial(jax.jit, static_argnums=0)
def _make_stack(weight: Operand, seeds: Array) -> Any:
    return lax.map(weight.make, seeds)


@jax.jit
def _layer_of(stack: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], stack)


def _chain_batch(
    chain: Layer, x_recipe: Floats, weight: Operand, layers: int, stacked: bool
) -> Batch:
    x, stack = x_recipe.make(_seeds()), _make_stack(weight, _seeds(layers))
    weights = stack if stacked else [_layer_of(stack, index) for index in range(layers)]
    compiled = jax.jit(chain)
    check_within(_chain_error(compiled(x, weights), x, stack), _CHAIN_TOLERANCE)

    def run() -> Any:
        return jax.block_until_ready([compiled(x, weights) for _ in range(_CHAINS_PER_BATCH)])

    return Batch(run, _CHAINS_PER_BATCH * layers)


def _compile_batch(layer: Layer, x: Floats, weight: Operand, layers: int) -> Batch:
    x_spec, w_spec = (jax.eval_shape(operand.make, _seeds()) for operand in (x, weight))

    def run() -> Any:
        def chain(x: Array, weights: list[Any]) -> Array:
            return _unrolled(layer, x, weights)

        chain.__name__ = f"chain_{uuid.uuid4().hex}"  # which no compilation cache has seen
        return [jax.jit(chain).lower(x_spec, [w_spec] * layers).compile()]

    return Batch(run, layers)


def cases(setting: Setting) -> Iterator[Case]:
    shape: Shape = (16, 4096, 4096) if setting.gpu else (16, 256, 256)
    layers = 100 if setting.gpu else 4
    x, spread = Floats((shape[0], shape[2])), shape[2] ** -0.5

    def chain(name: str, function: Layer, weight: Operand, stacked: bool) -> Stopwatch:
        return Stopwatch(name, lambda: _chain_batch(function, x, weight, layers, stacked))

    def compiling(name: str, layer: Layer, weight: Operand) -> Stopwatch:
        return Stopwatch(name, lambda: _compile_batch(layer, x, weight, layers), rounds=3)

    if setting.torch:
        from jaxquant._cli.benchmark import eager_cases

        yield from eager_cases.cases(setting.gpu)
    codes = {dtype: Codes(shape[1:], dtype, jq.PER_ROW, spread) for dtype in DTYPES}
    for form, ours, theirs in (
        ("unrolled", functools.partial(_unrolled, jq.linear), _unrolled),
        ("scan", _scan_by_index, _scan_by_slices),
    ):
        floats, stacked = Floats(shape[1:], spread=spread), form == "scan"
        peer = chain(BFLOAT16, functools.partial(theirs, jnp.inner), floats, stacked)
        for dtype, weight in codes.items():
            first = chain(OURS, ours, weight, stacked)
            yield Case("overhead", shape, f"{dtype} {form}", first, (peer,))
    for dtype, weight in codes.items():
        first = compiling(OURS, jq.linear, weight)
        peer = compiling(NUMPY, functools.partial(_numpy_linear, dtype), weight)
        yield Case("overhead", shape, f"{dtype} compile", first, (peer,))
