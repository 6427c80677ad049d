"""Writes what users store, and the results that it gives, with the jaxquant that is installed.

    PYTHONPATH=tests python -P tests/stored/write_files.py FOLDER [KIND...]

Run it with a release whose formats are new, and the oldest jax. `programs` needs a CUDA build.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxquant as jq
from jaxquant import _cli, vllm_ops

from support import data, stored


def export(function, *arguments, platforms=("cpu", "cuda")):
    exporter = jax.export.export(
        jax.jit(function), platforms=platforms, disabled_checks=jq.export_checks()
    )
    return bytes(exporter(*arguments).serialize())


def transpose(codes):
    """No public function reaches this target from JAX."""
    call = jax.ffi.ffi_call("jaxquant_transpose_v1", jax.ShapeDtypeStruct((40, 5), "int8"))
    return call(codes, present=np.int64(0b11))


def programs(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or they would hold source paths
    functions = {
        "quantize": lambda x, norm: jq.add_rms_norm_quantize(x, x, norm, "fp8", amax_limit=2.0),
        "dequantize": lambda a: jq.dequantize(a, "bfloat16"),
        "scaled_matmul": lambda a, w, bias, index: jq.scaled_matmul(a, w, bias, index=index),
        "sum_rows": lambda a, w: jq.scaled_matmul(a, w),
        "linear": jq.linear,
        "transpose": transpose,
        "panel_matmul": lambda x, a, w, floats: [
            jq.linear(x, w),
            jq.scaled_matmul(a, w),
            jq.linear(x, floats),
        ],
    }
    for name, arguments in stored.program_arguments(lambda value: value).items():
        platforms = ("cpu",) if name == "panel_matmul" else ("cpu", "cuda")
        (folder / f"{name}.jax").write_bytes(
            export(functions[name], *arguments, platforms=platforms)
        )
        stored.save_results(folder / f"{name}.npz", functions[name](*arguments))

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {stored.DEEP[1]}"), "bfloat16")
    for scheme in data.SCHEMES:
        w = jq.quantize_weight(np.zeros(stored.DEEP, "f"), scheme, contract_axes=1)
        (folder / f"any_rows_{scheme}.jax").write_bytes(export(jq.linear, x, w))


def pickles(folder):
    w = jq.quantize_weight(data.floats((24, 40)), "int8", contract_axes=1)
    handler = vllm_ops.create_onednn_scaled_mm(w.values.T, w.scale, "float32", True, False)
    objects = {"quantized": w, "packed": jq.pack(w), "handler": handler}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    stored.save_results(folder / "objects.npz", stored.use_objects(objects))


def torch_files(folder):
    import torch

    from jaxquant.torch import quantize_model

    model, x = stored.torch_model(), stored.torch_input()
    report = quantize_model(model, "int8")
    torch.save({"model": model, "report": report}, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.save(model[0].quantized_weight, folder / "quantized.pt")
    stored.save_results(folder / "model.npz", model(x).detach())

    class Everything(torch.nn.Module):
        def forward(self, x, w, packed):
            a = jq.quantize(x, "int8", symmetric=False)
            products = jq.linear(x, w), jq.scaled_matmul(a, w), jq.linear(x, packed)
            return *products, jq.scaled_matmul(a, packed), jq.dequantize(a)

    w = model[0].quantized_weight
    program = torch.export.export(Everything(), (x, w, jq.pack(w)))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")
    results = program.module()(x, w, jq.pack(w))
    stored.save_results(folder / "program.npz", [each.float() for each in results])


def flax_files(folder):
    import orbax.checkpoint as ocp
    from flax import nnx

    from jaxquant.flax import quantize_model

    model = stored.flax_model()
    quantize_model(model, "int8")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", nnx.state(model))
    stored.save_results(folder / "orbax.npz", model(data.floats((5, 40), "float32")))
    (folder / "flax.pickle").write_bytes(pickle.dumps(model))


def checkpoint_files(folder):
    from jaxquant import llama

    from support import checkpoints

    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as source:
        checkpoints.tiny_llama(**sizes).save(Path(source))
        assert _cli.main(["convert", source, str(folder / "checkpoint"), "--scheme", "int8"]) == 0
    model = llama.load(folder / "checkpoint")
    stored.save_results(folder / "checkpoint.npz", model(stored.TOKENS))
    (folder / "llama.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    kinds = programs, pickles, torch_files, flax_files, checkpoint_files
    for write in kinds:
        if write.__name__ in sys.argv[2:] or not sys.argv[2:]:
            write(Path(sys.argv[1]).resolve())
