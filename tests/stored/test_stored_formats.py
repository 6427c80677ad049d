"""What exported programs hold. A change here stops those that users have stored from opening."""

import json

import jax
import numpy as np
import pytest

from jaxquant import _core, vllm_ops
from jaxquant._jax.kernels import TARGETS

from support import data

# For each class: its static fields as JSON, and the names of its children.
QUANTIZED = "jaxquant.Quantized", "[[1, -1]]", ["values", "scale", "zero_point"]
PACKED = "jaxquant.Packed", "[20, 8, 128]", ["_weight", "_sums"]
HANDLER = "jaxquant.Handler", '["float16", true, false]', ["_packed"]


def handler(on):
    w = data.operand((8, 20), "int8")
    weight, scales = on.put((w.values.T, w.scale))
    return vllm_ops.create_onednn_scaled_mm(weight, scales, "float16", True, False)


@pytest.mark.only("jax", "cpu")
def test_pytrees_in_jax(on):
    pytest.importorskip("flatbuffers")
    outer = handler(on)
    stored = bytes(jax.export.export(jax.jit(lambda _: np.int32(0)))(outer).serialize())
    trees = outer._packed._weight, outer._packed, outer
    for tree, (name, static, children) in zip(trees, (QUANTIZED, PACKED, HANDLER), strict=True):
        assert name.encode() in stored
        assert static.encode() in stored
        keyed, _ = jax.tree.flatten_with_path(tree, lambda node, tree=tree: node is not tree)
        assert [key.name for (key,), _ in keyed] == children
    assert jax.export.deserialize(bytearray(stored)).in_tree == jax.tree.structure(((outer,), {}))


@pytest.mark.only("torch", "cpu")
def test_pytrees_in_torch(on):
    pytree = pytest.importorskip("torch.utils._pytree")

    def node(kind, children, *inner):
        name, static, _ = kind
        context = f"[{json.dumps(children)}, {static}]"
        return {"type": name, "context": context, "children_spec": list(inner)}

    leaf = {"type": None, "context": None, "children_spec": []}
    packed = node(PACKED, PACKED[2], node(QUANTIZED, ["values", "scale"], leaf, leaf), leaf)
    stored = [1, node(HANDLER, HANDLER[2], packed)]
    spec = pytree.tree_structure(handler(on))
    assert json.loads(pytree.treespec_dumps(spec)) == stored
    assert pytree.treespec_loads(json.dumps(stored)) == spec


def test_released_torch_operators_keep_their_parameters():
    """Stored programs name them, and lack any later one, which must therefore have a default."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("jaxquant._torch.operators")
    product = "out_dtype block_scaled fast_accum plan"
    released = {
        "quantize": "x second weight scale zero_point amax_limit low high "
        "rule group_rows group_columns producer eps amax_floor amax_cap transposed stack_axes",
        "dequantize": "values scale zero_point dtype group_rows group_columns",
        "scaled_matmul": f"a a_scale a_zero_point b b_scale b_sums bias index {product}",
        "linear": f"x b b_scale bias index {product}",
        "sum_rows": "values index",
        "transpose": "values",
        "panel_matmul": "a a_scale a_zero_point panels b_scale b_sums bias index "
        "out_dtype n cache_size block_scaled",
    }
    for name, text in released.items():
        found, count = (
            getattr(torch.ops.jaxquant, f"_{name}").default._schema.arguments,
            len(text.split()),
        )
        assert [each.name for each in found[:count]] == text.split()
        assert all(each.has_default_value() for each in found[count:])


def test_released_operands_keep_their_bits_in_present():
    scaled = "b_scale b_sums bias index out"
    released = {
        "quantize": "x second weight scale zero_point amax_limit low high "
        "codes out_scale out_zero_point total",
        "dequantize": "values scale zero_point out",
        "scaled_matmul": f"a a_scale a_zero_point b {scaled} a_scratch b_scratch",
        "linear": "x b b_scale bias index out codes codes_scale b_scratch",
        "sum_rows": "values index sums",
        "transpose": "values out",
        "panel_matmul": f"a a_scale a_zero_point panels {scaled} codes codes_scale",
    }
    bits = {each.name: dict(each.inputs + each.outputs) for each in _core.operations()}
    for name, text in released.items():
        assert TARGETS[name] == f"jaxquant_{name}_v1"
        assert [bits[name][operand] for operand in text.split()] == list(range(len(text.split())))
