"""`quantize_params` and `quantize_fn` on sharded weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxquant as jq

from support import meshes
from support.programs import assert_close, normal, weight

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

D = 128
X = normal(4, D)
# The heads, which are sharded, are the inner axis of N in `kv` and of K in `out`.
SHAPES = {"kv": (2, 4, D, D), "out": (2, 4, D, D), "stack": (D, 2, 4 * D), "experts": (4, D, 32)}
SPECS = {
    "kv": P(None, "model"),
    "out": P(None, "model"),
    "stack": P(None, None, "model"),
    "experts": P("model"),
}


def placed(mesh, shapes, specs):
    return {name: meshes.shard(mesh, weight(*shapes[name]), *specs[name]) for name in shapes}


def gathered(collectives):
    return [each for each in collectives if each.opcode != "all-reduce"]


@pytest.mark.parametrize(("kind", "scheme"), [("auto", "int8"), ("explicit", "fp8-block")])
def test_shardings_are_kept_and_nothing_is_gathered(kind, scheme):
    mesh = meshes.make_mesh(kind)

    def fn(p, x):
        out_sharding = P("data") if kind == "explicit" else None
        heads = jnp.tanh(jnp.einsum("td,cndh->tcnh", x, p["kv"]))
        x = jnp.tanh(jnp.einsum("tcnh,cnhd->td", heads, p["out"], out_sharding=out_sharding))
        layers = lax.scan(lambda _, w: (None, x @ w), None, p["stack"].swapaxes(0, 1))[1]
        return layers, jnp.einsum("tnh,nhf->tnf", heads[:, 0], p["experts"])

    params, x = placed(mesh, SHAPES, SPECS), meshes.shard(mesh, X, "data")
    with jax.set_mesh(mesh):
        qparams, report = jq.quantize_params(fn, params, x, scheme=scheme)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, qparams)
        qparams = jax.jit(jq.requantize, donate_argnums=0)(qparams, params)
    assert report.share == 1
    for name, floats in params.items():
        assert qparams[name].sharding.is_equivalent_to(floats.sharding, floats.ndim)
    for leaf, sharding in zip(*map(jax.tree.leaves, (qparams, shardings)), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)

    exact, float_collectives = meshes.run(mesh, fn, params, x)
    got, collectives = meshes.run(mesh, jq.quantize_fn(fn), qparams, x)
    assert_close(got, exact, scheme)
    assert gathered(collectives) == gathered(float_collectives) == []
    for found, wanted in zip(got, exact, strict=True):
        assert found.sharding.is_equivalent_to(wanted.sharding, found.ndim)


def test_a_rollout_keeps_its_shardings_when_its_trainer_has_others():
    mesh, shapes = meshes.make_mesh("auto"), {"w": (D, D), "bias": (D,)}
    rollout = placed(mesh, shapes, {"w": P(None, "model"), "bias": P()})
    trainer = placed(mesh, shapes, {"w": P("data"), "bias": P("data")})
    old, _ = jq.quantize_params(lambda p, x: x @ p["w"] + p["bias"], rollout, X, scheme="int8")
    before = [(leaf.sharding, np.array(leaf).tolist()) for leaf in jax.tree.leaves(old)]
    new = jax.jit(jq.requantize, donate_argnums=0)(old, trainer)
    assert [(leaf.sharding, leaf.tolist()) for leaf in jax.tree.leaves(new)] == before


FSDP_SHAPES = {"up": (2, 2 * D, 4 * D), "down": (2, 4 * D, 2 * D)}
FSDP_SPECS = {"up": P(None, "data", "model"), "down": P(None, "model", "data")}


def on_each_device(p, x):
    def layer(x, w):
        up = lax.all_gather(w["up"].astype("bfloat16"), "data", axis=0, tiled=True)
        down = lax.all_gather(w["down"], "data", axis=1, tiled=True)
        return lax.psum(jnp.tanh(x @ up) @ down, "model"), None

    return lax.scan(layer, x, p)[0]


@pytest.mark.parametrize(("kind", "scheme"), [("auto", "fp8-block"), ("explicit", "int8")])
def test_shard_map_gathers_the_codes_of_one_layer(kind, scheme):
    mesh = meshes.make_mesh(kind)

    def mapped(fn, specs):
        return jax.shard_map(fn, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))

    fn = mapped(on_each_device, FSDP_SPECS)
    params, x = placed(mesh, FSDP_SHAPES, FSDP_SPECS), meshes.shard(mesh, normal(4, 2 * D), "data")
    with jax.set_mesh(mesh):
        qparams, _ = jq.quantize_params(fn, params, x, scheme=scheme)
    got, collectives = meshes.run(mesh, jq.quantize_fn(fn), qparams, x)
    exact = np.asarray(x)
    for up, down in zip(*(np.asarray(params[name]) for name in ("up", "down")), strict=True):
        exact = np.tanh(exact @ up) @ down
    assert_close(got, exact, scheme)
    large = [
        (each.dtype, np.prod(each.shape))
        for each in gathered(collectives)
        if np.prod(each.shape) > 2 * D
    ]
    assert large == [("s8", 2 * D * D)] * 2

    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, qparams)
    inside, _ = meshes.run(mesh, mapped(jq.quantize_fn(on_each_device), specs), qparams, x)
    np.testing.assert_array_equal(inside, got)


def test_shards_that_would_cut_blocks_are_left_in_float():
    mesh = meshes.make_mesh("auto")
    specs = {"narrow": P(None, "model"), "wide": P(None, "model")}

    @jax.shard_map(mesh=mesh, in_specs=(specs, P()), out_specs=P(None, "model"))
    def fn(p, x):
        return x @ p["narrow"], x @ p["wide"]

    params = jax.eval_shape(lambda: {"narrow": weight(D, 2 * D), "wide": weight(D, 4 * D)})
    _, report = jq.quantize_params(fn, params, X, scheme="fp8-block")
    assert report.left == {"narrow": "its parts would cut through a 128 x 128 block"}


def test_a_sharding_constraint_shards_the_codes():
    mesh = meshes.make_mesh("auto")

    def fn(w, x):
        return x @ lax.with_sharding_constraint(w.T, P(None, "model"))

    w = weight(2 * D, D)
    with jax.set_mesh(mesh):
        qw, _ = jq.quantize_params(fn, w, X, scheme="int8")
    got, collectives = meshes.run(mesh, jq.quantize_fn(fn), qw, X)
    assert_close(got, X @ w.T)
    assert meshes.has_spec(got, None, "model")
    assert collectives == []


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_training_in_shard_map(kind):
    mesh = meshes.make_mesh(kind)
    fn = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=(FSDP_SPECS, P("data")), out_specs=P("data")
    )
    params, x = placed(mesh, FSDP_SHAPES, FSDP_SPECS), meshes.shard(mesh, normal(8, 2 * D), "data")

    def slopes(fn):
        return meshes.run(mesh, jax.grad(lambda *a: jnp.sin(fn(*a)).sum(), (0, 1)), params, x)[0]

    got, exact = slopes(jq.quantize_fn(fn, "int8", backward="int8")), slopes(fn)
    assert_close(got, exact, "fp8")
    assert all(meshes.has_spec(got[0][name], *spec) for name, spec in FSDP_SPECS.items())
