"""`quantize_model` with an example, and `requantize`, on NNX models."""

import copy
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxquant as jq

from support import hlo, meshes
from support.checks import assert_same_bits
from support.programs import assert_close, normal, weight

nnx = pytest.importorskip("flax.nnx")

from jaxquant.flax import quantize_model, requantize  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::UserWarning")

D = 64
X = normal(4, D)


class Model(nnx.Module):
    """It has a bare parameter, a stack along axis 1, one of Flax's layers, and some state."""

    def __init__(self, seed=0):
        self.bare = nnx.Param(jnp.asarray(weight(D, 2, 48, seed=seed)))
        self.stack = nnx.Param(jnp.asarray(weight(96, 3, 96, seed=seed)))
        self.out = nnx.Linear(96, D, rngs=nnx.Rngs(seed), bias_init=nnx.initializers.normal(0.1))
        self.calls = nnx.Cache(jnp.int32(0))

    def embed(self, x):
        return jnp.einsum("td,dnh->tnh", x, self.bare[...]).reshape(len(x), -1)

    def __call__(self, x, *, gain=1.0):
        self.calls[...] += 1
        stack = self.stack[...].swapaxes(0, 1)
        x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), self.embed(x), stack)[0]
        return gain * self.out(x)


def converted(scheme="int8", seed=0, **options):
    model = Model(seed)
    quantize_model(model, scheme, **{"example": (X,)} | options)
    return model


@jax.jit
def call(model):
    return nnx.clone(model)(X)


def assert_same_results(first, second):
    assert_same_bits(np.asarray(call(first)), np.asarray(call(second)))


def test_the_model_changes_in_place_and_keeps_its_state():
    model = Model()
    report = quantize_model(model, "int8", example=(X,))
    assert (report.converted, report.share) == (("bare", "out.kernel", "stack"), 1)
    assert isinstance(model, Model)
    assert_close(model(X, gain=2.0), 2 * call(Model()))
    nnx.jit(lambda model: model(X))(model)
    assert model.calls[...] == 2
    assert hlo.kernels(call.lower(model).compile()) == ["linear"] * 3
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same_results(twin, model)


class Decoder(nnx.Module, pytree=False):
    """It keeps its state in plain attributes and in its argument, and its layers in a list."""

    def __init__(self):
        self.layers, self.position, self.total = [nnx.Param(jnp.asarray(weight(D, D)))], 0, None

    def __call__(self, x, cache):
        self.position += 1
        cache["keys"].append(x @ self.layers[0] + cache.pop("first", 0))
        cache["last"] = self.position * sum(cache["keys"])
        if self.total is None:
            self.total = nnx.Cache(jnp.zeros_like(x))
        self.total[...] += cache["last"]


def test_what_a_call_assigns_to_is_kept():
    def decode(model):
        cache = {"keys": [], "first": X}
        for _ in range(2):
            model(X, cache)
        assert (model.position, list(cache)) == (2, ["keys", "last"])
        return cache, model.total[...]

    model = Decoder()
    quantize_model(model, "int8", example=(X, {"keys": []}))
    assert_close(decode(model), decode(Decoder()))


def test_other_methods_and_submodules_get_floats_and_a_warning():
    model, floats = converted(), Model()
    with pytest.warns(UserWarning, match="bare is dequantised"):
        assert_close(model.embed(X), floats.embed(X))
    with pytest.warns(UserWarning, match=r"out\.kernel is dequantised"):
        assert_close(model.out(normal(2, 96)), floats.out(normal(2, 96)))
    with pytest.raises(TypeError, match="cannot be assigned to"):
        model.bare[...] = floats.bare[...]


def test_bad_calls_leave_the_model_as_it_was():
    model = Model()
    with pytest.raises(TypeError, match="example must be a tuple"):
        quantize_model(model, "int8", example=X)
    with pytest.raises(ValueError, match="no weight to convert"):
        quantize_model(model, "int8", example=(X,), skip="*")
    with pytest.raises(TypeError, match="model is abstract"):
        quantize_model(nnx.eval_shape(Model), "int8", example=(X,))
    assert type(model) is Model
    assert_same_results(model, Model())


def test_each_float_weight_is_freed_before_the_next_is_quantised(monkeypatch):
    from jaxquant.flax import _variable

    def floats():
        return sum(a.shape in ((D, 2, 48), (96, 3, 96), (96, D)) for a in jax.live_arrays())

    encode, counts = _variable.encode, []
    monkeypatch.setattr(_variable, "encode", lambda *a: counts.append(floats()) or encode(*a))
    converted("fp8-block")
    assert [counts[0] - count for count in counts] == [0, 1, 2]


def train_adapters(model, x):
    """Asserts that the adapters, whose second factors start at zero, apply and get gradients."""
    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)

    @jax.jit
    @jax.value_and_grad
    def loss(adapters):
        return jnp.mean(nnx.merge(graph, adapters, rest, copy=True)(x) ** 2)

    before, gradients = loss(adapters)
    after, gradients = loss(jax.tree.map(lambda a, g: a - 0.01 * g, adapters, gradients))
    assert after < before
    assert len(jax.tree.leaves(gradients)) == 2
    assert all(gradient.any() for gradient in jax.tree.leaves(gradients))


