"""Comparisons with the oracle."""

import contextlib

import numpy as np

import jaxquant as jq
from jaxquant._api.gated import _run_gated
from jaxquant._api.matmul import multiply, prepare_product
from jaxquant._api.operands import as_weight

from support import data, oracle


@contextlib.contextmanager
def case(description):
    """Names the round of a loop in which a test failed."""
    try:
        yield
    except Exception as error:
        error.add_note(f"case: {description}")
        raise


def _assert_none(wrong, name, got, expected):
    if wrong.any():
        first = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
        spans = [(int(axis.min()), int(axis.max())) for axis in np.nonzero(np.atleast_1d(wrong))]
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.shape} differ, within {spans}; at {first} got "
            f"{float(got[first])!r}, expected {float(expected[first])!r}"
        )


def assert_same_bits(got, expected, name="array"):
    assert (name, got.shape, got.dtype) == (name, expected.shape, expected.dtype)
    bits = f"u{got.itemsize}"
    _assert_none(got.view(bits) != expected.view(bits), name, got, expected)


def assert_same_floats(got, expected, name="array"):
    """The same bits, except that any NaN stands for any other."""
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(got) & np.isnan(expected)
    assert_same_bits(got, np.where(both_nan, got, expected), name)


def assert_same_codes(got, expected):
    assert got.group == expected.group
    assert_same_bits(got.scale, expected.scale, "scale")
    assert (got.zero_point is None) == (expected.zero_point is None)
    if expected.zero_point is not None:
        assert_same_bits(got.zero_point, expected.zero_point, "zero_point")
    assert_same_bits(got.values, expected.values, "values")


def produce(producer, x, up=None, residual=None, weight=None, **options):
    """What `jaxquant.<producer>` quantises."""
    if producer == "silu_mul_quantize":
        return oracle.silu_mul(x, up)
    if residual is not None:
        x = oracle.add(x, residual)
    return x if weight is None else oracle.rms_norm(x, weight, **options)


def producer_checker(on, producer, modes, **options):
    """A function that checks `jaxquant.<producer>(**inputs, **mode)` in every bit, for each mode.

    JAX compiles all the modes as one program. `views` are passed in place of `inputs`, if given.
    """
    function = getattr(jq, producer)
    arrays = [{k: v for k, v in mode.items() if isinstance(v, np.ndarray)} for mode in modes]

    @on.jit
    def run(inputs, arrays):
        pairs = zip(modes, arrays, strict=True)
        return [function(**inputs, **options, **(mode | own)) for mode, own in pairs]

    def check(inputs, views=None):
        results = on.get(run(views or on.put(inputs), on.put(arrays)))
        produced = produce(producer, **inputs, **options)
        for mode, own, got in zip(modes, arrays, results, strict=True):
            described = mode | {name: array.shape for name, array in own.items()}
            with case(f"{producer} of {produced.dtype}{list(produced.shape)}, {described}"):
                if "residual" in inputs:
                    got, total = got
                    assert_same_floats(total, oracle.add(inputs["x"], inputs["residual"]), "sum")
                assert_same_codes(got, oracle.quantize(produced, **mode))

    return check


def check_producer(on, producer, inputs, modes, **options):
    producer_checker(on, producer, modes, **options)(inputs)


def check_quantize(on, x, modes):
    check_producer(on, "quantize", {"x": x}, modes)


def assert_product(got, expected, out_dtype):
    """Each element is the exact one, give or take float32 roundings, rounded once to the dtype."""
    assert (got.shape, got.dtype) == (expected.exact.shape, np.dtype(out_dtype))
    low, high = (
        (expected.exact + sign * expected.slack).astype(oracle.F32).astype(out_dtype)
        for sign in (-1, 1)
    )
    got, low, high = (array.astype(oracle.F32, copy=False) for array in (got, low, high))
    _assert_none(~((low <= got) & (got <= high)), "product", got, expected.exact)


def relative_error(got, exact):
    return np.linalg.norm(got.astype(np.float64) - exact) / np.linalg.norm(exact)


def matmul_with_plan(a, b, bias=None, *, plan, **options):
    """`scaled_matmul` on the CUDA kernel that `plan` names, or on the usual one if it is empty."""
    return multiply("a", a, as_weight("b", b), bias, plan=plan, **options)


def gated_with_plan(a, weights, biases, *, plan, activation="silu", **options):
    products = [
        prepare_product("a", a, as_weight("w", w), bias, plan=plan, **options)
        for w, bias in zip(weights, biases, strict=True)
    ]
    return _run_gated(activation, products)


def check_matmul(on, maths, m, n, k, out_dtypes=("float32",), *, plan="", index=None):
    """Checks a product with a bias of the first output dtype. With `index`, `b` is a stack of 3."""
    a, b = data.operands(maths, m, n, k, stack=() if index is None else (3,))
    bias = data.floats((n,), out_dtypes[0])

    def run(a, b, bias, index):
        options = {"plan": plan, "fast_accum": maths == "fp8_fast", "index": index}
        return [matmul_with_plan(a, b, bias, out_dtype=dtype, **options) for dtype in out_dtypes]

    with case(f"{maths}, M, N, K = {m}, {n}, {k}, plan {plan!r}, index {index}"):
        on_device = None if index is None else np.array(index, np.int32)
        results = on.call(on.jit(run), a, b, bias, on_device)
        layer = b if index is None else data.layer_of(b, min(max(index, 0), 2))
        expected = oracle.scaled_matmul(a, layer, bias)
        for got, out_dtype in zip(results, out_dtypes, strict=True):
            assert_product(got, expected, out_dtype)
