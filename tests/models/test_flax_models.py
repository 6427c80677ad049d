"""`jaxquant.flax.quantize_model`, and the layers that it makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import oracle
from support.checks import assert_same_bits, relative_error

nnx = pytest.importorskip("flax.nnx")

from jaxquant import flax as jqf  # noqa: E402
from jaxquant.flax import quantize_model  # noqa: E402

pytestmark = pytest.mark.only("jax")
SCHEMES = ("int8", "fp8", "fp8-block")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def options(seed=0, **more):
    """NumPy's random numbers need no compiling."""

    def init(key, shape, dtype):
        return jnp.asarray(noise(*shape, seed=seed), dtype) / 8

    return {"rngs": nnx.Rngs(0), "kernel_init": init, "bias_init": init, **more}


class Net(nnx.Module):
    def __init__(self, scheme=None, seed=0, up=(), down=()):
        self.up = nnx.LinearGeneral(160, (4, 64), **options(seed, kernel_metadata=dict(up)))
        self.down = nnx.Einsum(
            "...hd,hdo->...o", (4, 64, 8), **options(seed, kernel_metadata=dict(down))
        )
        self.out = nnx.LoRALinear(
            8, 8, lora_rank=2, b_initializer=nnx.initializers.ones, **options(seed)
        )
        if scheme:
            quantize_model(self, scheme)

    def __call__(self, x, **sharding):
        return self.out(self.down(nnx.relu(self.up(x)), **sharding))


call = nnx.jit(lambda model, x: model(x))

LAYERS = {
    "linear": (lambda: nnx.Linear(160, 136, **options()), (2, 3, 160)),
    "vector": (lambda: nnx.Linear(16, 8, **options(use_bias=False, dtype=jnp.bfloat16)), (16,)),
    "general": (lambda: nnx.LinearGeneral((3, 5), (2, 4), axis=(-1, 0), **options()), (3, 6, 5)),
    "batched": (lambda: nnx.LinearGeneral(16, 4, batch_axis={0: 3}, **options()), (3, 2, 16)),
    "einsum": (
        lambda: nnx.Einsum("b...d,ndh->hb...n", (3, 16, 5), (5, 3), **options()),
        (2, 4, 16),
    ),
    "experts": (lambda: nnx.Einsum("bed,dfe->bfe", (16, 5, 3), (5, 3), **options()), (2, 3, 16)),
}


@pytest.mark.parametrize(
    ("name", "scheme"), [*((name, "int8") for name in LAYERS), ("experts", "fp8-block")]
)
def test_a_layer_gives_what_the_float_one_did(on, name, scheme):
    make, shape = LAYERS[name]
    layer, x = make(), noise(*shape, seed=1)
    kernel, exact = on.get(layer.kernel[...]), on.get(call(layer, x))
    assert quantize_model(layer, scheme).converted == ("",)
    assert type(layer) in (jqf.QuantizedLinear, jqf.QuantizedLinearGeneral, jqf.QuantizedEinsum)
    out = on.get(call(layer, x))
    assert (out.shape, out.dtype) == (exact.shape, exact.dtype)
    tolerance = 0.02 if scheme == "int8" else 0.06
    assert 0 < relative_error(out.astype(np.float32), exact.astype(np.float32)) < tolerance
    assert layer.kernel.shape == kernel.shape
    assert relative_error(on.get(layer.kernel[...]), kernel) < tolerance


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_state_has_the_layout_that_it_always_has(scheme):
    layer = jqf.QuantizedEinsum(
        "bhd,hdnf->bnf", (5, 32, 2, 70), (2, 70), scheme=scheme, **options()
    )
    expected = oracle.quantize_weight((noise(5, 32, 2, 70) / 8).reshape(160, 140).T, scheme)
    state = nnx.to_pure_dict(nnx.state(layer))
    assert sorted(state) == ["bias", "kernel"]
    codes = np.asarray(state["kernel"].pop(scheme.removesuffix("-block")))
    assert_same_bits(codes, expected.values.reshape(2, 70, 5, 32))
    ((name, scale),) = state["kernel"].items()
    assert name == ("block_scale" if scheme == "fp8-block" else "channel_scale")
    shape = (2, 2) if scheme == "fp8-block" else (2, 70)
    assert_same_bits(np.asarray(scale), expected.scale.reshape(shape))


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_orbax_restores_into_an_abstract_model(scheme, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    model = Net(scheme, seed=3)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: Net(scheme)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "state", nnx.state(Net("fp8")))
    assert_same_bits(*(np.asarray(call(each, noise(2, 160))) for each in (restored, model)))


