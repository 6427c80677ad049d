"""An 8-bit backward pass on many devices gives one device's gradients."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxquant as jq

from support import data, meshes, training
from support.checks import relative_error

# The specs of x [batch, sequence, K], w [N, K] and the result.
LAYOUTS = {
    "data": ((("data", "model"),), (), (("data", "model"),)),
    "columns": (("data",), ("model",), ("data", None, "model")),
    "rows": (("data", None, "model"), (None, "model"), ("data",)),
    "fsdp": (("data", "model"), (None, "data"), ("data", "model")),
}
X, W, DY = (data.floats(shape, "float32") for shape in ((8, 128, 512), (512, 512), (8, 128, 512)))


def pull_back(function):
    def run(dy, *arguments):
        out, pull = jax.vjp(function, *arguments)
        sharding = jax.typeof(out).sharding
        return pull(jax.sharding.reshard(dy, sharding) if sharding.mesh.explicit_axes else dy)

    return run


def assert_gradients(got, exact):
    for found, wanted in zip(got, exact, strict=True):
        assert relative_error(np.asarray(found), wanted) < 1e-6


@functools.cache
def dense_gradients(scheme):
    return *training.dense_gradients(X, W, DY[::-1], scheme), DY.sum((0, 1), np.float64)


@pytest.mark.parametrize(
    ("kind", "layout", "scheme"),
    [
        *(("explicit", layout, "int8") for layout in LAYOUTS),
        *(("auto", layout, "fp8") for layout in ("columns", "rows")),
        *(("auto", layout, "fp8-block") for layout in ("data", "fsdp")),
        ("explicit", "rows", "fp8-block"),
        ("mixed", "columns", "int8"),
    ],
)
def test_linear(kind, layout, scheme):
    mesh, (x, w, dy) = meshes.make_mesh(kind), LAYOUTS[layout]
    arrays = (DY[::-1], dy), (X, x), (W, w), (W[0], w[:1])
    layer = functools.partial(jq.linear, scheme=scheme, backward=scheme)
    got, sent = meshes.run(mesh, pull_back(layer), *(meshes.shard(mesh, a, *s) for a, s in arrays))
    assert_gradients(got, dense_gradients(scheme))
    if layout != "fsdp":
        assert {each.opcode for each in sent} == {"all-reduce"}
    elif kind == "explicit":
        assert {
            each.dtype for each in sent if each.opcode == "all-gather" and min(each.shape) > 1
        } == {"s8"}


@pytest.mark.parametrize("experts", [False, True])
def test_blocks_that_gather_leave_the_type_of_a_scan_as_it_is(experts):
    """No device has 128 tokens, or 128 channels."""
    mesh, x, w, dy = meshes.make_mesh("explicit"), X[0, :24, :72], W[:72, :72], DY[0, :24, :72]
    options = {"scheme": "fp8-block", "backward": "fp8-block"}

    def step(x, w):
        sizes = np.array([24], np.int32)
        y = (
            jq.ragged_linear(x, w[None], sizes, **options)
            if experts
            else jq.linear(x, w, **options)
        )
        return y, None

    arrays = (dy, ()), (x, ("data", "model")), (w, ("model",))
    scan = pull_back(lambda x, w: jax.lax.scan(step, x, w[None])[0])
    got, _ = meshes.run(mesh, scan, *(meshes.shard(mesh, a, *s) for a, s in arrays))
    assert_gradients(got, training.dense_gradients(x, w, dy, "fp8-block"))


def test_a_vmap_over_the_mesh_axis_that_also_shards_the_weight():
    mesh, x, w, dy = meshes.make_mesh("explicit"), X[:2, :8, :72], W[:40, :72], DY[:2, :8, :40]

    def layers(x, w, bias):
        return jax.vmap(lambda x, b: jq.linear(x, w, b, scheme="int8", backward="int8"))(x, bias)

    arrays = (meshes.shard(mesh, a, "data") for a in (dy, x, w, dy[:, 0]))
    got, _ = meshes.run(mesh, pull_back(layers), *arrays)
    dx, dw = zip(*(training.dense_gradients(x[i], w, dy[i], "int8") for i in (0, 1)), strict=True)
    assert_gradients(got, [np.stack(dx), sum(dw), dy.sum(1, np.float64)])


def test_each_shard_of_shard_map_has_its_own_scales():
    mesh = meshes.make_mesh("auto")
    layer = jax.shard_map(
        functools.partial(jq.linear, scheme="int8", backward="int8"),
        mesh=mesh,
        in_specs=(P("data"), P()),
        out_specs=P("data"),
    )
    got, sent = meshes.run(mesh, pull_back(layer), DY, X, W)
    halves = [training.dense_gradients(X[i : i + 4], W, DY[i : i + 4], "int8") for i in (0, 4)]
    dx, dw = zip(*halves, strict=True)
    assert_gradients(got, [np.concatenate(dx), sum(dw)])
    assert [each.shape for each in sent] == [W.shape]


def test_a_device_splits_only_its_own_part_of_a_long_int8_sum():
    mesh, tokens = meshes.make_mesh("explicit"), 280_000
    x, w = meshes.shard(mesh, np.ones((tokens, 2), "float32"), "data"), np.ones((3, 2), "float32")
    slope = jax.grad(lambda x, w: jq.linear(x, w, scheme="int8", backward="int8").sum(), 1)
    dw, sent = meshes.run(mesh, slope, x, meshes.shard(mesh, w))
    np.testing.assert_allclose(dw, tokens, 1e-6)
    assert {each.opcode for each in sent} == {"all-reduce"}


@pytest.mark.parametrize(
    ("kind", "spec", "scheme"),
    [
        ("explicit", ("model",), "int8"),
        ("auto", ("model",), "fp8-block"),
        ("explicit", (None, "model"), "fp8"),
    ],
)
def test_experts_are_never_gathered(kind, spec, scheme):
    mesh, sizes = meshes.make_mesh(kind), np.array([140, 0, 3, 100], np.int32)
    x, w, dy = (data.floats(shape, "float32") for shape in ((256, 72), (4, 40, 72), (256, 40)))
    layer = functools.partial(jq.ragged_linear, group_sizes=sizes, scheme=scheme, backward=scheme)
    arrays = [meshes.shard(mesh, a, *own) for a, own in ((dy, ()), (x, ("data",)), (w, spec))]
    shardings = tuple(array.sharding for array in arrays[1:])
    got, sent = meshes.run(mesh, pull_back(layer), *arrays, out=shardings)
    assert_gradients(got, training.ragged_gradients(x, w, sizes, dy, scheme))
    assert not [each for each in sent if each.shape[-2:] in ((40, 72), (72, 40))]


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_moe_with_sharded_tokens_and_experts(kind):
    mesh = meshes.make_mesh(kind)
    shapes = (64, 48), (4, 80, 48), (4, 48, 40), (64, 2)
    x, gate_up, down, weights = (data.floats(shape, "float32") / 4 for shape in shapes)
    ids = np.random.default_rng(0).integers(0, 4, (64, 2), np.int32)

    def loss(x, gate_up, down, ids, weights):
        return (jq.moe(x, gate_up, down, ids, weights, scheme="int8", backward="int8") ** 2).sum()

    slopes, arguments = jax.grad(loss, (0, 1, 2, 4)), (x, gate_up, down, ids, weights)
    specs = ("data",), ("model", None, "data"), ("model", "data"), ("data",), ("data",)  # FSDP too
    arrays = (meshes.shard(mesh, a, *spec) for a, spec in zip(arguments, specs, strict=True))
    got, _ = meshes.run(mesh, slopes, *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(slopes)(*arguments)
    # Devices that sort their own tokens have their own scales over them.
    assert max(map(relative_error, *jax.device_get((got, expected)))) < 0.02
