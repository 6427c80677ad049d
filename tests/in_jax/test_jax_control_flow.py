"""Loops, branches, donation and JAX's strict modes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq

from support import data, hlo, model
from support.checks import assert_same_bits

pytestmark = pytest.mark.only("jax")

LAYERS, WIDTH = 3, 144


def make_stack(on, scheme):
    kernels = on.put(data.floats((LAYERS, WIDTH, WIDTH)) / np.float32(20))
    return jax.vmap(lambda kernel: jq.quantize_weight(kernel, scheme, contract_axes=0))(kernels)


def layer_by_layer(x, stack):
    for layer in range(LAYERS):
        x = jq.linear(x, jax.tree.map(lambda leaf, layer=layer: leaf[layer], stack))
    return x


def scan_by_index(x, stack):
    return lax.scan(lambda x, i: (jq.linear(x, stack, index=i), None), x, jnp.arange(LAYERS))[0]


def scan_by_slices(x, stack):
    return lax.scan(lambda x, w: (jq.linear(x, w), None), x, stack)[0]


def while_loop(x, stack):
    def step(carry):
        return carry[0] + 1, jq.linear(carry[1], stack, index=carry[0])

    return lax.while_loop(lambda carry: carry[0] < LAYERS, step, (0, x))[1]


def cond(x, stack):
    return lax.cond(jnp.isfinite(x).all(), layer_by_layer, lambda x, _: x, x, stack)


@pytest.mark.parametrize(
    "form", [scan_by_index, scan_by_slices, while_loop, cond, jax.checkpoint(layer_by_layer)]
)
def test_each_form_gives_the_layers_in_turn(on, form):
    x, stack = on.put(data.floats((5, WIDTH))), make_stack(on, "fp8-block")
    assert_same_bits(on.get(jax.jit(form)(x, stack)), on.get(layer_by_layer(x, stack)))


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_scan_with_index_copies_no_weight(on, scheme):
    x, stack = on.put(data.floats((5, WIDTH))), make_stack(on, scheme)
    by_index, by_slices = (
        jax.jit(form).lower(x, stack).compile() for form in (scan_by_index, scan_by_slices)
    )
    assert hlo.copies_of(by_index, (WIDTH, WIDTH)) == []
    assert hlo.copies_of(by_slices, (WIDTH, WIDTH)) != []


def test_donation(on):
    x, stack = data.floats((5, WIDTH)), make_stack(on, "int8")

    def step(x, stack):
        return jq.linear(x, stack, index=1), stack

    expected = on.get(step(on.put(x), stack))[0]
    donated = jnp.array(x)
    out, kept = jax.jit(step, donate_argnums=(0, 1))(donated, stack)
    assert donated.is_deleted()
    assert stack.values.is_deleted()
    assert_same_bits(on.get(out), expected)
    assert_same_bits(on.get(step(on.put(x), kept)[0]), expected)


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def transformed(inputs):
    """Every operation under `vmap`, and both gradients."""

    def loss(x, kernel, bias):
        out = jq.dot_general(x, kernel, (((1,), (0,)), ((), ())))
        w = jq.quantize_weight(inputs["kernel"], "int8", contract_axes=1)
        return jq.linear(out, w, bias, out_dtype="float32").sum()

    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), inputs)
    gradients = jax.grad(loss, (0, 1, 2))(inputs["x"], inputs["kernel"], inputs["norm"])
    trained = jax.grad(model.train)(inputs["kernel"], inputs["stack"])
    return [*jax.vmap(lambda inputs: model.run(**inputs))(batch), *gradients, trained]


@pytest.mark.parametrize("platform", [None, "tpu"])
def test_strict_promotion_and_64_bit_mode(on, platform):
    inputs = on.put(model.inputs())
    expected = None if platform else on.get(jax.jit(transformed)(inputs))
    with strict(), jax.enable_x64(True):
        traced = jax.jit(transformed).trace(inputs)
        if platform:
            assert "f64" not in traced.lower(lowering_platforms=(platform,)).as_text()
        else:
            for got, wanted in zip(on.get(traced.lower().compile()(inputs)), expected, strict=True):
                assert_same_bits(got, wanted)
