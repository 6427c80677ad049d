"""`dot_general` and Flax's layers take every explicit sharding that the float product takes."""

import functools

import jax
import numpy as np
import pytest
from jax import P, lax

import jaxquant as jq
from jaxquant._jax.private import SHARDING_ERRORS

from support import hlo
from support.checks import assert_same_bits, case, relative_error
from support.targets import JaxTarget

# One batch axis, two free ones on each side and two contracting ones. N and K span two blocks.
LHS, RHS, NUMBERS = (4, 4, 4, 4, 48), (4, 4, 48, 4, 40), (((3, 4), (1, 2)), ((0,), (0,)))


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with JaxTarget("cpu").as_default():
        yield


def make_mesh(second=jax.sharding.AxisType.Explicit):
    types = jax.sharding.AxisType.Explicit, second
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu")[:4])


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def shard(array, spec, mesh=None):
    return jax.device_put(array, jax.NamedSharding(mesh or make_mesh(), spec))


def along(axis):
    return P() if axis is None else P(*[None] * axis, "a")


def each_axis_in_turn(*shapes):
    for operand, shape in enumerate(shapes):
        for axis in range(len(shape)):
            yield [along(axis if each == operand else None) for each in range(len(shapes))]


def with_gradients(function):
    def run(*arguments):
        out, pull_back = jax.vjp(function, *arguments)
        return out, *pull_back(out)

    return jax.jit(run)


def types(function, *arguments):
    results = with_gradients(function).eval_shape(*arguments)
    return [(each.shape, each.dtype, each.sharding.spec) for each in results]


def assert_same_types(function, floats, *arguments):
    got = types(function, *arguments)
    try:
        expected = types(floats, *arguments)
    except SHARDING_ERRORS as error:  # jax 0.12 takes no batch axis that is sharded on one side
        if "batch dimensions" not in str(error):
            raise
    else:
        assert got == expected


def assert_close(got, expected):
    for array, wanted in zip(got, expected, strict=True):
        assert relative_error(np.asarray(array), np.asarray(wanted)) < 1e-5


def product(scheme, **options):
    return functools.partial(jq.dot_general, dimension_numbers=NUMBERS, scheme=scheme, **options)


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_dot_general_has_the_float_products_types(scheme):
    floats = functools.partial(lax.dot_general, dimension_numbers=NUMBERS)
    for specs in each_axis_in_turn(LHS, RHS):
        operands = list(map(shard, (noise(LHS), noise(RHS)), specs))
        with case(specs), jax.set_mesh(make_mesh()):
            assert_same_types(product(scheme), floats, *operands)


@pytest.mark.parametrize(
    ("scheme", "lhs_spec", "rhs_spec"),
    [
        ("int8", P("a"), P(None, None, None, None, "b")),
        ("int8", P(None, None, "a"), P("a", None, "b")),
        ("int8", P(None, None, None, "a", "b"), P(None, "a", "b")),
        ("fp8", P(None, None, None, None, "a"), P(None, None, None, "b", "a")),
        ("fp8-block", P(None, None, None, None, "a"), P(None, None, "a", None, "b")),
    ],
    ids=str,
)
def test_dot_general_gives_one_devices_values(scheme, lhs_spec, rhs_spec):
    lhs, rhs, function = noise(LHS), noise(RHS, 1), with_gradients(product(scheme))
    assert_close(function(shard(lhs, lhs_spec), shard(rhs, rhs_spec)), function(lhs, rhs))


def test_dot_general_eagerly_and_with_an_automatic_axis_too():
    lhs, rhs, spec = noise(LHS), noise(RHS, 1), P(None, None, None, "b", "a")
    for mesh in (make_mesh(), make_mesh(jax.sharding.AxisType.Auto)):
        got = product("int8")(lhs, shard(rhs, spec, mesh))
        assert_same_bits(np.asarray(got), np.asarray(product("int8")(lhs, rhs)))


