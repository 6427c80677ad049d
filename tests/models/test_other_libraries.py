"""`quantize_params` and `quantize_fn` on models of Linen, Equinox and Keras."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import hlo
from support.checks import assert_same_bits
from support.programs import assert_close, normal

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.only("jax")]

WIDTH, HIDDEN, HEADS, LAYERS = 64, 160, 2, 3
X = normal(2, 5, WIDTH)


def linen_transformer(axis):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.RMSNorm()(x))
            return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(HIDDEN)(nn.RMSNorm()(x)))), None

    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}}
    return nn.scan(nn.remat(Block), length=LAYERS, **options)()


def random_like(shapes):
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(normal(*a.shape, seed=i) / 10 for i, a in enumerate(leaves))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_linen_transformer_reads_its_weights_in_place(on, axis):
    model = linen_transformer(axis)
    shapes = jax.eval_shape(model.init, jax.random.key(0), X, None)
    params, x = on.put((random_like(shapes), X))
    qparams, report = jq.quantize_params(model.apply, params, x, None, scheme="int8")
    assert len(report.converted) == 6
    assert not [path for path in report.left if path.endswith("kernel")]

    compiled = jax.jit(jq.quantize_fn(model.apply)).lower(qparams, x, None).compile()
    assert_close(compiled(qparams, x, None), jax.jit(model.apply)(params, x, None))
    sizes = [layers * WIDTH * n for layers in (1, LAYERS) for n in (WIDTH, HIDDEN)]
    made = [each for each in hlo.results(compiled) if each.opcode not in hlo.VIEWS]
    assert [each for each in made if np.prod(each.shape) in sizes] == []


@pytest.mark.parametrize(("axis", "scheme"), [(0, "fp8-block"), (1, "int8")])
def test_a_scanned_linen_transformer_trains(on, axis, scheme):
    model = linen_transformer(axis)
    params, x = on.put((random_like(jax.eval_shape(model.init, jax.random.key(0), X, None)), X))

    def loss(params):
        return jnp.square(model.apply(params, x, None)[0]).mean()

    def kernels(loss):
        pairs = jax.tree.leaves_with_path(jax.jit(jax.grad(loss))(params))
        return [gradient for path, gradient in pairs if path[-1].key == "kernel"]

    assert_close(kernels(jq.quantize_fn(loss, scheme, backward=scheme)), kernels(loss), "fp8")


def test_an_nnx_model_in_training_keeps_its_dropouts_count_and_its_statistics(on):
    nnx = pytest.importorskip("flax.nnx")

    def two_steps(transform):
        rngs = nnx.Rngs(0)
        norm, dropout = nnx.BatchNorm(40, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        model = nnx.Sequential(nnx.Linear(WIDTH, 40, rngs=rngs), norm, dropout)
        step = nnx.jit(nnx.value_and_grad(transform(lambda model, x: (model(x) ** 2).sum())))
        return [step(model, X)[0] for _ in range(2)], norm.mean[...]

    got = two_steps(lambda loss: jq.quantize_fn(loss, "int8", backward="int8"))
    for found, wanted in zip(got, two_steps(lambda loss: loss), strict=True):
        assert_close(np.array(found), np.array(wanted), "int8")


def test_an_equinox_model_makes_one_product_for_a_batch_and_trains_its_floats(on):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP

        def __call__(self, x):
            return jax.vmap(self.mlp)(x + self.attention(x, x, x))

    key = jax.random.key(0)
    attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)
    model, x = Model(attention, eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, jnp.tanh, key=key)), on.put(X)
    qmodel, report = jq.quantize_params(Model.__call__, model, x[0], scheme="int8")
    assert (len(report.converted), report.share) == (6, 1)

    def loss(call):
        return lambda model, x: jnp.mean(jax.vmap(lambda x: call(model, x))(x) ** 2)

    in_8_bits = loss(jq.quantize_fn(Model.__call__))
    compiled = jax.jit(lambda x: in_8_bits(qmodel, x)).lower(x).compile()
    assert hlo.kernels(compiled) == ["linear"] * 6
    assert "while" not in [result.opcode for result in hlo.results(compiled)]

    got = eqx.filter_jit(eqx.filter_grad(in_8_bits))(qmodel, x)
    exact = eqx.filter_jit(eqx.filter_grad(loss(Model.__call__)))(model, x)
    assert_close(*([layer.bias for layer in each.mlp.layers] for each in (got, exact)))
    in_training = loss(jq.quantize_fn(Model.__call__, "int8", backward="int8"))
    assert_close(eqx.filter_jit(eqx.filter_grad(in_training))(model, x), exact, "fp8")
    floats, _ = eqx.partition(qmodel, eqx.is_inexact_array, is_leaf=lambda a: hasattr(a, "scheme"))
    assert [leaf.ndim for leaf in jax.tree.leaves(floats)] == [1, 1]
    trained = eqx.apply_updates(qmodel, jax.tree.map(jnp.negative, got))
    assert in_8_bits(trained, x) < compiled(x)
    for new, old in zip(trained.mlp.layers, qmodel.mlp.layers, strict=True):
        assert_same_bits(*on.get((new.weight.dequantize(), old.weight.dequantize())))


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_a_keras_model_keeps_its_tokens_apart(on, scheme):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Dense(HIDDEN, "gelu", kernel_initializer="zeros"),
            layers.EinsumDense("btd,dnh->btnh", (5, HEADS, 32), "tanh", kernel_initializer="zeros"),
            layers.EinsumDense("btnh,dnh->btd", (5, WIDTH), kernel_initializer="zeros"),
        ]
    )

    def call(variables, x):
        return model.stateless_call(variables, [], x)[0]

    params, x = on.put((random_like([v.value for v in model.trainable_variables]), X))
    qparams, report = jq.quantize_params(call, params, x, scheme=scheme)
    assert report.share == 1
    run = jax.jit(jq.quantize_fn(call))
    assert_close(run(qparams, x), call(params, x), scheme)
    beside_a_large_one = run(qparams, x.at[0, 0].multiply(1e4))
    assert_same_bits(*on.get((beside_a_large_one[:, 1:], run(qparams, x)[:, 1:])))
