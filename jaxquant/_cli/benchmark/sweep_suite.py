"""Products, `linear` and gated MLPs at shapes that change with the seed.

There are hundreds of shapes, so torch makes the inputs and checks the results: JAX would compile
several programs for each. Only the MLPs run under `jax.jit`.
"""

import functools
import random
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant._basics.groups import ACTIVATION_BLOCK, WEIGHT_BLOCK, Group
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark.cases import OURS, Case, Contestant, Problem, Setting
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.matmul_suite import SCALED_MM
from jaxquant._cli.benchmark.operands import Codes, Floats, Operand
from jaxquant._cli.benchmark.products import LOSSY, ROUNDED_OUTPUT, WEIGHT_SPREAD
from jaxquant._cli.benchmark.sweep_shapes import BANDS, MODELS, TOY, Model

SUITE = "sweep"
# A case's variant is its model, its layer and one of these kinds, each of which has one peer.
PEERS = {
    "fp8": SCALED_MM,
    "int8": SCALED_MM,
    "fp8-block": SCALED_MM,
    "linear": BFLOAT16,
    "gated": BFLOAT16,
}

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


def _problem(error: Callable[..., Array], tolerance: float, *operands: Operand) -> Problem:
    out = jax.ShapeDtypeStruct((operands[0].shape[0], operands[-1].shape[0]), "bfloat16")
    return Problem(operands, out, error, tolerance, in_torch=True)


def _layer_cases(shape: Shape, layer: str) -> Iterator[Case]:
    from jaxquant._cli.benchmark import torch_peers, torch_reference

    m, n, k = shape

    def contestant(
        name: str, function: Callable[..., Array], a: Operand, b: Operand, tolerance: float
    ) -> Contestant:
        problem = _problem(torch_reference.product_error, tolerance, a, b)
        return Contestant(name, problem, function, "torch")

    def product(
        name: str, function: Callable[..., Array], dtype: str, a_group: Group, b_group: Group
    ) -> Contestant:
        a, b = Codes((m, k), dtype, a_group), Codes((n, k), dtype, b_group, WEIGHT_SPREAD)
        return contestant(name, function, a, b, ROUNDED_OUTPUT)

    cublas = product(SCALED_MM, torch_peers.scaled_mm, "fp8", jq.PER_TENSOR, jq.PER_TENSOR)
    for kind, dtype, a_group, b_group in (
        ("fp8", "fp8", jq.PER_ROW, jq.PER_ROW),
        ("int8", "int8", jq.PER_ROW, jq.PER_ROW),
        ("fp8-block", "fp8", ACTIVATION_BLOCK, WEIGHT_BLOCK),
    ):
        ours = product(OURS, jq.scaled_matmul, dtype, a_group, b_group)
        yield Case(SUITE, shape, f"{layer} {kind}", ours, (cublas,))

    x, floats = Floats((m, k)), Floats((n, k), spread=WEIGHT_SPREAD)
    ours = contestant(OURS, jq.linear, x, Codes((n, k), "fp8", jq.PER_ROW, WEIGHT_SPREAD), LOSSY)
    peer = contestant(BFLOAT16, lambda x, w: x @ w.T, x, floats, ROUNDED_OUTPUT)
    yield Case(SUITE, shape, f"{layer} linear", ours, (peer,))


def _float_mlp(activation: str, x: Array, gate_up: Array, down: Array) -> Array:
    gate, up = jnp.split(jnp.inner(x, gate_up), 2, axis=-1)
    return jnp.inner(_ACTIVATIONS[activation](gate) * up, down)


def _quantized_mlp(activation: str, x: Array, gate_up: jq.Quantized, down: jq.Quantized) -> Array:
    return jq.linear(jq.gated_linear(x, gate_up, activation=activation), down)


def _mlp_case(setting: Setting, model: Model, m: int) -> Case:
    """Its shape is M x H x the model's width."""
    from jaxquant._cli.benchmark import torch_reference

    weights = [model.layers()[name] for name in ("gate-up", "down")]
    x = Floats((m, model.width))
    error = functools.partial(torch_reference.mlp_error, model.activation)
    codes = (Codes(shape, "fp8", jq.PER_ROW, WEIGHT_SPREAD) for shape in weights)
    floats = (Floats(shape, spread=WEIGHT_SPREAD) for shape in weights)
    ours = Contestant(
        OURS,
        _problem(error, 2 * LOSSY, x, *codes),
        functools.partial(_quantized_mlp, model.activation),
    )
    peer = Contestant(
        BFLOAT16,
        _problem(error, 2 * ROUNDED_OUTPUT, x, *floats),
        functools.partial(_float_mlp, model.activation),
        tuned=setting.autotune,
    )
    return Case(SUITE, (m, weights[1][1], model.width), f"{model.label} mlp gated", ours, (peer,))


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.torch:
        return
    generator = random.Random(setting.seed)
    models, bands = (MODELS, BANDS) if setting.gpu else ((TOY,), BANDS[:2])
    for model in models:
        for layer, (n, k) in model.layers().items():
            for band in bands:
                yield from _layer_cases((band.draw(generator), n, k), f"{model.label} {layer}")
        for band in bands:
            yield _mlp_case(setting, model, band.draw(generator))
