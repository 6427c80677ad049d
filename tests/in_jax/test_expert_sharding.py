"""Experts, or their H, cut over eight devices: one device's result, and no weight gathered."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxquant as jq

from support import data, experts, meshes, targets
from support.checks import assert_product, case, relative_error

KINDS = list(meshes.AXIS_TYPES)
ALL = ("data", "model")
put = targets.find("jax-cpu").put


def assert_no_weight_moves(collectives, tokens):
    """Nothing larger than the tokens travels, and they are smaller than any expert's matrix."""
    assert "all-reduce" in [each.opcode for each in collectives]
    assert max(np.prod(each.shape) for each in collectives) <= tokens.size, collectives


def check_moe(kind, arguments, tokens, gate_up, down, **options):
    mesh, arguments = meshes.make_mesh(kind), put(arguments)
    layer = functools.partial(jq.moe, out_dtype="float32", **options)
    specs = {"gate_up": gate_up, "down": down}
    placed = [meshes.shard(mesh, a, *specs.get(name, tokens)) for name, a in arguments.items()]
    got, collectives = meshes.run(mesh, layer, *placed)
    assert relative_error(np.asarray(got), np.asarray(layer(**arguments))) < 1e-5
    return collectives


@pytest.mark.parametrize("kind", KINDS)
def test_moe_with_experts_cut(kind):
    arguments = experts.layer("int8", 8, 2, 8, 32, 16)
    arguments["expert_ids"][0] = 10
    for tokens in ("data", "model"):  # the second shares the experts' axis, so tokens must move
        with case(tokens):
            collectives = check_moe(kind, arguments, [tokens], ["model"], ["model"], first_expert=1)
            assert_no_weight_moves(collectives, arguments["x"])


@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("auto", "fp8-block", {}),
        ("auto", "int8", {"symmetric": False}),
        ("explicit", "fp8", {}),
        ("mixed", "int8", {}),
    ],
)
def test_moe_with_experts_and_h_cut(kind, scheme, options):
    arguments = experts.layer(scheme, 6, 2, 4, 32, 512, pair=True)
    specs = ["data", "model"], ["data", None, "model"]
    assert_no_weight_moves(check_moe(kind, arguments, [], *specs, **options), arguments["x"])


def test_only_one_layer_is_gathered_where_d_is_cut():
    arguments = experts.layer("fp8", 8, 2, 4, 32, 24, stack=(3,))
    specs = [None, "model", None, "data"], [None, "model", "data"]
    collectives = check_moe("explicit", arguments, ["data"], *specs, index=2)
    codes = [each.shape for each in collectives if each.dtype == "s8"]
    assert sorted(codes) == [(1, 32, 24), (1, 48, 32)]


@pytest.mark.parametrize("cut", ["experts", "h"])
def test_moe_under_shard_map(cut):
    mesh = meshes.make_mesh("auto")
    arguments = put(experts.layer("fp8-block", 6, 2, 8, 32, 1024 if cut == "h" else 16, pair=True))
    weights = (P(ALL), P(ALL)) if cut == "experts" else (P(None, ALL), P(None, None, ALL))

    @jax.shard_map(in_specs=(P(), *weights, P(), P()), out_specs=P())
    def layer(*own):
        first = jax.lax.axis_index(ALL) if cut == "experts" else 0
        return jax.lax.psum(jq.moe(*own, first_expert=first, out_dtype="float32"), ALL)

    specs = dict(zip(("gate_up", "down"), weights, strict=True))
    placed = [meshes.shard(mesh, a, *specs.get(name, ())) for name, a in arguments.items()]
    got, collectives = meshes.run(mesh, layer, *placed)
    expected = jq.moe(**arguments, out_dtype="float32")
    assert relative_error(np.asarray(got), np.asarray(expected)) < 1e-5
    assert collectives == [("all-reduce", "f32", (6, 32))]


@pytest.mark.parametrize(
    ("kind", "x_spec", "w_spec"),
    [
        *((kind, ["data"], ["model"]) for kind in KINDS),
        ("auto", [ALL], [ALL]),
        ("auto", [None, "model"], ["data", None, "model"]),
        ("explicit", [None, "data"], [None, "model", "data"]),
    ],
    ids=str,
)
def test_ragged_linear(kind, x_spec, w_spec):
    mesh = meshes.make_mesh(kind)
    x, w, bias = data.floats((16, 32)), experts.weight("int8", 8, 24, 32), data.floats((8, 24))
    sizes = np.array([3, -1, 0, 2, 6, 1, 0, 2], np.int32)
    x[14:] = np.nan

    def both(x, w, sizes, bias):
        return [jq.ragged_linear(x, w, sizes, bias, out_dtype="float32", **own) for own in options]

    options = {}, {"symmetric": False}
    placed = (meshes.shard(mesh, put(a), *spec) for a, spec in ((x, x_spec), (w, w_spec)))
    results, collectives = meshes.run(mesh, both, *placed, sizes, bias)
    for got, own in zip(results, options, strict=True):
        expected = experts.ragged_linear(x, w, sizes, bias, **own)
        if len(x_spec) == 1:
            assert_product(np.asarray(got), expected, "float32")
        else:  # partial sums are rounded before they are added
            assert relative_error(np.asarray(got), expected.exact) < 1e-6
    assert not [each for each in collectives if len(each.shape) == 3 and each.dtype == "s8"]
