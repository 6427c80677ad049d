"""Gradients through experts on many devices are those of one device, and gather no weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxquant as jq

from support import data, experts, meshes
from support.checks import relative_error
from support.targets import JaxTarget

CPU = JaxTarget("cpu")
E, D, H = 8, 48, 64


def slopes(function, moving):
    def loss(*arguments):
        return jnp.square(function(*arguments)).sum()

    return jax.grad(loss, moving)


def check(mesh, function, arguments, specs, expected):
    sharded = [meshes.shard(mesh, a, *spec) for a, spec in zip(arguments, specs, strict=True)]
    got, collectives = meshes.run(mesh, function, *sharded)
    for gradient, wanted in zip(got, expected, strict=True):
        assert relative_error(np.asarray(gradient), np.asarray(wanted)) < 1e-4
    return collectives


@functools.cache
def moe_case():
    layer = experts.layer("int8", (2, 3), 2, E, D, H, pair=True, dtype="float32")
    arguments = CPU.put(list(layer.values()))
    return arguments, jax.jit(slopes(jq.moe, (0, 4)))(*arguments)


BY_EXPERT = ("model",), ("model",)
BY_HIDDEN = (None, "model"), (None, None, "model")


@pytest.mark.parametrize(
    ("kind", "weights"), [("auto", BY_EXPERT), ("explicit", BY_EXPERT), ("explicit", BY_HIDDEN)]
)
def test_moe(kind, weights):
    arguments, expected = moe_case()
    specs = ("data",), *weights, ("data",), ("data",)
    sent = check(meshes.make_mesh(kind), slopes(jq.moe, (0, 4)), arguments, specs, expected)
    assert all(each.dtype != "s8" and each.shape[-2:] not in ((H, D), (D, H)) for each in sent)
    if kind == "explicit":  # where devices sort their own tokens
        assert {each.opcode for each in sent} == {"all-reduce"}


def test_moe_under_shard_map():
    def on_device(x, gate_up, down, ids, weights):
        first = jax.lax.axis_index("model") * down.shape[0]
        return jax.lax.psum(jq.moe(x, gate_up, down, ids, weights, first_expert=first), "model")

    (arguments, expected), specs = moe_case(), (("data",), *BY_EXPERT, ("data",), ("data",))
    mapped = jax.shard_map(on_device, in_specs=tuple(P(*s) for s in specs), out_specs=P("data"))
    check(meshes.make_mesh("explicit"), slopes(mapped, (0, 4)), arguments, specs, expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_ragged_dot_and_a_bias(kind):
    def function(x, kernels, w, sizes, bias):
        return jq.ragged_linear(jq.ragged_dot(x, kernels, sizes, scheme="int8"), w, sizes, bias)

    x, kernels, bias = (data.floats(shape, "float32") for shape in ((12, D), (E, D, H), (E, D)))
    sizes = np.array([1, 0, 2, 5, 0, 0, 1, 2], np.int32)
    arguments = CPU.put([x, kernels, experts.weight("int8", E, D, H), sizes, bias])
    function, specs = slopes(function, (0, 1, 4)), [("data",), *[("model",)] * 4]
    sent = check(meshes.make_mesh(kind), function, arguments, specs, jax.jit(function)(*arguments))
    assert all(each.shape != (E, D, H) for each in sent)
