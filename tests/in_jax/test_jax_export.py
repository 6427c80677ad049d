"""Programs that outlive their process: `jax.export` and the compilation cache."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _core

from support import data, model
from support.checks import assert_same_bits, relative_error
from support.processes import run_python


def export(function, *specs, **options):
    pytest.importorskip("flatbuffers")
    exported = jax.export.export(jax.jit(function), disabled_checks=jq.export_checks(), **options)
    return jax.export.deserialize(exported(*specs).serialize())


@pytest.mark.only("jax")
def test_symbolic_batch_size(on):
    others = on.put(model.inputs())
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 264"), others.pop("x").dtype)
    exported = export(lambda x: model.run(x, **others), spec, platforms=[on.platform])
    for rows in (1, 70):
        x = on.put(data.floats((rows, 264)))
        expected = on.get(model.run(x, **others))
        for got, wanted in zip(on.get(exported.call(x)), expected, strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.only("jax")
@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_symbolic_vmap_and_gradient_for_several_platforms(on, scheme):
    w = jq.quantize_weight(on.put(data.floats((130, 200))), scheme, contract_axes=1)

    def function(x):
        q = jq.quantize(x, "fp8", group=(2, 128))
        return jax.grad(lambda x: (jq.linear(x, w) ** 2).sum())(x) + jq.dequantize(q)

    platforms = ["cpu", "tpu", *(["cuda"] if _core.cuda_version else [])]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, tokens, 200"), "float32")
    exported = export(jax.vmap(function), spec, platforms=platforms)
    x = on.put(data.floats((2, 3, 200), "float32"))
    assert relative_error(on.get(exported.call(x)), on.get(jax.vmap(function)(x))) < 1e-6


CACHED = """
import jax, numpy as np, jaxquant as jq

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
x = np.arange(64, dtype=np.float32).reshape(8, 8) % 7
placements = [jax.devices()[0]] + [
    jax.NamedSharding(jax.make_mesh((2,), ("rows",), (kind,)), jax.P("rows"))
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto)
]
for placement in placements:
    placed = jax.device_put(x, placement)
    for flag in (False, True):  # the programs differ only in an option
        hits.clear()
        scale = jax.jit(lambda x: jq.quantize(x, "fp8", power_of_two=flag).scale)(placed)
        print(any(hits), round(np.asarray(scale).max() * 448))
"""


def test_persistent_compilation_cache(tmp_path):
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    assert run_python(CACHED, **environment).splitlines() == ["False 6", "False 7"] * 3
    assert run_python(CACHED, **environment).splitlines() == ["True 6", "True 7"] * 3


def test_export_needs_the_checks():
    with pytest.raises(ValueError, match="jaxquant_quantize_v1"):
        jax.export.export(jax.jit(lambda x: jq.quantize(x, "int8")), platforms=["cpu"])(
            np.ones(8, np.float32)
        )


@pytest.mark.only("jax")
@pytest.mark.parametrize("packed", [False, True])
def test_a_weight_can_be_an_argument_of_a_stored_program(on, packed):
    x, w = on.put((data.floats((3, 32)), data.operand((8, 32), "int8")))
    w = jq.pack(w) if packed else w
    exported = export(jq.linear, x, w, platforms=[on.platform])
    assert_same_bits(on.get(exported.call(x, w)), on.get(jq.linear(x, w)))
