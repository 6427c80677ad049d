"""A small program that runs every native operation, for tests of what surrounds the kernels."""

import numpy as np

import jaxquant as jq

from support import data


def inputs(seed=0, rows=5):
    return {
        "x": data.floats((rows, 264), seed=seed),
        "norm": data.floats((264,), seed=seed + 1),
        "kernel": data.floats((264, 272), seed=seed + 2),
        "stack": data.operand((3, 40, 136), "int8", seed=seed),
        "limit": np.array(2 + seed, np.float32),
        "index": np.array(seed % 3, np.int32),
    }


def run(x, norm, kernel, stack, limit, index):
    """Returns a list of arrays."""
    int8, fp8, blocks = (jq.quantize_weight(kernel, s, contract_axes=0) for s in data.SCHEMES)
    normed, total = jq.add_rms_norm_quantize(x, x, norm, "fp8", amax_limit=limit)
    hidden = jq.scaled_matmul(normed, fp8)
    gated = jq.silu_mul_quantize(hidden, "int8", symmetric=False)
    whole = jq.quantize(total, "fp8", group=jq.PER_TENSOR)
    experts = kernel[:60, :136].reshape(3, 20, 136)
    down = jq.quantize_weight(experts, "int8", contract_axes=1, batch_axes=0)
    ids, sizes = gated.values[:, :2] % 4, stack.values[:, 0, 0] % 3
    return [
        jq.scaled_matmul(gated, stack, index=index),
        jq.linear(x, int8),
        jq.linear(x, blocks),
        jq.linear(x, jq.pack(fp8), scale=whole.scale),
        jq.dequantize(whole),
        jq.gated_linear(x, int8, activation="gelu_tanh"),
        jq.gated_linear(gated, (stack, stack), (None, norm[:40]), index=index),
        jq.gated_linear(x, blocks),  # whose halves share a block, so it takes two steps
        jq.ragged_linear(gated, stack, sizes),
        jq.moe(hidden[:, :136], stack, down, ids, x[:, :2], first_expert=index, amax_limit=limit),
    ]


def train(kernel, stack):
    """A loss, whose gradient in `kernel` runs the operations that only training has."""
    x, experts, sizes = kernel[:200], kernel[:80].reshape(2, 40, -1), abs(stack.values[0, 0, :2])
    return jq.ragged_linear(x, experts, sizes, scheme="int8", backward="int8").sum()
