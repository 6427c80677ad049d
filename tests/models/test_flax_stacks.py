"""Layers that `nnx.vmap` has stacked along another axis than the first."""

import contextlib

import numpy as np
import pytest

from support import data
from support.checks import relative_error

nnx = pytest.importorskip("flax.nnx")

from jaxquant.flax import quantize_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = data.floats((2, 8), "float32")


def block(options):
    """In a stack of 4, the last kernel is [4, 4, 2, 8] along axis 0 and along axis 1."""
    return nnx.Sequential(
        nnx.Linear(8, 8, **options),
        nnx.LinearGeneral(8, (4, 2), **options),
        nnx.Einsum("bhd,hdo->bo", (4, 2, 8), **options),
    )


def stack(make, count, axis, scheme=None):
    def build(number):
        def init(key, shape, dtype):  # JAX's random numbers take seconds to compile
            return np.random.default_rng(0).standard_normal(shape, np.float32) / 4 + number / 16

        layer = make({"kernel_init": init, "bias_init": init, "rngs": nnx.Rngs(0)})
        if scheme:
            quantize_model(layer, scheme)
        return layer

    return nnx.vmap(build, out_axes=axis)(np.arange(count, dtype=np.float32))


def run(layers, axis):
    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)
    return np.asarray(scan(X, layers))


@pytest.mark.parametrize(("count", "axis"), [(3, 1), (4, 1), (8, 1), (3, -1)])
def test_a_stack_along_an_inner_axis_is_left(count, axis):
    with pytest.warns(UserWarning, match="With example="):
        report = quantize_model(stack(block, count, axis), "int8")
    assert report.converted == ()
    assert ["stacked along an inner axis" in reason for reason in report.left.values()] == [
        True
    ] * 3


def test_the_other_layers_tell_that_a_stack_is_in_front():
    layers = stack(block, 4, 0)
    expected = run(layers, 0)
    assert len(quantize_model(layers, "int8").converted) == 3
    assert relative_error(run(layers, 0), expected) < 0.05


@pytest.mark.parametrize("axis", [0, 1])
def test_the_bias_tells_where_the_kernel_cannot(axis):
    layers = stack(lambda options: nnx.Linear(4, 8, **options), 4, axis)
    with pytest.warns(UserWarning, match="With example=") if axis else contextlib.nullcontext():
        assert bool(quantize_model(layers, "int8").left) == (axis == 1)


def test_a_stack_that_no_shape_tells_about_is_taken_to_be_in_front_with_a_warning():
    layers = stack(lambda options: nnx.Linear(8, 8, **options), 8, 0)
    expected = run(layers, 0)
    with pytest.warns(UserWarning, match="does not tell which axis") as warned:
        assert quantize_model(layers, "int8").converted == ("",)
    assert warned[0].filename == __file__
    assert relative_error(run(layers, 0), expected) < 0.05


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_layers_that_are_quantised_before_they_are_stacked_take_axis_1(scheme):
    layers = stack(block, 3, 1, scheme)
    np.testing.assert_array_equal(run(layers, 1), run(stack(block, 3, 0, scheme), 0))
    assert relative_error(run(layers, 1), run(stack(block, 3, 1), 1)) < 0.2
    with pytest.raises(ValueError, match="stacked along an inner axis"):
        layers.layers[0].kernel[...]
