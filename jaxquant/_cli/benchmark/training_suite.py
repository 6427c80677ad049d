"""Forward and backward passes, quantisation included.

A case's shape is M x N x K, and its variant is one of these and a scheme:

    dense    `linear`, beside bfloat16 and Flax's fp8
    odd      the same, for a number of tokens that the seed draws and that 128 does not divide
    ragged   `ragged_linear` on a model's experts, beside torch's bfloat16 `_grouped_mm`
    blocks   four of Llama-3-8B's blocks through `quantize_fn`; the shape is sequences x tokens
"""

import dataclasses
import functools
import importlib.util
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import experts_shapes, transformer
from jaxquant._cli.benchmark.cases import OURS, Case, Setting, Stopwatch
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.experts_suite import GROUPED_MM
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.operands import SEED, Floats
from jaxquant._cli.benchmark.reference import UNTUNED
from jaxquant._cli.benchmark.results import check_within

SUITE = "training"
FLAX = "Flax fp8"
SHAPES = (8192, 4096, 4096), (16384, 14336, 4096), (16384, 4096, 14336)

_CALLS = 2  # in a batch
# Of one product; Flax rounds `dy` to E5M2. Unrelated results give 1.4.
_TOLERANCE, _TOLERANCE_OF_BLOCKS = 0.1, 0.5


def _contestant(name: str, prepare: Callable[..., Batch], *arguments: Any) -> Stopwatch:
    return Stopwatch(name, functools.partial(prepare, *arguments), wall_clock=False)


_make = jax.jit(Floats.make, static_argnums=0)


def _operands(m: int, weight: Shape) -> list[Array]:
    """`dy`, `x` and `w`."""
    shapes = (m, weight[-2]), (m, weight[-1]), weight
    seeds = np.random.default_rng(0).integers(2**32, size=(3, *SEED.shape), dtype=np.uint32)
    return [_make(Floats(shape), seed) for shape, seed in zip(shapes, seeds, strict=True)]


