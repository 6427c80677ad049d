"""`dot_general`, alone and in Flax's layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_bits, relative_error

pytestmark = pytest.mark.only("jax")

MATMUL = (((1,), (0,)), ((), ()))
CASES = {
    "matmul": ((5, 40), (40, 7), MATMUL),
    "inner": ((2, 5, 40), (7, 40), (((2,), (1,)), ((), ()))),
    "vectors": ((40,), (40,), (((0,), (0,)), ((), ()))),
    "outer": ((3,), (4, 2), (((), ()), ((), ()))),
    "scalars": ((), (), (((), ()), ((), ()))),
    "heads": ((3, 4, 6), (6, 5, 4, 2), (((1, 2), (2, 0)), ((), ()))),
    "attention": ((2, 5, 3, 16), (2, 6, 3, 16), (((3,), (3,)), ((0, 2), (0, 2)))),
    "batch last": ((20, 4, 3), (3, 20), (((0,), (1,)), ((2,), (0,)))),
}


def rounded(x, contracting):
    """`x` as its int8 codes stand for it, with a scale for each sum."""
    last = tuple(range(x.ndim - len(contracting), x.ndim))
    moved = np.moveaxis(x, contracting, last)
    rows = moved.reshape(-1, np.prod([x.shape[axis] for axis in contracting], dtype=int))
    back = oracle.dequantize(oracle.quantize(rows, "int8")).reshape(moved.shape)
    return np.moveaxis(back, last, contracting)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients_are_those_of_the_rounded_operands(on, name):
    *shapes, numbers = CASES[name]
    random = np.random.default_rng(0)
    operands = [random.standard_normal(shape, np.float32) for shape in shapes]

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, lhs, rhs):
        out, pull_back = jax.vjp(lambda lhs, rhs: function(lhs, rhs, numbers), lhs, rhs)
        return out, *pull_back(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    with jax.default_matmul_precision("highest"):
        got = on.call(run, functools.partial(jq.dot_general, scheme="int8"), *operands)
        expected = on.call(run, lax.dot_general, *map(rounded, operands, numbers[0]))
    for array, wanted in zip(got, expected, strict=True):
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype)
        assert relative_error(array, wanted) < 1e-5


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_is_linear_with_the_weight_of_its_scheme(on, scheme):
    x, kernel = on.put((data.floats((5, 300)), data.floats((300, 130))))
    expected = jq.linear(x, jq.quantize_weight(kernel, scheme, contract_axes=0))
    options = {} if scheme == "fp8" else {"scheme": scheme}
    assert_same_bits(on.get(jq.dot_general(x, kernel, MATMUL, **options)), on.get(expected))


@pytest.mark.parametrize(
    ("dtypes", "preferred", "expected"),
    [
        (("bfloat16", "bfloat16"), None, "bfloat16"),
        (("bfloat16", "float32"), None, "float32"),
        (("float16", "float16"), jnp.float32, "float32"),
    ],
)
def test_dtypes(on, dtypes, preferred, expected):
    operands = on.put([data.floats((8, 8), dtype) for dtype in dtypes])
    out, pull_back = jax.vjp(lambda *x: jq.dot_general(*x, MATMUL, "highest", preferred), *operands)
    assert [x.dtype.name for x in (out, *pull_back(out))] == [expected, *dtypes]


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": np.ones((4, 8), np.int8)}, TypeError, "lhs must be float32"),
        ({"rhs": np.ones((7, 4), np.float32)}, ValueError, "different sizes"),
        ({"dimension_numbers": (((2,), (0,)), ((), ()))}, ValueError, "axes of lhs"),
        ({"dimension_numbers": (((1,), (0,)), ((0,), (0,)))}, ValueError, "axes of rhs"),
        ({"dimension_numbers": ((1, 0), ((), ()))}, ValueError, "dimension_numbers must be"),
        ({"rhs": None}, TypeError, "rhs must be"),
        ({"preferred_element_type": "int32"}, TypeError, "preferred_element_type"),
        ({"scheme": "int4"}, ValueError, "scheme must be"),
    ],
)
def test_bad_argument(on, change, error, message):
    good = {"lhs": data.floats((4, 8)), "rhs": data.floats((8, 4)), "dimension_numbers": MATMUL}
    with pytest.raises(error, match=message):
        jq.dot_general(**good | change)


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0), (1, 1)])
def test_second_derivative_in_rhs_is_an_error_and_not_zero(on, first, second):
    gradient = jax.grad(lambda *operands: jq.dot_general(*operands, MATMUL).sum(), first)
    with pytest.raises(TypeError, match="no gradient"):
        jax.jacfwd(gradient, second)(*on.put([data.floats((4, 4), "float32")] * 2))


def test_flax_linen_layers(on):
    linen = pytest.importorskip("flax.linen")
    x = on.put(data.floats((2, 5, 32), "float32"))
    for layer in (linen.Dense(8), linen.DenseGeneral((3, 4), axis=(1, 2))):
        parameters = layer.init(jax.random.key(0), x)
        got = layer.clone(dot_general=jq.dot_general).apply(parameters, x)
        assert 1e-3 < relative_error(on.get(got), on.get(layer.apply(parameters, x))) < 0.06


def test_small_flax_model_trains(on):
    nnx = pytest.importorskip("flax.nnx")
    options = {"rngs": nnx.Rngs(0), "dot_general": jq.dot_general}
    model = nnx.Sequential(
        nnx.LinearGeneral(8, (4, 16), **options),
        jax.nn.relu,
        nnx.LinearGeneral((4, 16), 32, axis=(-2, -1), **options),
        jax.nn.relu,
        nnx.Linear(32, 1, **options),
    )
    graph, parameters = nnx.split(model)
    x = on.put(np.random.default_rng(0).standard_normal((128, 8), np.float32))
    y = x[:, :1] * x[:, 1:2]

    @jax.jit
    def step(parameters):
        loss, gradients = jax.value_and_grad(
            lambda parameters: jnp.square(nnx.merge(graph, parameters)(x) - y).mean()
        )(parameters)
        return loss, jax.tree.map(lambda p, g: p - 0.05 * g, parameters, gradients)

    first, parameters = step(parameters)
    for _ in range(200):
        last, parameters = step(parameters)
    assert last < first / 10