def test_lora_stays_and_trains_while_the_codes_do_not():
    optax = pytest.importorskip("optax")
    model, x = Net("int8"), noise(4, 160)
    assert isinstance(model.out, nnx.LoRALinear)
    assert isinstance(model.out, jqf.QuantizedLinear)
    assert relative_error(np.asarray(call(model, x)), np.asarray(call(Net(), x))) < 0.05
    trained = {path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    assert {path[-1] for path in trained} == {"bias", "lora_a", "lora_b"}

    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(10)]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_layers_stacked_by_vmap_run_under_scan(scheme):
    stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    run = nnx.jit(nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry))
    exact = np.asarray(run(noise(2, 16), stack))
    quantize_model(stack, scheme)
    assert 0 < relative_error(np.asarray(run(noise(2, 16), stack)), exact) < 0.1


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_shardings_are_kept(scheme, axis_type):
    x = noise(2, 160)
    exact = np.asarray(call(Net(scheme), x))
    types = (getattr(jax.sharding.AxisType, axis_type),)
    mesh = jax.make_mesh((2,), ("model",), types, devices=jax.devices("cpu")[:2])
    up, down = {"out_sharding": (None, "model", None)}, {"out_sharding": ("model", None, None)}
    with jax.set_mesh(mesh):
        model = Net(scheme, up=up, down=down)
        abstract = nnx.eval_shape(lambda: Net(scheme, up=up, down=down))
        name = scheme.removesuffix("-block")
        for each in (model, abstract):
            for layer, spec in (
                (each.up, ("model", None, None)),
                (each.down, (None, "model", None)),
            ):
                codes = getattr(layer.kernel, name)
                assert tuple(codes.get_metadata("out_sharding")) == spec
                assert codes.get_value().sharding.spec == jax.P(*spec)
        if scheme == "int8":
            assert model.up.kernel.channel_scale[...].sharding.spec == jax.P("model", None)
        program = jax.jit(Net.__call__).lower(model, x).compile()
        assert "all-gather" not in program.as_text()
        assert relative_error(np.asarray(program(model, x)), exact) < 1e-2


def test_what_cannot_be_converted_is_left_with_its_reason():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * x @ self.kernel[...]

    def linear(**more):
        return nnx.Linear(8, 8, **options(**more))

    model = nnx.Dict(
        embed=nnx.Embed(8, 8, rngs=nnx.Rngs(0)),
        attention=nnx.MultiHeadAttention(2, 8, decode=False, **options()),
        own=Doubled(8, 8, **options()),
        hooked=linear(dot_general=lambda *args, **kwargs: 0),
        normed=nnx.WeightNorm(linear(), rngs=nnx.Rngs(0)),
        gain=nnx.Einsum("bd,d->bd", (8,), **options()),
        reverse=nnx.Einsum("bo,io->bi", (8, 8), **options()),
        blocks=nnx.List([linear(), linear()]),
        **{name: linear() for name in ("head", "first", "twin", "forward")},
    )
    model.head.kernel = model.embed.embedding
    model.twin.kernel = model.first.kernel
    model.reverse.kernel = model.forward.kernel
    model.alias = model.blocks[0]
    x = noise(3, 8)
    exact = np.asarray(call(model.attention, x))
    report = quantize_model(model, "int8", skip=["blocks"])
    attention = {f"attention.{name}" for name in ("query", "key", "value", "out")}
    assert set(report.converted) == {"first", "twin", *attention}
    assert model.twin.kernel is model.first.kernel
    assert model.head.kernel is model.embed.embedding
    assert relative_error(np.asarray(call(model.attention, x)), exact) < 0.03
    for line in (
        "head: its weight is tied to embed.embedding",
        "alias: its weight is tied to blocks.0",
        "blocks.* (2 layers): it matches skip",
        "embed: flax.nnx.nn.linear.Embed is not an nnx.Linear",
        "own: it has its own __call__",
        "hooked: it has its own dot_general",
        "normed.layer_instance: flax.nnx.nn.normalization.WeightNorm rewrites its kernel",
        "gain: 'bd,d->bd' is not a product of matrices",
        "reverse: its kernel is tied to one that is used another way",
    ):
        assert f"\n  {line}" in str(report)
    assert quantize_model(model, "fp8").left["first"] == "it is already quantised"


