"""A model-sized layer in 8 bits: its error against float32, and its speed against bfloat16."""

import statistics
import time

import jax
import jax.numpy as jnp

import jaxquant as jq

WIDTH = 4096
ON_GPU = jax.default_backend() == "gpu"
TOKENS = 4096 if ON_GPU else 16
CALLS = 50 if ON_GPU else 1  # enough for a GPU's queue to hide the time that Python takes
ROUNDS = 7


@jax.jit
def quantized_layer(x: jax.Array, w: jq.Quantized) -> jax.Array:
    return jq.linear(x, w)  # quantises each token of x, and multiplies in 8 bits


@jax.jit
def bfloat16_layer(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def seconds_per_call(layer: jax.stages.Wrapped, x: jax.Array, w: object) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        y = layer(x, w)
    y.block_until_ready()
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    x_key, kernel_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(x_key, (TOKENS, WIDTH)).astype(jnp.bfloat16)
    kernel = jax.random.normal(kernel_key, (WIDTH, WIDTH)) / WIDTH**0.5  # [in, out], as in Flax
    exact = jnp.matmul(x.astype(jnp.float32), kernel, precision="highest")

    layers = {
        "bfloat16": (bfloat16_layer, kernel.astype(jnp.bfloat16)),
        "int8": (quantized_layer, jq.quantize_weight(kernel, "int8", contract_axes=0)),
        "fp8": (quantized_layer, jq.quantize_weight(kernel, "fp8", contract_axes=0)),
    }
    errors = {
        name: float(jnp.linalg.norm(layer(x, w) - exact) / jnp.linalg.norm(exact))
        for name, (layer, w) in layers.items()
    }
    # The layers take turns, so that a chip that slows as it warms up slows them all.
    rounds = [
        {name: seconds_per_call(layer, x, w) for name, (layer, w) in layers.items()}
        for _ in range(ROUNDS)
    ]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in layers}

    print(f"{TOKENS} tokens through a {WIDTH} x {WIDTH} layer, on {jax.devices()[0].device_kind}")
    print(f"{'':<10}{'error against float32':>22}{'time':>14}{'speed against bfloat16':>25}")
    for name in layers:
        speed = seconds["bfloat16"] / seconds[name]
        print(f"{name:<10}{errors[name]:>22.2%}{seconds[name] * 1e3:>11.3f} ms{speed:>24.2f}x")


if __name__ == "__main__":
    main()
