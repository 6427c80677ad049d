"""`jaxquant.decoder` in 8 bits, beside the same decoder on XLA's own float products."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._basics.types import FLOATS, Array, Shape
from jaxquant._cli.benchmark.cases import DTYPES, OURS, Case, Contestant, Problem, Setting
from jaxquant._cli.benchmark.operands import SEED, Floats
from jaxquant.decoder import Decoder
from jaxquant.decoder._attention import has_flash_attention
from jaxquant.decoder._config import FINAL_NORM, HEAD_NORMS, Config
from jaxquant.decoder._experts import Experts
from jaxquant.decoder._linear import Linear
from jaxquant.decoder._loading import assemble_block

SUITE = "decoder"
LLAMA_3_8B = Config(128256, 4096, 14336, 32, 32, 8, 128, 8192, rope_theta=500000.0)
SMOLLM2_135M = Config(49152, 576, 1536, 30, 9, 3, 64, 8192, rope_theta=100000.0)

# A case's shape is (sequences, tokens read in one call). Weights take no tokens.
MEMORY: Shape = ()
_GPU_SHAPES: tuple[Shape, ...] = ((1, 1), (32, 1), (1, 4096), MEMORY)


@functools.cache
def _maker(floats: Floats) -> jax.stages.Wrapped:
    return jax.jit(floats.make)


def random_floats(floats: Floats, random: np.random.Generator) -> Array:
    return _maker(floats)(random.integers(2**32, size=SEED.shape, dtype=np.uint32))


@functools.cache
def random_decoder(config: Config, precision: str) -> Decoder:
    """The same weights each time, in a scheme or a float dtype. Floats are left to XLA."""
    random = np.random.default_rng(0)
    is_float = precision in FLOATS
    dtype = precision if is_float else "bfloat16"
    lay_out = (lambda weight: weight) if is_float else jq.pack

    def weight(*shape: int, spread: float) -> Array:
        return random_floats(Floats(shape, spread=spread), random).astype(dtype)

    def linear(name: str) -> Linear:
        n, k = config.linear_shapes()[name]
        floats = weight(n, k, spread=k**-0.5)
        return Linear(floats) if is_float else Linear.quantized(floats, None, precision)

    def experts() -> Experts:
        assert config.routing
        count, hidden, width = config.routing.experts, config.routing.expert_width, config.width
        shapes = (count, width), (count, 2 * hidden, width), (count, width, hidden)
        router, gate_up, down = (weight(*shape, spread=shape[-1] ** -0.5) for shape in shapes)
        floats = Experts(Linear(router), gate_up, down)
        return floats if is_float else floats.quantized(precision)

    def norm(name: str) -> Array:
        return jnp.ones(config.head_dim if name in HEAD_NORMS else config.width, dtype)

    embedding = weight(config.vocabulary, config.width, spread=1)
    head = Linear(lay_out(weight(config.vocabulary, config.width, spread=config.width**-0.5)))
    blocks = (
        assemble_block(config, i, norm, linear, experts, lay_out) for i in range(config.layers)
    )
    flash = has_flash_attention(config, embedding)
    return Decoder(embedding, tuple(blocks), norm(FINAL_NORM), head, config, flash)


def _worst_row_error(found: Array, exact: Array) -> Array:
    return np.max(np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1))


# Rounding in every layer adds up to about half of this. Unrelated results give 1.4.
_PROBLEM = Problem((), None, _worst_row_error, tolerance=0.35)


def contestant(name: str, config: Config, precision: str) -> Contestant:
    return Contestant(name, _PROBLEM, functools.partial(random_decoder, config, precision))


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.gpu:
        floats = tuple(contestant("float", SMOLLM2_135M, d) for d in ("float32", "bfloat16"))
        ours = contestant(OURS, SMOLLM2_135M, "int8")
        yield Case(SUITE, (1, 1), "decode int8", ours, floats)
        return
    peer = contestant("bfloat16", LLAMA_3_8B, "bfloat16")
    for shape in _GPU_SHAPES:
        task = "megabytes" if shape == MEMORY else "decode" if shape[1] == 1 else "prefill"
        for dtype in DTYPES:
            ours = contestant(OURS, LLAMA_3_8B, dtype)
            yield Case(SUITE, shape, f"{task} {dtype}", ours, (peer,))