def test_bad_arguments_are_refused():
    model = Net()
    with pytest.raises(ValueError, match="scheme must be"):
        quantize_model(model, "int4")
    with pytest.raises(ValueError, match="'head', which matches no path"):
        quantize_model(model, "int8", skip="head")
    with pytest.raises(TypeError, match=r"flax\.nnx\.Module"):
        quantize_model(nnx.state(model), "int8")
    with pytest.raises(TypeError, match="model is abstract"):
        quantize_model(nnx.eval_shape(Net), "int8")
    assert len(quantize_model(model, "int8").converted) == 3
    with pytest.raises(ValueError, match=r"must be \(4, 64\)"):
        model.down(noise(2, 64, 4))
    with pytest.raises(ValueError, match="in another way"):
        model.down(noise(2, 8), "bo,hdo->bhd")


@pytest.mark.parametrize("saved", SCHEMES)
@pytest.mark.parametrize("loaded", SCHEMES)
def test_update_takes_only_the_state_of_the_same_scheme(saved, loaded):
    source = jqf.QuantizedLinear(8, 8, scheme=saved, **options(1))
    layer = jqf.QuantizedLinear(8, 8, scheme=loaded, **options())
    if saved == loaded:
        nnx.update(layer, nnx.state(source))
        assert_same_bits(np.asarray(layer.kernel[...]), np.asarray(source.kernel[...]))
    else:
        with pytest.raises(ValueError, match=f"but a kernel in {loaded} holds"):
            nnx.update(layer, nnx.state(source))


@pytest.mark.parametrize(
    "read",
    [
        lambda kernel: kernel.get_value(),
        lambda kernel: kernel.T,
        lambda kernel: kernel.astype("bfloat16").reshape(kernel.size // kernel.ndim, -1),
        lambda kernel: jnp.ones((2, 8)) @ kernel,
        lambda kernel: 1 - 2 * kernel + (-kernel) / 4,
        lambda kernel: kernel * kernel,
        np.asarray,
    ],
)
def test_a_kernel_reads_like_the_float_variable(read):
    kernel = jqf.QuantizedLinear(8, 4, scheme="int8", rngs=nnx.Rngs(0)).kernel
    np.testing.assert_array_equal(read(kernel), read(nnx.Param(kernel[...])))
    assert not hasattr(kernel, "set_value")


@pytest.mark.parametrize(
    "write",
    [
        "layer.kernel = new",
        "layer.kernel = nnx.Param(new)",
        "layer.kernel += new",
        "layer.set_attributes(kernel=new)",
        "layer.kernel[...] = new",
        "layer.kernel[0] *= 2",
        "layer.kernel.value = new",
        "layer.kernel.raw_value = new",
        "layer.kernel.quantized = layer.kernel.quantized",
        "layer.kernel.set_value(new)",
        "layer.kernel.set_raw_value(new)",
        "layer.kernel.copy_from(nnx.Param(new))",
        "layer.kernel.update_from_state(nnx.Param(new))",
    ],
)
def test_writing_to_a_kernel_is_refused(write):
    model = Net("int8")
    for layer in (model.up, model.down, model.out):
        before = layer.kernel[...]
        with pytest.raises((AttributeError, TypeError), match="kernel cannot be assigned to"):
            exec(write, {"layer": layer, "new": before + 1, "nnx": nnx})
        assert_same_bits(np.asarray(layer.kernel[...]), np.asarray(before))


def test_a_kernel_may_be_replaced_by_a_quantised_one():
    layer, other = (jqf.QuantizedLinear(8, 8, scheme="int8", **options(seed)) for seed in (0, 1))
    layer.kernel, layer.bias = other.kernel, other.bias
    assert_same_bits(np.asarray(layer(noise(2, 8))), np.asarray(other(noise(2, 8))))
