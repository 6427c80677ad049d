"""Reinforcement learning with an 8-bit rollout model, which its trainer refreshes at every step.

A small policy learns to answer each token with the next one. The trainer keeps float weights, and
its int8 products have the bits of the rollout's.
"""

import functools

import jax
import jax.numpy as jnp

import jaxquant as jq

VOCABULARY, WIDTH, BATCH, STEPS = 32, 128, 512, 60


def policy(params, prompts):
    x = params["embedding"][prompts]
    x = x + jax.nn.gelu(x @ params["up"]) @ params["down"]
    return jax.nn.log_softmax(x @ params["head"])


# The head stays in float, since int8 would round most of its gradient to zero.
trained_policy = jq.quantize_fn(policy, "int8", backward="int8", skip="head")


def initial_params(key):
    shapes = {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH), "head": (WIDTH, VOCABULARY)}
    keys = iter(jax.random.split(key, 4))
    params = {name: 0.03 * jax.random.normal(next(keys), shape) for name, shape in shapes.items()}
    return params | {"embedding": jax.random.normal(next(keys), (VOCABULARY, WIDTH))}


@jax.jit
def roll_out(qparams, prompts, key):
    answers = jax.random.categorical(key, jq.quantize_fn(policy)(qparams, prompts))
    return answers, (answers == (prompts + 1) % VOCABULARY).astype("float32")


@functools.partial(jax.jit, donate_argnums=0)
def train(params, prompts, answers, rewards):
    def loss(params):
        log_probabilities = trained_policy(params, prompts)
        chosen = jnp.take_along_axis(log_probabilities, answers[:, None], axis=1)[:, 0]
        return -jnp.mean((rewards - rewards.mean()) * chosen)

    return jax.tree.map(lambda param, gradient: param - gradient, params, jax.grad(loss)(params))


# The new codes take the memory of the old.
refresh = jax.jit(jq.requantize, donate_argnums=0)


def main():
    params, prompts = initial_params(jax.random.key(0)), jnp.arange(BATCH) % VOCABULARY
    qparams, report = jq.quantize_params(policy, params, prompts, scheme="int8", skip="head")
    print(report)
    for step in range(STEPS):
        answers, rewards = roll_out(qparams, prompts, jax.random.key(step))
        params = train(params, prompts, answers, rewards)
        qparams = refresh(qparams, params)
        if step in (0, STEPS - 1):
            print(f"step {step}: reward {rewards.mean():.2f}")


if __name__ == "__main__":
    main()
