"""Trains a small transformer on bytes of text, in floats and then in each 8-bit scheme.

Every run has the same seed and the same batches. The text is Python's language reference, which
comes with Python. `--plot` needs matplotlib.
"""

import argparse
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers

import jaxquant as jq

BYTES, WIDTH, HEADS, LAYERS, LENGTH, BATCH = 256, 128, 4, 2, 64, 16
SCHEMES = "int8", "fp8", "fp8-block"
LAST = 50  # steps, over which losses are compared


def initial_params():
    random = np.random.default_rng(0)

    def normal(*shape, spread=0.05):
        return random.normal(0, spread, shape).astype("float32")

    blocks = {
        "qkv": normal(LAYERS, WIDTH, 3, HEADS, WIDTH // HEADS),
        "out": normal(LAYERS, HEADS, WIDTH // HEADS, WIDTH),
        "up": normal(LAYERS, WIDTH, 4 * WIDTH),
        "down": normal(LAYERS, 4 * WIDTH, WIDTH),
    }
    # With much smaller embeddings, training is so unstable that any rounding moves the loss by 5 %.
    tables = {
        "bytes": normal(BYTES, WIDTH, spread=0.3),
        "places": normal(LENGTH, WIDTH, spread=0.3),
    }
    return tables | {"blocks": blocks, "head": normal(WIDTH, BYTES)}


def block(x, w):
    q, k, v = jnp.einsum("btd,dchk->cbthk", jax.nn.standardize(x), w["qkv"])
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += jnp.einsum("bthk,hkd->btd", attended, w["out"])
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], None


def float_loss(params, batch):
    x = params["bytes"][batch[:, :-1]] + params["places"]
    x, _ = jax.lax.scan(block, x, params["blocks"])
    log_probabilities = jax.nn.log_softmax(jax.nn.standardize(x) @ params["head"])
    return -jnp.take_along_axis(log_probabilities, batch[:, 1:, None], axis=-1).mean()


def train(loss, batches):
    def rate(step):
        return 3e-3 * jnp.minimum((step + 1) / 30, 1.1 - step / len(batches))

    start, update, params_of = optimizers.adam(rate, b2=0.95)

    @jax.jit
    def step(number, state, batch):
        value, gradients = jax.value_and_grad(loss)(params_of(state), batch)
        return update(number, gradients, state), value

    state, losses = start(initial_params()), []
    for number, batch in enumerate(batches):
        state, value = step(number, state, batch)
        losses.append(value)
    return np.array(losses)


def plot(losses, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    smooth = {name: np.convolve(own, np.ones(LAST) / LAST, "valid") for name, own in losses.items()}
    for name, own in smooth.items():
        steps = np.arange(len(own)) + LAST
        left.plot(steps, own, label=name, linewidth=1)
        right.plot(steps, 100 * (own / smooth["float"] - 1), linewidth=1)
    left.set(xlabel="step", ylabel=f"loss, mean of the last {LAST} steps")
    right.set(xlabel="step", ylabel="difference from float, %")
    left.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--skip", nargs="*", default=["head"], help="weights to leave in float")
    parser.add_argument("--plot", metavar="FILE", help="write a picture of the losses")
    arguments = parser.parse_args()

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype("int32")
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(arguments.steps, BATCH, 1))
    batches = text[starts + np.arange(LENGTH + 1)]

    losses = {"float": train(float_loss, batches)}
    exact = losses["float"][-LAST:].mean()
    print(f"{'float':10} {exact:.6f}")
    for scheme in SCHEMES:
        loss = jq.quantize_fn(float_loss, scheme, backward=scheme, skip=arguments.skip)
        losses[scheme] = train(loss, batches)
        found = losses[scheme][-LAST:].mean()
        print(f"{scheme:10} {found:.6f} {found / exact - 1:+.2%}")
    if arguments.plot:
        plot(losses, arguments.plot)


if __name__ == "__main__":
    main()
