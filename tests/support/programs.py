"""Runs a function of weights in float and through `quantize_fn`."""

import jax
import numpy as np

import jaxquant as jq

from support.checks import relative_error

# The relative error of a few products in a row. A wrong layer, scale or order gives about 1.
TOLERANCE = {"int8": 0.03, "fp8": 0.1, "fp8-block": 0.1}


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def weight(*shape, seed=0):
    """Its size varies along every axis, so that no scale can stand for another."""
    values, random = normal(*shape, seed=seed), np.random.default_rng(seed)
    for axis, size in enumerate(shape):
        values *= np.expand_dims(random.uniform(0.5, 1.5, size), tuple(range(1, len(shape) - axis)))
    return values / np.float32(max(shape) ** 0.5)


def report_of(fn, params, *args, scheme="int8", **options):
    """Nothing is compiled."""

    def convert(params):
        return jq.quantize_params(fn, params, *args, scheme=scheme, **options)[1]

    return jax.eval_shape(convert, params)


def assert_close(got, exact, scheme="int8"):
    pairs = jax.tree.leaves_with_path(got), jax.tree.leaves(exact)
    for (path, found), wanted in zip(*pairs, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), path
        error = relative_error(*(np.asarray(each, "float32") for each in (found, wanted)))
        assert error < TOLERANCE[scheme], (path, error)


def check_in_8_bits(fn, params, *args, scheme="int8", transform=lambda fn: fn):
    """Asserts that every matrix is converted and the results are close, in one compilation."""

    def both(params, *args):
        qparams, report = jq.quantize_params(fn, params, *args, scheme=scheme)
        return report, transform(jq.quantize_fn(fn))(qparams, *args), transform(fn)(params, *args)

    report, got, exact = jax.jit(both)(params, *args)
    assert report.left == {}
    assert_close(got, exact, scheme)
    return got, exact
