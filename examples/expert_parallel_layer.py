"""A mixture of experts in 8 bits, cut over all devices. With no GPU, it simulates eight CPUs."""

import re

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxquant as jq

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP_K = 32, 256, 128, 16, 2


def route(x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, ids = jax.lax.top_k(x @ router, TOP_K)
    return ids, jax.nn.softmax(logits)


@jax.jit
def layer(x: jax.Array, router: jax.Array, gate_up: jq.Quantized, down: jq.Quantized) -> jax.Array:
    """The same on one device and on many. Every device has all the tokens and some experts."""
    return jq.moe(x, gate_up, down, *route(x, router))


@jax.jit
@jax.shard_map(in_specs=(P("expert"), P(), P("expert"), P("expert")), out_specs=P("expert"))
def by_hand(
    x: jax.Array, router: jax.Array, gate_up: jq.Quantized, down: jq.Quantized
) -> jax.Array:
    """Each device also has tokens of its own. It sends them to all, and gets their sums back."""
    x = jax.lax.all_gather(x, "expert", tiled=True)
    first = jax.lax.axis_index("expert") * down.shape[0]  # other devices' experts add nothing here
    part = jq.moe(x, gate_up, down, *route(x, router), first_expert=first)
    return jax.lax.psum_scatter(part.astype(jnp.float32), "expert", tiled=True).astype(x.dtype)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((jax.device_count(),), ("expert",), (AxisType.Explicit,))

    keys = iter(jax.random.split(jax.random.key(0), 4))
    x = jax.random.normal(next(keys), (TOKENS, WIDTH), jnp.bfloat16)
    router = jax.random.normal(next(keys), (WIDTH, EXPERTS)) / 16
    shapes = (EXPERTS, WIDTH, 2 * HIDDEN), (EXPERTS, HIDDEN, WIDTH)  # [experts, in, out]
    kernels = (jax.random.normal(next(keys), shape) / 16 for shape in shapes)
    experts = [jq.quantize_weight(each, "fp8", contract_axes=1, batch_axes=0) for each in kernels]
    expected = jax.device_get(layer(x, router, *experts)).astype("float32")

    print(f"{mesh.size} x {jax.devices()[0].device_kind}")
    router = jax.device_put(router, NamedSharding(mesh, P()))
    experts = jax.device_put(experts, NamedSharding(mesh, P("expert")))  # codes and scales alike
    for function, spec in ((layer, P()), (by_hand, P("expert"))):
        arguments = jax.device_put(x, NamedSharding(mesh, spec)), router, *experts
        with jax.set_mesh(mesh):
            compiled = function.lower(*arguments).compile()
        out = jax.device_get(compiled(*arguments)).astype("float32")
        difference = abs(out - expected).max() / abs(expected).max()
        print(f"{function.__name__}: {difference:.2%} from one device")
        pattern = r"= (\w+\[[\d,]*\])\S* (all-[a-z-]+|reduce-scatter)\("
        for array, name in re.findall(pattern, compiled.as_text()):
            print(f"    {name} of {array}")


if __name__ == "__main__":
    main()
