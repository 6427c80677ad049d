"""An 8-bit backward pass under JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq

from support import data, hlo, training
from support.checks import assert_same_bits, relative_error
from support.gradients import gradients
from support.targets import Portable
from support.training import assert_product_of_codes

pytestmark = pytest.mark.only("jax")

INT8 = {"scheme": "int8", "backward": "int8"}
X, W, DY = (data.floats(shape, "float32") for shape in ((3, 50, 72), (3, 40, 72), (3, 50, 40)))
SIZES = np.array([[20, 0, 25], [1, 49, 0], [0, 0, 0]], np.int32)
layer = functools.partial(jq.linear, **INT8)


def assert_gradients(on, got, exact):
    for found, wanted in zip(got, exact, strict=True):
        assert_product_of_codes(on, found, found.astype("float32"), wanted, "int8")


def pull_back(function):
    return lambda dy, *arguments: jax.vjp(function, *arguments)[1](dy)


def test_a_vmap_over_tokens_makes_one_gradient(on):
    mapped = jax.vmap(jax.vmap(layer, (0, None)), (1, None), 1)
    assert_gradients(
        on, gradients(on, mapped, [X, W[0]], DY), training.dense_gradients(X, W[0], DY, "int8")
    )


def test_gated_layers_and_experts_too_make_no_gradient_for_each_token(on):
    def token(x, gate_up, down):
        ids, weights = (x[:2] > 0).astype("int32"), x[2:4]
        gated = jq.gated_linear(x, gate_up[0], **INT8)
        return jnp.concatenate([gated, jq.moe(x, gate_up, down, ids, weights, **INT8)])

    slopes = jax.grad(lambda *a: jax.vmap(token, (0, None, None))(*a).sum(), (1, 2))
    compiled = jax.jit(slopes).lower(*on.put((X[0], W, W[:, :20].mT))).compile()
    assert max(np.prod(result.shape) for result in hlo.results(compiled)) < 50 * 40 * 72


def test_a_vmap_over_weights_and_a_vmap_of_the_gradient(on):
    exact = [training.dense_gradients(*each, "int8") for each in zip(X, W, DY, strict=True)]
    expected = list(map(np.stack, zip(*exact, strict=True)))
    assert_gradients(on, gradients(on, jax.vmap(layer), [X, W], DY), expected)
    assert_gradients(on, on.call(jax.jit(jax.vmap(pull_back(layer))), DY, X, W), expected)

    def dot(x, kernel):
        return jq.dot_general(x, kernel, (((2,), (1,)), ((0,), (0,))), **INT8)

    assert_gradients(on, gradients(on, dot, [X, W.mT], DY), [expected[0], expected[1].mT])


def test_a_vmap_over_routings(on):
    def experts(x, kernels):
        return jax.vmap(lambda x, sizes: jq.ragged_dot(x, kernels, sizes, **INT8))(x, SIZES)

    exact = [training.ragged_gradients(X[i], W, SIZES[i], DY[i], "int8") for i in range(3)]
    dx, dw = zip(*exact, strict=True)
    assert_gradients(
        on, on.call(jax.jit(pull_back(experts)), DY, X, W.mT), [np.stack(dx), sum(dw).mT]
    )


def test_microbatches_in_a_scan_with_checkpoints(on):
    def microbatches(x, w):
        return lax.map(jax.checkpoint(lambda x: layer(x, w)), x)

    dx, dw = zip(
        *(training.dense_gradients(X[i], W[0], DY[i], "int8") for i in range(3)), strict=True
    )
    assert_gradients(on, gradients(on, microbatches, [X, W[0]], DY), [np.stack(dx), sum(dw)])


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_the_forward_pass_saves_codes(on, scheme):
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2, 512, 256), (384, 256)))
    function = functools.partial(jq.linear, scheme=scheme, backward=scheme)
    saved = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], x, w))
    assert sum(each.size * each.dtype.itemsize for each in saved) < 1.04 * (x.size + w.size)


@pytest.mark.parametrize("options", [INT8, {"scheme": "fp8"}])
def test_products_saveable(on, options):
    def block(x, w):
        hidden = jq.gated_linear(x, w[0], **options) @ w[1, :20]
        return jnp.sin(jq.ragged_linear(jnp.sin(hidden), w, SIZES[0], **options)).sum()

    def products(policy):
        function = block if policy is None else jax.checkpoint(block, policy=policy)
        text = str(jax.make_jaxpr(jax.grad(function, (0, 1)))(X[0], W))
        return len(
            re.findall(r"= (dot_general|jaxquant_(linear|scaled|ragged|gated_matmul))", text)
        )

    assert products(jq.products_saveable) == products(None)
    assert products(jax.checkpoint_policies.dots_saveable) == products(None) + 2


def test_a_second_derivative_is_refused_and_never_zero(on):
    x, w = on.put((X[0], W[0]))
    dw = jax.grad(lambda x, w: layer(x, w).sum(), 1)
    with pytest.raises(TypeError, match="no second derivative"):
        jax.grad(lambda x: dw(x, w).sum())(x)


def test_forward_mode_without_backward(on):
    x, w = on.put((X[0], W[0]))
    _, tangent = jax.jvp(functools.partial(jq.linear, scheme="int8"), (x, w), (x, w))
    assert relative_error(on.get(tangent), 2 * X[0] @ W[0].T) < 0.02


def test_export_and_the_jax_numpy_forms(on):
    def both(x, w):
        blocks = {"scheme": "fp8", "backward": "fp8-block"}
        return layer(x, w[0]) + jq.ragged_linear(x, w, SIZES[0], **blocks)

    step, arguments = jax.jit(pull_back(both)), on.put((DY[0], X[0], W))
    expected = on.get(step(*arguments))
    export = jax.export.export(step, platforms=[on.platform], disabled_checks=jq.export_checks())
    for got, wanted in zip(on.get(export(*arguments).call(*arguments)), expected, strict=True):
        assert_same_bits(got, wanted)
    tpu = Portable("cpu")
    with tpu.as_default():
        assert max(map(relative_error, tpu.call(tpu.jit(step), DY[0], X[0], W), expected)) < 1e-3