def with_lora(model, rank):
    model.out = nnx.LoRA(96, rank, D, base_module=model.out, rngs=nnx.Rngs(1))
    return model


def with_qwix(model, rank):
    qwix = pytest.importorskip("qwix")
    provider = qwix.LoraProvider(module_path="out", rank=rank, alpha=rank)
    return qwix.apply_lora_to_model(model, provider, X, rngs=nnx.Rngs(1))


@pytest.mark.parametrize("adapt", [with_lora, with_qwix])
def test_adapters_of_any_rank_stay_float_and_train(adapt):
    model = adapt(Model(), 128)
    report = quantize_model(model, "int8", example=(X,))
    assert (len(report.converted), len(report.left)) == (3, 2)
    assert all("adapter" in reason for reason in report.left.values())
    assert hlo.kernels(call.lower(model).compile()) == ["linear"] * 3
    train_adapters(model, X)


@pytest.mark.parametrize("adapt", [with_lora, with_qwix])
def test_an_adapter_that_is_added_later_trains(adapt):
    model = adapt(converted(), 4)
    assert hlo.kernels(call.lower(model).compile()) == ["linear"] * 3
    train_adapters(model, X)


def test_orbax_restores_it(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    model = converted("fp8-block", seed=1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        checkpointer.wait_until_finished()
        graph, abstract = nnx.split(nnx.eval_shape(lambda: converted("fp8-block")))
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    assert_same_results(restored, model)


@pytest.mark.parametrize("options", [{}, {"example": None}])
def test_requantize_reuses_the_codes_memory_and_compiles_nothing_again(options):
    warnings.filterwarnings("ignore", "quantize_model has only")
    model, trainer = converted("fp8-block", **options), Model(1)
    address = model.out.kernel.fp8[...].unsafe_buffer_pointer()
    call(model)
    requantize(model, trainer)
    assert model.out.kernel.fp8[...].unsafe_buffer_pointer() == address
    assert_same_results(model, converted("fp8-block", 1, **options))
    state = nnx.state(Model(2), nnx.Param)
    with jax.no_tracing(True):
        requantize(model, state)
        call(model)
    assert_same_results(model, converted("fp8-block", 2, **options))


@pytest.mark.parametrize("options", [{}, {"example": None}])
def test_requantize_fills_an_abstract_model(options):
    warnings.filterwarnings("ignore", "quantize_model has only")
    model = nnx.eval_shape(lambda: converted(**options))
    requantize(model, Model(1))
    model.calls = nnx.Cache(jnp.int32(0))
    assert_same_results(model, converted(seed=1, **options))


def test_requantize_mends_a_clone_whose_trainer_was_donated():
    trainer = Model()
    model = nnx.clone(trainer)
    quantize_model(model, "int8", example=(X,))
    trainer.out.bias[...].delete()
    requantize(model, Model(1))
    assert_same_results(model, converted(seed=1))


def test_requantize_takes_codes_as_they_are():
    model, source = converted(), nnx.to_pure_dict(nnx.state(Model(1), nnx.Param))
    source["stack"] = jq.quantize_weight(source["stack"], "int8", contract_axes=0, batch_axes=1)
    source["out.kernel"] = jq.quantize_weight(source["out"].pop("kernel"), "int8", contract_axes=0)
    requantize(model, source)
    assert_same_results(model, converted(seed=1))


def test_requantize_refuses_another_model_by_name_and_loses_nothing():
    model, wider, longer = converted(), Model(1), Model(1)
    wider.stack, longer.extra = nnx.Param(jnp.ones((96, 4, 96))), nnx.Param(jnp.ones(3))
    for source, message in [
        (wider, r"stack must be like float32\[96, 3, 96\]"),
        (longer, "source has extra"),
        (converted(), "source must be in float, but bare is quantised"),
    ]:
        with pytest.raises(ValueError, match=message):
            requantize(model, source)
    assert_same_results(model, converted())


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_shardings_are_kept_through_a_refresh(kind):
    mesh = meshes.make_mesh(kind)

    class Sharded(nnx.Module):
        def __init__(self, seed, spec, mesh=mesh):
            self.w = nnx.Param(meshes.shard(mesh, weight(D, 4, 32, seed=seed), *spec))

        def __call__(self, x):
            return jnp.einsum("td,dnh->tnh", x, self.w[...])

    elsewhere = jax.make_mesh((2,), ("data",), mesh.axis_types[:1], devices=mesh.devices[1, :2])
    with jax.set_mesh(elsewhere):
        distant = Sharded(2, P("data"), elsewhere)
    with jax.set_mesh(mesh):
        model, trainer = Sharded(0, P(None, "model")), Sharded(1, P("data"))
        quantize_model(model, "int8", example=(X,))
        requantize(model, distant)
        assert_close(model(X), np.einsum("td,dnh->tnh", X, weight(D, 4, 32, seed=2)))
        requantize(model, trainer)
    got, collectives = meshes.run(mesh, lambda model: model(X), model)
    assert_close(got, np.einsum("td,dnh->tnh", X, weight(D, 4, 32, seed=1)))
    assert meshes.has_spec(got, None, "model")
    assert collectives == []
