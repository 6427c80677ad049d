"""What changes a Flax layer's product still does so after `quantize_model`, or is refused."""

import jax.numpy as jnp
import numpy as np
import pytest

from support import data
from support.checks import relative_error

nnx = pytest.importorskip("flax.nnx")

from jaxquant.flax import QuantizedLinear, quantize_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Qwix's use of Flax
X = data.floats((4, 16), "float32")
LAYERS = "linear", "general", "einsum"
ONES = nnx.initializers.ones


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(16, 16, rngs=rngs)
        self.general = nnx.LinearGeneral(16, (2, 8), rngs=rngs)
        self.einsum = nnx.Einsum("bhd,hdo->bo", (2, 8, 16), rngs=rngs)

    def __call__(self, x):
        return self.einsum(self.general(self.linear(x)))


def assert_close(got, expected):
    assert relative_error(np.asarray(got), np.asarray(expected)) < 0.03


@pytest.fixture
def qwix():
    return pytest.importorskip("qwix")


def with_lora(qwix, model, path):
    provider = qwix.LoraProvider(module_path=path, rank=2, alpha=2.0, lora_b_initializer=ONES)
    return qwix.apply_lora_to_model(model, provider, X, rngs=nnx.Rngs(1))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_a_qwix_adapter_is_left(qwix, name):
    model = with_lora(qwix, Net(), name)
    adapted = model(X)
    assert relative_error(np.asarray(Net()(X)), np.asarray(adapted)) > 0.3
    report = quantize_model(model, "int8")
    assert report.left == {name: "Qwix adds its LoRA adapter only to a float product"}
    assert set(report.converted) == set(LAYERS) - {name}
    assert_close(model(X), adapted)
    gradients = nnx.grad(lambda model: model(X).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert gradients(model)[name]["kernel_lora_b"][...].any()


@pytest.mark.parametrize("name", LAYERS)
def test_qwix_adapts_the_float_layers_of_a_quantised_model_and_no_other(qwix, name):
    model = Net()
    quantize_model(model, "int8", skip=name)
    assert_close(with_lora(qwix, model, name)(X), with_lora(qwix, Net(), name)(X))
    other = LAYERS[LAYERS.index(name) - 1]
    with pytest.raises(ValueError, match=f"cannot add a LoRA adapter to {other}"):
        with_lora(qwix, model, other)


def test_a_qwix_rule_that_quantises_again_is_reported(qwix):
    model = Net()
    quantize_model(model, "int8")
    rule = qwix.QuantizationRule(module_path="general", weight_qtype="int4")
    with pytest.warns(UserWarning, match="no effect on general"):
        qwix.quantize_model(model, qwix.PtqProvider([rule]), X)


def test_nnx_lora_wraps_a_layer_before_or_after():
    def wrap(layer):
        return nnx.LoRA(16, 2, 16, base_module=layer, b_initializer=ONES, rngs=nnx.Rngs(1))

    before, layer = wrap(Net().linear), Net().linear
    expected = before(X)
    assert quantize_model(before, "int8").converted == ("base_module",)
    quantize_model(layer, "int8")
    assert_close(before(X), expected)
    assert_close(wrap(layer)(X), expected)


def test_a_linear_that_is_an_adapter_stays_trainable():
    model = Net()
    model.linear.kernel = nnx.LoRAParam(model.linear.kernel[...])
    assert "LoRAParam" in quantize_model(model, "int8").left["linear"]
    assert list(nnx.state(model, nnx.LoRAParam)) == ["linear"]


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("linear", "dot_general"),
        ("linear", "promote_dtype"),
        ("general", "dot_general_cls"),
        ("einsum", "einsum_op"),
    ],
)
def test_a_hook_that_is_set_later_is_refused(name, hook):
    model = Net()
    quantize_model(model, "int8")
    setattr(getattr(model, name), hook, jnp.dot)
    with pytest.raises(ValueError, match=f"would ignore its {hook}"):
        model(X)


def test_a_hook_given_to_the_constructor_is_refused():
    with pytest.raises(ValueError, match="would ignore its dot_general"):
        QuantizedLinear(16, 4, scheme="int8", dot_general=jnp.dot, rngs=nnx.Rngs(0))(X)
