"""Files that the first release wrote open, and give what they gave then. See write_files.py."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle, stored
from support.checks import assert_same_bits, relative_error
from support.processes import run_python

FOLDER = Path(__file__).parent.parent / "data/stored/v1"
TARGETS = "quantize dequantize scaled_matmul sum_rows linear transpose panel_matmul".split()  # noqa: SIM905


def expected(name):
    return list(np.load(FOLDER / f"{name}.npz").values())


def assert_as_then(name, results):
    for got, then in zip(stored.as_floats(results), expected(name), strict=True):
        assert_same_bits(got, then, name)


def program(name):
    pytest.importorskip("flatbuffers")
    return jax.export.deserialize(bytearray((FOLDER / f"{name}.jax").read_bytes()))


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


@pytest.mark.only("jax")
@pytest.mark.parametrize("target", TARGETS)
def test_exported_jax_programs(on, target):
    if target == "panel_matmul" and on.platform != "cpu":
        pytest.skip("panels are for the CPU")
    exported = program(target)
    assert f"jaxquant_{target}_v1" in exported.mlir_module()
    arguments = stored.program_arguments(lambda each: jax.device_put(each, on.device))[target]
    assert_as_then(target, exported.call(*arguments))


@pytest.mark.only("jax")
@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_exported_programs_make_do_with_the_scratch_that_they_declared(on, scheme):
    exported = program(f"any_rows_{scheme}")
    w = jq.quantize_weight(on.put(data.floats(stored.DEEP)), scheme, contract_axes=1)
    group = (1, 128) if scheme == "fp8-block" else (1, -1)
    for rows in (1, 40, 130, 600):
        x = data.floats((rows, stored.DEEP[1]))
        a = oracle.quantize(x, scheme.removesuffix("-block"), group=group)
        exact = oracle.scaled_matmul(a, on.get(w)).exact
        assert relative_error(on.get(exported.call(on.put(x), w)), exact) < 2**-8


@pytest.mark.only("jax", "cpu")
def test_pickled_weights(on):
    assert_as_then("objects", stored.use_objects(unpickled("objects.pickle")))


def test_a_pickle_opens_before_jaxquant_is_imported():
    script = f"import pickle; print(pickle.load(open({str(FOLDER / 'objects.pickle')!r}, 'rb')))"
    assert "Quantized(int8[24, 40]" in run_python(script, JAX_PLATFORMS="cpu")


@pytest.mark.only("torch")
def test_torch_models_and_states(on):
    import torch

    from jaxquant.torch import quantize_model

    x = stored.torch_input().to(on.device)
    saved = torch.load(FOLDER / "model.pt", on.device, weights_only=False)
    assert saved["report"].converted == ("0", "1")
    assert "Converted to int8: 2" in str(saved["report"])
    assert_as_then("model", on.get(saved["model"](x)))

    model = stored.torch_model().to(on.device)
    quantize_model(model, "int8")
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_as_then("model", on.get(model(x)))

    w = torch.load(FOLDER / "quantized.pt", on.device, weights_only=True)
    assert torch.equal(jq.linear(x, w, model[0].bias), model[0](x))


@pytest.mark.only("torch", "cpu")
def test_an_exported_torch_program(on):
    import torch

    import jaxquant.torch  # noqa: F401

    w = torch.load(FOLDER / "quantized.pt")
    module = torch.export.load(FOLDER / "program.pt2").module()
    assert_as_then("program", on.get(module(stored.torch_input(), w, jq.pack(w))))


@pytest.mark.only("jax")
def test_an_orbax_state(on):
    ocp = pytest.importorskip("orbax.checkpoint")
    nnx = pytest.importorskip("flax.nnx")
    from jaxquant.flax import quantize_model

    model = stored.flax_model()
    quantize_model(model, "int8")
    graph, state = nnx.split(model)
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(FOLDER / "orbax", jax.tree.map(lambda each: each * 0, state))
    assert_as_then("orbax", nnx.merge(graph, state)(on.put(data.floats((5, 40), "float32"))))


@pytest.mark.only("jax", "cpu")
def test_a_pickled_flax_model(on):
    pytest.importorskip("flax.nnx")
    assert_as_then("orbax", unpickled("flax.pickle")(data.floats((5, 40), "float32")))


@pytest.mark.only("jax", "cpu")
def test_a_converted_checkpoint_and_its_pickled_decoder(on):
    pytest.importorskip("safetensors")
    from jaxquant import llama

    for model in (llama.load(FOLDER / "checkpoint"), unpickled("llama.pickle")):
        np.testing.assert_allclose(model(stored.TOKENS), expected("checkpoint")[0], atol=1e-5)
