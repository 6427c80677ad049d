"""The inputs that go with the files in tests/data/stored. Changing one outdates those files."""

import jax
import numpy as np

import jaxquant as jq
from jaxquant import vllm_ops

from support import data

DEEP = 256, 4096  # N and K, where a product of few rows would like to split K
TOKENS = [[3, 1, 4, 1, 5]]


def _quantized(codes):
    return jq.Quantized(codes.values, codes.scale, zero_point=codes.zero_point, group=codes.group)


def program_arguments(put):
    """For each XLA target. K is no multiple of 16, so that the products have scratch arrays."""
    x, bias = data.floats((5, 40)), data.floats((24,))
    a, stack = data.operands("int8_zero_point", 5, 24, 40, stack=(3,))
    w = data.layer_of(stack, 0)
    a, symmetric, stack, w = map(_quantized, (a, a._replace(zero_point=None), stack, w))
    arguments = {
        "quantize": (data.summable((5, 40)), data.floats((40,))),
        "dequantize": (a,),
        "scaled_matmul": (symmetric, stack, bias, np.int32(2)),
        "sum_rows": (a, w),
        "linear": (x, w, bias),
        "transpose": (a.values,),
        "panel_matmul": (x, a, jq.pack(w), jq.pack(data.summable((24, 40)))),
    }
    return put(arguments)


def use_objects(objects):
    x = data.floats((5, 40))
    a = jq.quantize(x, "int8")
    by_handler = vllm_ops.onednn_scaled_mm(objects["handler"], a.values, None, a.scale, *[None] * 3)
    return jq.linear(x, objects["quantized"]), jq.linear(x, objects["packed"]), by_handler


def torch_model():
    """The second layer is a subclass of `Linear`, which is pickled in another way."""
    import torch

    torch.manual_seed(0)
    subclass = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    return torch.nn.Sequential(torch.nn.Linear(40, 24), subclass(24, 8))


def torch_input():
    import torch

    return torch.from_numpy(data.floats((5, 40), "float32"))


def flax_model():
    from flax import nnx

    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(40, 24, rngs=rngs),
        nnx.LinearGeneral(24, (2, 8), rngs=rngs),
        nnx.Einsum("bhd,hdo->bo", (2, 8, 4), (4,), rngs=rngs),
    )


def as_floats(results):
    """float32 holds every value of these results' dtypes."""
    return [np.asarray(leaf).astype(np.float32) for leaf in jax.tree.leaves(results)]


def save_results(path, results):
    np.savez_compressed(path, *as_floats(results))
