"""`shard_map` over an array whose groups straddle the shards: one device's result, or an error."""

import pickle

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxquant as jq

from support import data
from support.checks import assert_same_bits
from support.targets import JaxTarget

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SPLIT = "groups of 128 along an axis that shard_map has changed from 960 to 240"
ROWS, COLUMNS = P("model"), P(None, "model")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with JaxTarget("cpu").as_default():
        yield


def mapped(function, in_specs, out_specs, **options):
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def weight(n, k):
    return jq.quantize_weight(data.floats((n, k)), "fp8-block", contract_axes=1)


def assert_same(got, expected):
    assert_same_bits(np.asarray(got), np.asarray(expected))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "use",
    [
        jq.linear,
        jax.jit(jq.linear),
        lambda x, w: jq.linear(x, jq.pack(w)),
        lambda x, w: jq.scaled_matmul(jq.quantize(x, "fp8", group=(1, 128)), w),
        lambda x, w: jq.dequantize(jax.tree.map(lambda leaf: leaf, w)),
    ],
    ids=["linear", "inner jit", "pack", "scaled_matmul", "dequantize"],
)
def test_a_weight_whose_blocks_are_split_is_refused(use, transform, check_vma):
    for shape, specs in (((960, 256), (P(), ROWS)), ((256, 960), (COLUMNS, COLUMNS))):
        function = transform(mapped(use, specs, COLUMNS, check_vma=check_vma))
        with pytest.raises(ValueError, match=SPLIT):
            function(data.floats((4, shape[1])), weight(*shape))


def test_packed_weights_stacks_and_activations_too():
    x, w = data.floats((4, 960)), weight(960, 960)
    mesh = jax.make_mesh((4,), "m", (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    packed = jq.pack(jax.device_put(w, jax.NamedSharding(mesh, P())))
    with pytest.raises(ValueError, match=SPLIT):
        mapped(jq.linear, (P(), ROWS), COLUMNS)(x, packed)
    with pytest.raises(ValueError, match=SPLIT):
        mapped(jax.vmap(jq.dequantize), COLUMNS, COLUMNS)(jax.tree.map(lambda a: a[None], w))
    for rows, spec in ((x, COLUMNS), (x[0], ROWS)):
        with pytest.raises(ValueError, match=SPLIT):
            mapped(jq.dequantize, spec, spec)(jq.quantize(rows, "int8", group=(1, 128)))


@pytest.mark.parametrize("shape", [(1024, 240), (512, 960)])
def test_an_uneven_axis_that_is_not_sharded_is_no_concern(shape):
    x, w = data.floats((4, shape[1])), weight(*shape)
    assert_same(jax.jit(mapped(jq.linear, (P(), ROWS), COLUMNS))(x, w), jq.linear(x, w))
    assert_same(jax.jit(mapped(jq.linear, (ROWS, P()), ROWS))(x, w), jq.linear(x, w))


def test_shards_that_are_gathered_again_are_whole():
    def gathered(x, w):
        return jq.linear(x, jax.tree.map(lambda a: jax.lax.all_gather(a, "model", tiled=True), w))

    x, w = data.floats((4, 256)), weight(960, 256)
    assert_same(jax.jit(mapped(gathered, (ROWS, ROWS), ROWS))(x, w), jq.linear(x, w))
    assert_same(jq.dequantize(jax.jit(mapped(lambda w: w, ROWS, ROWS))(w)), jq.dequantize(w))


def test_shards_that_are_quantised_apart_can_be_used_only_apart():
    def quantize(kernel):
        return jq.quantize_weight(kernel, "fp8-block", contract_axes=1)

    kernel = data.floats((960, 256))
    w = jax.jit(mapped(quantize, ROWS, ROWS))(kernel)
    expected = np.concatenate([jq.dequantize(quantize(part)) for part in np.split(kernel, 4)])
    assert_same(jax.jit(mapped(jq.dequantize, ROWS, ROWS))(w), expected)
    with pytest.raises(ValueError, match="from 240 to 960"):
        jq.dequantize(w)


def test_arrays_that_come_in_apart_get_a_warning_if_their_shapes_allow_a_split():
    def build(values, scale):
        return jq.dequantize(jq.Quantized(values, scale, group=(128, 128)))

    function = jax.jit(mapped(build, ROWS, ROWS))
    w = weight(960, 256)
    with pytest.warns(UserWarning, match="Pass the Quantized itself"):
        function(w.values, w.scale)
    w = weight(512, 960)
    assert_same(function(w.values, w.scale), jq.dequantize(w))


def test_an_uneven_weight_has_the_structure_of_any_other():
    w = weight(960, 240)
    structure = jax.tree.structure(w)
    assert structure == jax.tree.structure(weight(128, 128))
    assert b"split_groups" not in pickle.dumps(structure)
    pytest.importorskip("flatbuffers")
    options = {"platforms": ["cpu"], "disabled_checks": jq.export_checks()}
    exported = jax.export.export(jax.jit(jq.dequantize), **options)(w)
    assert_same(jax.export.deserialize(exported.serialize()).call(w), jq.dequantize(w))


@pytest.mark.parametrize(
    ("outputs", "axis", "works"), [((960,), 0, False), ((4, 256), 1, False), ((4, 256), 0, True)]
)
def test_a_flax_layer(outputs, axis, works):
    nnx = pytest.importorskip("flax.nnx")
    from jaxquant.flax import QuantizedLinearGeneral

    layer = QuantizedLinearGeneral(
        16, outputs, use_bias=False, scheme="fp8-block", rngs=nnx.Rngs(0)
    )
    leaves, structure = jax.tree.flatten(layer)
    specs = [ROWS if leaf.dtype == "float32" else P(*[None] * axis, "model") for leaf in leaves]
    x = data.floats((2, 16), "float32")
    function = mapped(lambda own: structure.unflatten(own)(x), (specs,), COLUMNS)
    if works:
        assert_same(jax.jit(function)(leaves), layer(x))
    else:
        with pytest.raises(ValueError, match="splits its 128 x 128 blocks"):
            function(leaves)