def _step(layer: Callable[..., Array], tuned: bool) -> Callable[..., tuple[Any, ...]]:
    def step(dy: Array, *arguments: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(layer, *arguments)
        return out, *pull_back(dy)

    return jax.jit(step, compiler_options=None if tuned else UNTUNED)


def _error(found: Any, exact: Any) -> Array:
    def of_leaf(got: Array, wanted: Array) -> Array:
        wanted = wanted.astype("float32")
        return jnp.linalg.norm(got - wanted) / jnp.linalg.norm(wanted)

    return jnp.stack(jax.tree.leaves(jax.tree.map(of_leaf, found, exact))).max()


@functools.partial(jax.jit, compiler_options=UNTUNED)
def _layer_error(results: Sequence[Array], dy: Array, x: Array, w: Array) -> Array:
    """On a corner of each of the result, `dx` and `dw`."""
    exact = [x[:BLOCK] @ w.T, dy[:BLOCK] @ w, dy[:, :BLOCK].T @ x]
    return _error([each[:BLOCK] for each in results], exact)


def _check_layer(results: Sequence[Array], dy: Array, x: Array, w: Array) -> None:
    check_within(_layer_error(results[:3], dy, x, w), _TOLERANCE)


def _check_first_expert(results: Sequence[Array], rows: int, dy: Array, x: Array, w: Array) -> None:
    out, dx, dw = results
    _check_layer((out[:rows], dx[:rows], dw[0]), dy[:rows], x[:rows], w[0])


def _batch(step: Callable[..., Any], *arguments: Any) -> Batch:
    def run() -> list[Any]:
        for _ in range(_CALLS):
            results = step(*arguments)  # only the last are kept, as they take gigabytes
        return [jax.block_until_ready(results)]

    return Batch(run, _CALLS)


def _dense_batch(shape: Shape, layer: Callable[..., Array], tuned: bool) -> Batch:
    operands, step = _operands(shape[0], shape[1:]), _step(layer, tuned)
    _check_layer(step(*operands), *operands)
    return _batch(step, *operands)


def _flax_batch(shape: Shape, tuned: bool) -> Batch:
    """Delayed scaling, with one scale for each tensor. Its state is updated as a gradient."""
    from flax import linen

    product, numbers = linen.Fp8DirectDotGeneralOp(), (((1,), (1,)), ((), ()))
    dy, x, w = _operands(shape[0], shape[1:])
    state = jax.jit(lambda: product.init(jax.random.key(0), x[:16], w[:16], numbers))()
    step = _step(lambda x, w, state: product.apply(state, x, w, numbers), tuned)
    _check_layer(step(dy, x, w, state), dy, x, w)
    return _batch(step, dy, x, w, state)


def _dense_cases(shape: Shape, part: str, tuned: bool) -> Iterator[Case]:
    peers = [_contestant(BFLOAT16, _dense_batch, shape, jnp.inner, tuned)]
    if importlib.util.find_spec("flax"):
        peers.append(_contestant(FLAX, _flax_batch, shape, tuned))
    for scheme in SCHEMES:
        layer = functools.partial(jq.linear, scheme=scheme, backward=scheme)
        ours = _contestant(OURS, _dense_batch, shape, layer, tuned)
        yield Case(SUITE, shape, f"{part} {scheme}", ours, tuple(peers))


def _ragged_batch(stack: Shape, sizes: np.ndarray) -> Batch:
    operands = _operands(int(sizes.sum()), stack)
    step = _step(
        lambda x, w: jq.ragged_linear(x, w, sizes, scheme="fp8", backward="fp8"), tuned=False
    )
    _check_first_expert(step(*operands), sizes[0], *operands)
    return _batch(step, *operands)


def _grouped_mm_batch(stack: Shape, sizes: np.ndarray) -> Batch:
    import torch

    from jaxquant._cli.benchmark import torch_exchange, torch_peers

    operands = jax.block_until_ready(_operands(int(sizes.sum()), stack))
    dy, x, w = torch_exchange.to_torch(operands)
    ends = torch.tensor(sizes.cumsum(), dtype=torch.int32, device=x.device)
    leaves = x.requires_grad_(), w.requires_grad_()

    def run() -> list[Any]:
        for _ in range(_CALLS):
            out = torch_peers.grouped_mm(*leaves, ends)
            results = [out.detach(), *torch.autograd.grad(out, leaves, dy)]
        if x.is_cuda:
            torch.cuda.synchronize()
        return results

    found = torch_exchange.to_jax([each.contiguous() for each in run()])
    _check_first_expert(found, sizes[0], *operands)
    return Batch(run, _CALLS)


def _ragged_cases(layer: experts_shapes.Layer, tokens: int, setting: Setting) -> Iterator[Case]:
    ids = experts_shapes.route(layer, tokens, setting.seed)
    sizes = np.bincount(ids.ravel(), minlength=layer.experts).astype(np.int32)
    for stack in layer.stacks():
        ours = _contestant(OURS, _ragged_batch, stack, sizes)
        peer = _contestant(GROUPED_MM, _grouped_mm_batch, stack, sizes)
        variant = f"{layer.name} ragged fp8"
        yield Case(SUITE, (ids.size, *stack[1:]), variant, ours, (peer,) if setting.torch else ())


def _blocks_batch(
    model: transformer.Transformer, tokens: Shape, in_8_bits: bool, tuned: bool
) -> Batch:
    seeds = np.arange(8, dtype=np.uint32).reshape(2, *SEED.shape)
    dy, x = (Floats((*tokens, model.width)).make(seed) for seed in seeds)
    arguments, step = (dy, model.random_params(), x), _step(model, tuned)
    if in_8_bits:
        exact, step = step(*arguments), _step(jq.quantize_fn(model, "fp8", backward="fp8"), tuned)
        check_within(jax.jit(_error)(step(*arguments), exact), _TOLERANCE_OF_BLOCKS)
    return _batch(step, *arguments)


def cases(setting: Setting) -> Iterator[Case]:
    shapes = SHAPES if setting.gpu else ((256, 256, 384),)
    generator = random.Random(setting.seed)
    for shape in shapes:
        yield from _dense_cases(shape, "dense", setting.autotune)
    # Rows of codes are copied to be aligned unless 16 divides the tokens, so both kinds are timed.
    for (m, n, k), step in zip(shapes, (1, 16, 8), strict=False):
        fewer = step * generator.randrange(1, BLOCK // step, 2)
        yield from _dense_cases((m - fewer, n, k), "odd", setting.autotune)
    layers = (
        (experts_shapes.MIXTRAL, experts_shapes.QWEN3) if setting.gpu else (experts_shapes.TOY,)
    )
    for layer in layers:
        yield from _ragged_cases(layer, 8192 if setting.gpu else 128, setting)

    model = (
        dataclasses.replace(transformer.LLAMA_3_8B, layers=4) if setting.gpu else transformer.TOY
    )
    tokens = (4, 2048) if setting.gpu else (2, 32)
    ours, peer = (
        _contestant(name, _blocks_batch, model, tokens, name == OURS, setting.autotune)
        for name in (OURS, BFLOAT16)
    )
    yield Case(SUITE, tokens, "blocks fp8", ours, (peer,))
