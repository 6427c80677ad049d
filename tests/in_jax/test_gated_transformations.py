"""`gated_linear` under JAX's transformations. `support.model` takes it through the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxquant as jq

from support import data
from support.checks import assert_same_bits, case, relative_error
from support.meshes import has_spec, make_mesh, run, shard
from support.targets import JaxTarget

M, H, K = 16, 512, 512
CPU = JaxTarget("cpu")
gated32 = functools.partial(jq.gated_linear, out_dtype="float32")


@pytest.fixture(params=["auto", "explicit"])
def mesh(request):
    with CPU.as_default():
        yield make_mesh(request.param)


def weight(scheme, n=H, k=K, seed=0):
    return jq.quantize_weight(data.floats((n, k), seed=seed) / 32, scheme, contract_axes=1)


def pair_layer(scheme):
    biases = data.floats((H,)), data.floats((H,), seed=1)
    return data.floats((M, K), "float32"), (weight(scheme), weight(scheme, seed=1)), biases


def assert_close(got, expected, limit=1e-5):
    for array, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert relative_error(np.asarray(array), np.asarray(wanted, np.float64)) < limit


@pytest.mark.only("jax")
def test_a_scan_reads_each_layer_in_place_with_one_call(on):
    x, stack = on.put((data.floats((3, 64)), data.operand((4, 128, 64), "int8")))

    def scanned(x, stack):
        def layer(x, index):
            return jq.gated_linear(x, stack, index=index), None

        return jax.lax.scan(layer, x, jnp.arange(4))[0]

    expected = functools.reduce(lambda x, i: jq.gated_linear(x, stack, index=i), range(4), x)
    assert_same_bits(on.get(jax.jit(scanned)(x, stack)), on.get(expected))
    text = jax.jit(scanned).lower(x, stack).as_text()
    assert text.count("@jaxquant_") == text.count("@jaxquant_gated_matmul_v1") == 1


@pytest.mark.only("jax")
@pytest.mark.parametrize("kind", ["rows", "packed", "float"])
def test_vmap_over_any_part_of_a_pair(on, kind):
    def example(seed):
        gate, up = (on.put(data.operand((2, 24, 40), "int8", seed=seed + i)) for i in (0, 9))
        lay_out = {"rows": lambda w: w, "packed": jq.pack, "float": lambda w: w.values / 64}[kind]
        x, bias = on.put((data.summable((3, 40), seed=seed), data.summable((24,), seed=seed)))
        index = on.put(np.array(seed, np.int32))
        return {"x": x, "gate": lay_out(gate), "up": lay_out(up), "bias": bias, "index": index}

    def function(x, gate, up, bias, index):
        return jq.gated_linear(x, (gate, up), (None, bias), index=index)

    examples = [example(seed) for seed in range(2)]
    for names in (["x"], ["gate"], ["up", "index"], ["gate", "up"], ["bias"], list(examples[0])):
        own = [{name: each[name] for name in names} for each in examples]
        batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *own)
        got = jax.jit(jax.vmap(lambda own: function(**examples[0] | own)))(batch)
        expected = np.stack([on.get(function(**examples[0] | each)) for each in own])
        with case(names):
            assert_same_bits(on.get(got), expected)


@pytest.mark.only("jax")
@pytest.mark.parametrize("as_pair", [False, True])
def test_derivatives_of_every_order_through_scan_and_vmap(on, as_pair):
    stack = on.put(data.operand((2, 32, 16), "int8"))
    w = tuple(jax.tree.map(lambda a, i=i: a[:, i : i + 16], stack) for i in (0, 16))
    x = on.put(data.floats((2, 3, 16), "float32"))

    def fused(x, index):
        return jq.gated_linear(x, w if as_pair else stack, index=index)

    def apart(x, index):
        gate, up = jnp.split(jq.linear(x, stack, index=index), 2, axis=-1)
        return jax.nn.silu(gate) * up

    def derivatives(layer, x):
        def loss(x):
            out = jax.lax.scan(lambda x, i: (jax.checkpoint(layer)(x, i), None), x, jnp.arange(2))
            return (out[0] ** 2).sum()

        first = jax.vmap(jax.grad(loss))
        second = jax.grad(lambda x: (first(x) ** 2).sum())
        return first(x), second(x), jax.jvp(loss, [x], [x])[1]

    with jax.default_matmul_precision("highest"):
        got, expected = (jax.jit(derivatives, static_argnums=0)(f, x) for f in (fused, apart))
    assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_the_lowering_for_other_platforms(activation):
    def function(x, w, bias, pair, packed):
        options = {"activation": activation}
        return [
            jq.gated_linear(x, w, bias, **options),
            jq.gated_linear(x, pair, (bias[:64], None), symmetric=False, **options),
            jq.gated_linear(x, packed, out_dtype="float16", **options),
            jq.gated_linear(x, w, out_dtype="float32", **options),
        ]

    with CPU.as_default():
        w, pair = weight("int8", 128, 40), [weight("int8", 64, 40, seed) for seed in (1, 2)]
        arguments = data.floats((5, 40)), w, data.floats((128,)), pair, jq.pack(w)
        anywhere = [jax.export.DisabledSafetyCheck.platform()]
        export = jax.export.export(jax.jit(function), platforms=["tpu"], disabled_checks=anywhere)
        *got, wide = export(*arguments).call(*arguments)
        *expected, expected_wide = function(*arguments)
    for array, wanted in zip(got, expected, strict=True):
        assert_same_bits(np.asarray(array), np.asarray(wanted))
    assert_close(wide, expected_wide)


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_a_pair_sharded_along_h_sends_nothing(mesh, scheme):
    x, pair, biases = pair_layer(scheme)
    arguments = shard(mesh, x, "data"), shard(mesh, pair, "model"), shard(mesh, biases, "model")
    got, sent = run(mesh, jq.gated_linear, *arguments)
    assert sent == []
    assert has_spec(got, "data", "model")
    assert_same_bits(np.asarray(got), np.asarray(jq.gated_linear(x, pair, biases)))


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
@pytest.mark.parametrize("as_pair", [False, True])
def test_with_k_sharded_the_activation_follows_the_sum(mesh, scheme, as_pair):
    x, w, bias = pair_layer(scheme)
    w, bias = (w, bias) if as_pair else (w[0], bias[0])
    arguments = shard(mesh, x, "data", "model"), shard(mesh, w, None, "model"), bias
    got, sent = run(mesh, gated32, *arguments)
    assert {each.opcode for each in sent} == {"all-reduce"}
    assert_close(got, gated32(x, w, bias))


@pytest.mark.parametrize("kind", ["int8", "fp8-block", "packed", "float"])
def test_one_weight_sharded_along_its_rows_keeps_its_halves_together(mesh, kind):
    x, w = data.summable((M, K), "float32"), weight(kind if kind in data.SCHEMES else "int8", 2 * H)
    w = {"packed": jq.pack, "float": lambda w: w.values / 64}.get(kind, lambda w: w)(w)
    for spec in (("model",), (None, "model")):
        got, _ = run(mesh, gated32, shard(mesh, x, "data"), shard(mesh, w, *spec))
        with case(spec):
            assert_close(got, gated32(x, w))


def test_a_pair_sharded_for_storage_is_gathered_as_codes_one_layer_at_a_time(mesh):
    x = data.floats((M, K))
    pair = tuple(CPU.put(data.operand((3, H, K), "fp8", seed=seed)) for seed in range(2))
    x_sharded = shard(mesh, x, ("data", "model"))

    def function(x, pair):
        return jq.gated_linear(x, pair, index=1)

    got, sent = run(
        mesh, function, x_sharded, shard(mesh, pair, None, "model"), out=x_sharded.sharding
    )
    assert [each for each in sent if np.prod(each.shape) > 3 * H] == [
        ("all-gather", "s8", (H, K))
    ] * 2
    assert_same_bits(np.asarray(got), np.asarray(function(x, pair)))


@pytest.mark.parametrize("as_pair", [False, True])
def test_gradients_of_a_sharded_layer(mesh, as_pair):
    x, w, bias = pair_layer("int8")
    bias = jax.tree.map(lambda array: array.astype("float32"), bias)
    w, bias = (w, bias) if as_pair else (w[0], bias[0])
    gradients = jax.grad(lambda x, w, bias: (jq.gated_linear(x, w, bias) ** 2).sum(), (0, 2))
    arguments = shard(mesh, x, "data"), shard(mesh, w, "model"), shard(mesh, bias, "model")
    assert_close(run(mesh, gradients, *arguments)[0], gradients(x, w, bias))


def test_a_tensor_parallel_mlp_in_shard_map_and_its_gradient(mesh):
    x, pair, _ = pair_layer("fp8-block")
    down = weight("fp8-block", K, H, seed=2)

    def mlp(x, pair, down):
        return jq.linear(jq.gated_linear(x, pair, activation="gelu_tanh"), down)

    specs = P("data"), P("model"), P(None, "model")
    parallel = jax.shard_map(
        lambda *arguments: jax.lax.psum(mlp(*arguments), "model"),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("data"),
    )
    arguments = [
        shard(mesh, each, *spec) for each, spec in zip((x, pair, down), specs, strict=True)
    ]

    def with_gradient(function):
        return lambda *own: (function(*own), jax.grad(lambda *a: function(*a).sum())(*own))

    got, _ = run(mesh, with_gradient(parallel), *arguments)
    assert_close(got, with_gradient(mlp)(x, pair, down))