def test_dot_general_takes_a_reduced_weight():
    def function(lhs, rhs):
        return product("int8")(lhs, jax.sharding.reshard(rhs, P(reduced={"a"})))

    lhs, rhs = noise(LHS), noise(RHS, 1)
    with jax.set_mesh(make_mesh()):
        got = with_gradients(function)(shard(lhs, P(None, "a")), shard(rhs, P()))
    assert_close(got, with_gradients(product("int8"))(lhs, rhs))


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_quantize_weight_takes_a_kernel_sharded_along_inner_axes(scheme):
    function = functools.partial(jq.quantize_weight, scheme=scheme, contract_axes=(0, 2))
    kernel = noise((4, 4, 48, 40))
    got = function(shard(kernel, P(None, None, "a", "b")))
    jax.tree.map(assert_same_bits, *jax.device_get((got, function(kernel))))


LAYERS = {  # the class, its arguments and an input's shape
    "linear": ("Linear", (8, 12), {}, (4, 8)),
    "general": ("LinearGeneral", ((4, 48), (4, 40)), {"axis": (1, 2)}, (4, 4, 48)),
    "experts": ("Einsum", ("bed,edf->bef", (4, 8, 12), (4, 12)), {}, (4, 4, 8)),
    "reordered": ("Einsum", ("bed,fde->efb", (12, 8, 4)), {}, (4, 4, 8)),
}


def make_layer(name, scheme=None, spec=None):
    nnx = pytest.importorskip("flax.nnx")
    from jaxquant.flax import quantize_model

    def init(key, shape, dtype):
        return noise(shape, 1)

    cls, arguments, keywords, _ = LAYERS[name]
    options = {"kernel_init": init, "bias_init": init, "rngs": nnx.Rngs(0)}
    layer = getattr(nnx, cls)(*arguments, **keywords, **options)
    if spec is not None:
        layer.kernel = nnx.Param(shard(layer.kernel[...], spec))
    if scheme:
        quantize_model(layer, scheme)
    return layer


@pytest.mark.parametrize(
    ("name", "scheme"), [*((name, "int8") for name in LAYERS), ("general", "fp8-block")]
)
def test_a_layer_has_the_float_ones_types(name, scheme):
    shape = LAYERS[name][-1]
    for x_spec, spec in each_axis_in_turn(shape, make_layer(name).kernel.shape):
        with case((x_spec, spec)), jax.set_mesh(make_mesh()):
            x, floats = shard(noise(shape), x_spec), make_layer(name, None, spec)
            assert_same_types(lambda x, s=spec: make_layer(name, scheme, s)(x), floats, x)


@pytest.mark.parametrize(
    ("name", "scheme", "x_spec", "spec", "sent"),
    [
        ("experts", "int8", P(), P("a"), set()),
        ("experts", "fp8-block", P("b", "a"), P("a"), set()),
        ("general", "int8", P("b"), P(None, None, None, "a"), set()),
        ("general", "fp8", P(None, None, "a"), P(None, "a", None, "b"), {"all-reduce"}),
        ("general", "fp8-block", P(), P(None, "b", None, "a"), {"all-gather"}),
    ],
    ids=str,
)
def test_a_layer_gives_one_devices_values(name, scheme, x_spec, spec, sent):
    whole, layer = make_layer(name, scheme), make_layer(name, scheme, spec)
    x = noise(LAYERS[name][-1])
    assert_close(with_gradients(layer)(shard(x, x_spec)), with_gradients(whole)(x))
    read = jax.jit(lambda kernel: (kernel[...], kernel.quantized))
    jax.tree.map(assert_same_bits, *jax.device_get((read(layer.kernel), read(whole.kernel))))
    compiled = jax.jit(type(layer).__call__).lower(layer, shard(x, x_spec)).compile()
    assert {each.opcode for each in hlo.collectives(compiled)} == sent
