"""Eight simulated devices: the results, and what the compiled program sends between them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxquant as jq

from support import data, hlo, oracle
from support.checks import assert_same_bits, assert_same_codes, case, relative_error
from support.meshes import AXIS_TYPES, has_spec, make_mesh, run, shard
from support.targets import JaxTarget

M, N, K = 16, 1024, 512
CPU = JaxTarget("cpu")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with CPU.as_default():
        yield


@pytest.fixture(params=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def layer(scheme):
    w = jq.quantize_weight(data.floats((N, K)), scheme, contract_axes=1)
    return data.floats((M, K)), w, data.floats((N,))


def assert_close(got, expected):
    """For float32 sums that differ only in their order."""
    assert relative_error(np.asarray(got), np.asarray(expected, np.float64)) < 1e-6


linear32 = functools.partial(jq.linear, out_dtype="float32")


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_data_and_column_parallel_layers_send_nothing(mesh, scheme):
    x, w, bias = layer(scheme)
    for rows, columns in (("data", "model"), (("data", "model"), None)):
        arguments = shard(mesh, x, rows), shard(mesh, w, columns), shard(mesh, bias, columns)
        got, sent = run(mesh, jq.linear, *arguments)
        assert sent == []
        assert has_spec(got, rows, columns)
        assert_same_bits(np.asarray(got), np.asarray(jq.linear(x, w, bias)))


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_row_parallel_layer_reduces_its_maxima_and_its_result(mesh, scheme):
    x, w, bias = layer(scheme)
    arguments = shard(mesh, x, "data", "model"), shard(mesh, w, None, "model"), bias
    got, sent = run(mesh, linear32, *arguments)
    maxima = [] if scheme == "fp8-block" else [("all-reduce", "s32", M // 2)]
    sizes = [(opcode, dtype, np.prod(shape)) for opcode, dtype, shape in sent]
    assert sizes == [("all-reduce", "f32", M // 2 * N), *maxima]
    assert has_spec(got, "data", None)
    assert_close(got, linear32(x, w, bias))


@pytest.mark.parametrize("packed", [False, True])
def test_row_parallel_layer_with_a_zero_point(mesh, packed):
    x, w, bias = layer("int8")
    sharded = shard(mesh, w, None, "model")
    function = functools.partial(linear32, symmetric=False)
    arguments = shard(mesh, x, "data", "model"), jq.pack(sharded) if packed else sharded, bias
    got, sent = run(mesh, function, *arguments)
    assert {each.opcode for each in sent} == {"all-reduce"}
    assert_close(got, function(x, w, bias))


def test_weight_packed_on_one_device_is_gathered_if_it_is_sharded_later(mesh):
    x, w, bias = layer("int8")
    arguments = shard(mesh, x, "data"), shard(mesh, jq.pack(w), None, "model"), bias
    assert_same_bits(
        np.asarray(run(mesh, linear32, *arguments)[0]), np.asarray(linear32(x, w, bias))
    )


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize("stored", [("model", None), (None, "model")], ids=["by_n", "by_k"])
def test_weight_sharded_for_storage_is_gathered_as_codes(mesh, scheme, stored):
    x, w, _ = layer(scheme)
    x_sharded = shard(mesh, x, ("data", "model"))
    got, sent = run(mesh, jq.linear, x_sharded, shard(mesh, w, *stored), out=x_sharded.sharding)
    assert [each for each in sent if np.prod(each.shape) > N] == [("all-gather", "s8", (N, K))]
    assert_same_bits(np.asarray(got), np.asarray(jq.linear(x, w)))


def test_stack_sharded_for_storage_is_gathered_one_layer_at_a_time_both_ways(mesh):
    x, stack = data.floats((M, 64), "float32"), CPU.put(data.operand((3, 64, 64), "fp8"))

    def loss(x, stack):
        out, _ = jax.lax.scan(lambda x, i: (jq.linear(x, stack, index=i), None), x, jnp.arange(3))
        return (out * out).sum()

    x_sharded = shard(mesh, x, "data")
    arguments = x_sharded, shard(mesh, stack, None, "data")
    got, sent = run(mesh, jax.grad(loss), *arguments, out=x_sharded.sharding)
    large = [each for each in sent if np.prod(each.shape) > 3 * 64]
    assert large == [("all-gather", "s8", (64, 64))] * 2
    assert_close(got, jax.grad(loss)(x, stack))


def test_float_weight_takes_the_same_layouts(mesh):
    x, w, bias = (data.floats(shape, "float32") for shape in ((M, K), (N, K), (N,)))
    for k, w_spec in ((None, ("model",)), ("model", (None, "model")), (None, ("data",))):
        arguments = shard(mesh, x, "data", k), shard(mesh, w, *w_spec), shard(mesh, bias, w_spec[0])
        assert_close(run(mesh, jq.linear, *arguments)[0], jq.linear(x, w, bias))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_mesh_axis_of_one_device_leaves_linear_one_call(kind):
    mesh = jax.make_mesh((8, 1), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    x, w, _ = layer("fp8")
    arguments = shard(mesh, x, "data", "model"), shard(mesh, w, None, "model")
    compiled = jax.jit(jq.linear).lower(*arguments).compile()
    assert (hlo.kernels(compiled), hlo.collectives(compiled)) == (["linear"], [])


def test_sharded_experts_stay_where_they_are(mesh):
    x, experts = data.floats((8, M, 64)), CPU.put(data.operand((8, 32, 64), "fp8"))
    arguments = shard(mesh, x, "model", "data"), shard(mesh, experts, "model")
    got, sent = run(mesh, jax.vmap(jq.linear), *arguments)
    assert sent == []
    assert_same_bits(np.asarray(got), np.asarray(jax.vmap(jq.linear)(x, experts)))


@pytest.mark.parametrize(
    ("group", "gathers"),
    [
        (jq.PER_ROW, False),
        (jq.PER_TENSOR, False),
        (jq.PER_COLUMN, False),
        ((4, 32), False),
        ((3, 48), True),  # the shards would split tiles
    ],
    ids=str,
)
def test_codes_and_scales_equal_those_of_one_device(mesh, group, gathers):
    x = data.floats((2, M, 256), "float32")
    x[1, 9, 200] = np.nan if group != jq.PER_TENSOR else 50
    modes = data.all_modes(x.shape, group)

    def quantize(x):
        qs = [jq.quantize(x, **mode) for mode in modes]
        return qs, jq.dequantize(qs[-2])

    (qs, back), sent = run(mesh, quantize, shard(mesh, x, None, "data", "model"))
    for mode, q in zip(modes, jax.device_get(qs), strict=True):
        with case(mode):
            got = oracle.Codes(q.values, q.scale, q.zero_point, q.group)
            assert_same_codes(got, oracle.quantize(x, **mode))
    assert_same_bits(np.asarray(back), oracle.dequantize(oracle.quantize(x, **modes[-2])))
    if not gathers:
        assert {each[:2] for each in sent} <= {("all-reduce", "s32")}
        assert has_spec(qs[0].values, None, "data", "model")


def test_producers_and_weights_equal_those_of_one_device(mesh):
    def produce(x, other, norm):
        return [
            jq.silu_mul_quantize(x, "int8", up=other),
            jq.silu_mul_quantize(x, "fp8"),
            jq.rms_norm_quantize(x, norm, "int8"),
            jq.add_rms_norm_quantize(x, other, norm, "fp8"),
            *(jq.quantize_weight(x, scheme, contract_axes=0) for scheme in data.SCHEMES),
            jq.pack(jq.quantize_weight(x, "int8", contract_axes=1)),
        ]

    x, other, norm = data.floats((256, K)), data.floats((256, K), seed=1), data.floats((K,))
    got, _ = run(mesh, produce, *shard(mesh, (x, other), "data", "model"), norm)
    expected = jax.jit(produce)(x, other, norm)
    for array, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_same_bits(np.asarray(array), np.asarray(wanted))


def mlp(x, up, down, bias):
    return linear32(jax.nn.relu(linear32(x, up)), down, bias)


def mlp_arguments(mesh):
    x, bias = data.floats((M, 64), "float32"), data.floats((64,), "float32")
    up, down = CPU.put([data.operand(shape, "int8") for shape in ((128, 64), (64, 128))])
    sharded = shard(mesh, x, "data"), shard(mesh, up, "model"), shard(mesh, down, None, "model")
    return (x, up, down, bias), (*sharded, shard(mesh, bias))


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_gradients_of_a_tensor_parallel_mlp_gather_nothing(kind):
    gradients = jax.grad(lambda *arguments: jnp.sin(mlp(*arguments) / 99).sum(), (0, 3))
    mesh = make_mesh(kind)
    whole, sharded = mlp_arguments(mesh)
    got, sent = run(mesh, gradients, *sharded)
    assert {each.opcode for each in sent} == {"all-reduce"}
    for gradient, expected in zip(got, gradients(*whole), strict=True):
        assert_close(gradient, expected)


def test_gradient_of_a_bias_sharded_for_storage(mesh):
    whole, sharded = mlp_arguments(mesh)
    gradient = jax.grad(lambda *arguments: jnp.square(mlp(*arguments)).sum(), 3)
    got, _ = run(mesh, gradient, *sharded[:3], shard(mesh, whole[3], "data"))
    assert_close(got, gradient(*whole))


def test_eagerly_and_with_no_current_mesh(mesh):
    whole, sharded = mlp_arguments(mesh)
    assert_close(mlp(*sharded), mlp(*whole))
    assert_close(jax.jit(mlp)(*sharded), mlp(*whole))


def test_rows_sharded_along_a_part_of_a_mesh_axis():
    mesh = make_mesh("auto")
    x, w, _ = layer("int8")

    def function(x, w):
        return jq.linear(x.reshape(2, 8, K), w).reshape(M, N)

    got, sent = run(mesh, function, shard(mesh, x, "model"), shard(mesh, w))
    assert sent == []
    assert_same_bits(np.asarray(got), np.asarray(jq.linear(x, w)))


def test_dot_general_and_its_gradients(mesh):
    x, kernel = data.floats((M, 3, 64), "float32"), data.floats((64, 8, 16), "float32")

    def loss(x, kernel):
        return jnp.square(jq.dot_general(x, kernel, (((2,), (0,)), ((), ())), scheme="int8")).sum()

    expected = jax.grad(loss, (0, 1))(x, kernel)
    for x_spec, spec in ((("data",), (None, "model")), (("data", None, "model"), ("model",))):
        arguments = shard(mesh, x, *x_spec), shard(mesh, kernel, *spec)
        got, sent = run(mesh, jax.grad(loss, (0, 1)), *arguments)
        assert {each.opcode for each in sent} == {"all-reduce"}
        for gradient, wanted in zip(got, expected, strict=True):
            assert_close(gradient, wanted)


def test_shard_map_tracks_what_varies(mesh):
    x, w, bias = layer("fp8")
    x, bias = x.astype("float32"), bias.astype("float32")
    arguments = shard(mesh, x, "data"), shard(mesh, w, "model"), shard(mesh, bias, "model")

    def column_parallel(out_specs):
        in_specs = P("data"), P("model"), P("model")
        return jax.shard_map(jq.linear, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    def gradients(function):
        return jax.grad(lambda *arguments: jnp.square(function(*arguments)).sum(), (0, 2))

    got, sent = run(mesh, column_parallel(P("data", "model")), *arguments)
    assert sent == []
    assert_same_bits(np.asarray(got), np.asarray(jq.linear(x, w, bias)))
    with pytest.raises(ValueError, match="replication"):
        run(mesh, column_parallel(P("data")), *arguments)
    got, _ = run(mesh, gradients(column_parallel(P("data", "model"))), *arguments)
    for gradient, expected in zip(got, gradients(jq.linear)(x, w, bias), strict=True):
        assert_close(gradient, expected)


def test_shard_map_over_some_axes_leaves_the_others_to_jit(mesh):
    whole, sharded = mlp_arguments(mesh)
    in_specs = P("data"), P(), P(), P()
    mapped = jax.shard_map(mlp, in_specs=in_specs, out_specs=P("data"), axis_names={"data"})
    got, sent = run(mesh, mapped, *sharded)
    assert_close(got, mlp(*whole))
    if mesh.auto_axes:  # over explicit ones, shard_map itself gathers what goes in
        assert {each.opcode for each in sent} == {"all-reduce"}


@pytest.mark.parametrize("k_axes", ["a", "b", ("b", "a")])
def test_shard_map_that_leaves_two_axes_to_jit(k_axes):
    names, devices = ("a", "data", "b"), jax.devices("cpu")
    mesh = jax.make_mesh((2, 2, 2), names, (AxisType.Auto,) * 3, devices=devices)
    x, w, _ = layer("int8")

    def local(x, w):
        x = jax.lax.with_sharding_constraint(x, P({"a": "b", "b": "a"}.get(k_axes), k_axes))
        return linear32(x, w, symmetric=False)

    mapped = jax.shard_map(
        local, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    got, _ = run(mesh, mapped, shard(mesh, x, "data"), shard(mesh, w, None, k_axes))
    assert_close(got, linear32(x, w, symmetric=False))


def test_shard_map_eagerly_with_experts_and_a_static_scale(mesh):
    x, experts = data.floats((M, 64)), CPU.put(data.operand((8, 32, 64), "int8"))
    function = jax.vmap(functools.partial(jq.linear, scale=0.1, zero_point=3), (None, 0))
    mapped = jax.shard_map(function, in_specs=(P("data"), P("model")), out_specs=P("model", "data"))
    arguments = shard(mesh, x, "data"), shard(mesh, experts, "model")
    with jax.set_mesh(mesh):
        got = mapped(*arguments)
    assert_same_bits(np.asarray(got), np.asarray(function(x, experts)))


def test_export(mesh):
    whole, sharded = mlp_arguments(mesh)
    export = functools.partial(
        jax.export.export, jax.jit(mlp), disabled_checks=jq.export_checks(), platforms=["cpu"]
    )
    if mesh.auto_axes:
        with pytest.raises(ValueError, match="explicit axes, or shard_map"):
            export()(*sharded)
    else:
        exported = export()(*sharded)
        assert_close(run(mesh, exported.call, *sharded)[0], mlp(*whole))


def test_platform_with_no_kernels(mesh):
    whole, sharded = mlp_arguments(mesh)
    checks = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(mlp), platforms=["tpu"], disabled_checks=checks)(*sharded)
    got, sent = run(mesh, exported.call, *sharded)
    assert {each.opcode for each in sent} == {"all-reduce"}
    assert_close(got, mlp(*whole))
