"""One token through an expert layer on a CPU, beside the speed of memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import machine, reference
from jaxquant._cli.benchmark.cases import OURS, Case, Contestant, Setting, Stopwatch, WrongResult
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.cpu_runner import SETTLING_SECONDS, for_route
from jaxquant._cli.benchmark.cpu_suite import ROUTES, memory_readers
from jaxquant._cli.benchmark.experts_shapes import QWEN3, Layer
from jaxquant._cli.benchmark.jax_batches import one_after_another
from jaxquant._cli.benchmark.operands import SEED, Codes, Floats
from jaxquant._cli.benchmark.products import LOSSY, WEIGHT_SPREAD
from jaxquant._cli.benchmark.results import unless_within

_SEED = np.zeros(SEED.shape, np.uint32)


def _checked_batch(
    route: str,
    function: Callable[..., Array],
    argument_sets: Sequence[Any],
    error: Callable[[Array], Array],
    tolerance: float,
) -> Batch:
    """`error` takes the result of the last call."""
    sets, program = for_route(route, argument_sets), jax.jit(one_after_another(function))

    def run() -> Any:
        if route == "jax":
            return jax.block_until_ready(program(sets))
        return [function(*arguments) for arguments in sets]

    if failure := unless_within(float(error(jnp.from_dlpack(run()[-1]))), tolerance):
        raise WrongResult(failure.reason)
    return Batch(run, len(sets))


def _read(reader: Contestant) -> Batch:
    problem = reader.problem
    codes = jax.jit(problem.operands[0].make)(_SEED)
    error = functools.partial(problem.error, codes=codes)
    return _checked_batch(reader.route, reader.function, [(codes,)], error, problem.tolerance)


def _stack(shape: Shape, scheme: str) -> jq.Quantized:
    """Experts that differ only in their scales. Random codes for each would take a minute."""
    codes = Codes(shape[1:], scheme.removesuffix("-block"), SCHEMES[scheme][1], WEIGHT_SPREAD)
    one = jax.jit(codes.make)(_SEED)
    scales = one.scale * jnp.linspace(0.5, 1.5, shape[0])[:, None, None]
    return jq.Quantized(jnp.broadcast_to(one.values, shape), scales, group=one.group)


@jax.jit
def _exact(x: Array, gate_up: Any, down: Any, ids: Array, weights: Array) -> Array:
    def mlp(expert: Array) -> Array:
        first, second = jax.tree.map(lambda stack: stack[expert], (gate_up, down))
        gate, up = jnp.split(reference.product(x, first), 2, axis=1)
        return reference.product(jax.nn.silu(gate) * up, second)[0]

    return weights @ jax.lax.map(mlp, ids[0])


def _stream(layer: Layer, scheme: str, route: str) -> Batch:
    """A batch uses every expert once, so that none is in a cache when its turn comes again."""
    stacks = [_stack(shape, scheme) for shape in layer.stacks()]
    x, packed = Floats((1, layer.width)).make(_SEED), [jq.pack(stack) for stack in stacks]
    order = np.random.default_rng(0).permutation(layer.experts).astype(np.int32)
    weights = jnp.full((1, layer.top_k), 1 / layer.top_k)
    routings = [(jnp.asarray(ids), weights) for ids in order.reshape(-1, 1, layer.top_k)]
    exact = _exact(x, *stacks, *routings[-1])

    def error(out: Array) -> Array:
        return jnp.linalg.norm(out - exact) / jnp.linalg.norm(exact)

    sets = [(x, *packed, *routing) for routing in routings]
    return _checked_batch(route, jq.moe, sets, error, 2 * LOSSY)


def _stopwatch(name: str, prepare: Callable[..., Batch], *arguments: Any) -> Stopwatch:
    return Stopwatch(name, functools.partial(prepare, *arguments), pause_s=SETTLING_SECONDS)


def cases(suite: str, setting: Setting) -> Iterator[Case]:
    layer, routes = QWEN3, list(ROUTES) if setting.torch else ["jax"]
    streamed = layer.top_k * sum(math.prod(shape[1:]) for shape in layer.stacks())
    shape, traffic = (1, layer.hidden, layer.width), streamed / machine.bytes_past_caches()
    for scheme in SCHEMES:
        # Cases with the same peers are timed together, and so are in memory together.
        readers = tuple(_stopwatch(each.name, _read, each) for each in memory_readers(setting))
        for route in routes:
            ours = _stopwatch(OURS, _stream, layer, scheme, route)
            variant = f"{layer.name} stream {scheme} from {ROUTES[route]}"
            yield Case(suite, shape, variant, ours, readers, traffic)
