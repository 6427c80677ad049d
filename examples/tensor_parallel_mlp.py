"""A gated MLP in 8 bits, sharded over all devices. With no GPU, it simulates eight CPUs."""

import re

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxquant as jq

TOKENS, WIDTH, HIDDEN = 16, 512, 2048

# A weight is [N, K], with a scale for each N. `gate` and `up` are sharded along N and `down` along
# K, so that the hidden activations stay on the device that made them.
SPECS = {
    "gate": (P("model", None), P("model", None)),
    "up": (P("model", None), P("model", None)),
    "down": (P(None, "model"), P(None, None)),
}


@jax.jit
def mlp(x: jax.Array, weights: dict[str, jq.Quantized]) -> jax.Array:
    return jq.linear(jq.gated_linear(x, (weights["gate"], weights["up"])), weights["down"])


def shard(w: jq.Quantized, mesh: jax.sharding.Mesh, specs: tuple[P, P]) -> jq.Quantized:
    values, scale = jax.device_put(
        (w.values, w.scale), tuple(NamedSharding(mesh, s) for s in specs)
    )
    return jq.Quantized(values, scale, group=w.group)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((jax.device_count(),), ("model",), (AxisType.Explicit,))

    x_key, *keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(x_key, (TOKENS, WIDTH), jnp.bfloat16)
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    weights = {
        name: jq.quantize_weight(jax.random.normal(key, shape) / 32, "fp8", contract_axes=0)
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    expected = jax.device_get(mlp(x, weights)).astype("float32")

    sharded = {name: shard(w, mesh, SPECS[name]) for name, w in weights.items()}
    x = jax.device_put(x, NamedSharding(mesh, P()))
    compiled = mlp.lower(x, sharded).compile()
    out = jax.device_get(compiled(x, sharded)).astype("float32")

    print(f"{mesh.size} x {jax.devices()[0].device_kind}")
    print(f"difference from one device: {abs(out - expected).max() / abs(expected).max():.2%}")
    for array, name in re.findall(r"= (\w+\[[\d,]*\])\S* (all-[a-z-]+)\(", compiled.as_text()):
        print(f"{name} of {array}")


if __name__ == "__main__":
    main()
