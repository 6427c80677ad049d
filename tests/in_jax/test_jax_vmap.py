"""`vmap` gives what a loop over the examples gives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import data, hlo, model
from support.checks import assert_same_bits, case

pytestmark = pytest.mark.only("jax")


def stack(examples, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, min(axis, leaves[0].ndim)), *examples)


def assert_trees_equal(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for array, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_same_bits(np.asarray(array), np.asarray(wanted))


def check_vmap(on, function, examples, choices, axis=0):
    """Maps over each choice of arguments in turn. The others are those of the first example."""
    examples = on.put(examples)
    one = jax.jit(lambda arguments: function(**arguments))
    for names in choices:
        own = [{name: example[name] for name in names} for example in examples]
        batch = stack(own, axis)
        axes = jax.tree.map(lambda leaf: min(axis, leaf.ndim - 1), batch)
        mapped = jax.vmap(lambda own, shared: one(shared | own), (axes, None))
        with case(f"mapped over {names}"):
            expected = stack([one(examples[0] | each) for each in own])
            assert_trees_equal(jax.jit(mapped)(batch, examples[0]), expected)


def test_every_operation_over_each_argument(on):
    examples = [model.inputs(seed) for seed in range(3)]
    check_vmap(on, model.run, examples, [*([name] for name in examples[0]), list(examples[0])])


@pytest.mark.parametrize("shape", [(40,), (5, 40), (2, 5, 40)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_each_example_has_its_own_scales(on, shape, axis):
    def run(x, scale):
        groups = (jq.PER_TENSOR, jq.PER_ROW, jq.PER_COLUMN, (2, 16))
        qs = [jq.quantize(x, "int8", group=group, symmetric=False) for group in groups]
        qs += [jq.quantize(x, "fp8", group=g, scale=scale) for g in (None, jq.PER_ROW)]
        qs += [jq.silu_mul_quantize(x, "fp8", group=jq.PER_TENSOR)]
        return qs, [jq.dequantize(q) for q in qs]

    examples = [
        {"x": data.floats(shape, seed=seed), "scale": np.array(0.1 + seed, np.float32)}
        for seed in range(3)
    ]
    check_vmap(on, run, examples, [["x"], ["scale"]], axis)


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8_block"])
@pytest.mark.parametrize("layers", [(), (3,)], ids=["matrix", "stack"])
def test_product_over_each_leaf(on, maths, layers):
    a, b = data.operands(maths, 3, 130, 140, stack=layers)

    def run(a_values, a_scale, b_values, b_scale, bias, index):
        x = jq.Quantized(a_values, a_scale, zero_point=a.zero_point, group=a.group)
        w = jq.Quantized(b_values, b_scale, group=b.group)
        options = {"out_dtype": "float32", "index": index if layers else None}
        return [jq.scaled_matmul(x, each, bias, **options) for each in (w, jq.pack(w))]

    examples = [
        {
            "a_values": np.roll(a.values, seed),
            "a_scale": a.scale * (seed + 1),
            "b_values": np.roll(b.values, seed),
            "b_scale": b.scale * (seed + 2),
            "bias": data.floats((130,), seed=seed),
            "index": np.array(7 * seed - 1, np.int32),
        }
        for seed in range(2)
    ]
    check_vmap(on, run, examples, [*([name] for name in examples[0]), list(examples[0])])


def test_rank_one_examples_with_one_static_scale(on):
    w = on.put(data.operand((8, 32), "int8", jq.PER_TENSOR))
    examples = [
        {"x": data.floats((32,), seed=seed), "scale": np.array(0.1 + seed, np.float32)}
        for seed in range(3)
    ]
    check_vmap(on, lambda x, scale: jq.linear(x, w, scale=scale), examples, [["x"], ["scale"]])


@pytest.mark.parametrize("outer", ["x", "w"])
def test_nested_over_tokens_and_experts(on, outer):
    x, experts = data.floats((2, 5, 64)), data.operand((3, 48, 64), "int8")
    over_x, over_w = (functools.partial(jax.vmap, in_axes=a) for a in ((0, None), (None, 0)))
    mapped = over_x(over_w(jq.linear)) if outer == "x" else over_w(over_x(jq.linear))
    compiled = jax.jit(mapped).lower(*on.put((x, experts))).compile()
    got = on.call(compiled, x, experts)
    for i, e in itertools.product(range(2), range(3)):
        expected = on.call(jq.linear, x[i], data.layer_of(experts, e))
        assert_same_bits(got[i, e] if outer == "x" else got[e, i], expected)
    assert hlo.copies_of(compiled, (48, 64)) == []


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_activations_fold_into_one_call_that_copies_no_weight(on, scheme):
    w = jq.quantize_weight(on.put(data.floats((48, 256))), scheme, contract_axes=1)
    mapped = jax.vmap(jax.vmap(jq.linear, (0, None)), (1, None))
    compiled = jax.jit(mapped).lower(on.put(data.floats((2, 3, 5, 256))), w).compile()
    assert hlo.kernels(compiled) == ["linear"]
    assert hlo.copies_of(compiled, (48, 256)) == []
    assert "while" not in {result.opcode for result in hlo.results(compiled)}


@pytest.mark.parametrize("index", [None, 1])
def test_a_batch_of_weights_is_one_call_that_copies_none(on, index):
    layers = () if index is None else (2,)
    x, w = on.put((data.floats((3, 5, 64)), data.operand((3, *layers, 48, 64), "fp8")))

    def run(x, w):
        return jq.linear(x, w, index=index), jq.gated_linear(2 * x, w, index=index)

    compiled = jax.jit(jax.vmap(run)).lower(x, w).compile()
    assert sorted(hlo.kernels(compiled)) == ["gated_activation", "ragged_matmul", "ragged_matmul"]
    assert hlo.copies_of(compiled, (48, 64)) == []
    assert "while" not in {result.opcode for result in hlo.results(compiled)}


@pytest.mark.parametrize("function", [jq.linear, jq.gated_linear])
@pytest.mark.parametrize(("x", "axis", "n"), [((1024, 1024), None, 16), ((64, 2, 1000), 0, 1024)])
def test_a_batch_of_weights_makes_no_large_copy(on, function, x, axis, n):
    """Of an input that the examples share, or of weights whose rows are not aligned."""
    w = jax.eval_shape(lambda: jq.quantize(jnp.ones((64, n, x[-1])), "int8"))
    lowered = jax.jit(jax.vmap(function, (axis, 0))).lower(jax.ShapeDtypeStruct(x, "float32"), w)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 16e6


def test_empty_batch(on):
    x, experts = on.put((data.floats((0, 5, 64)), data.operand((0, 48, 64), "int8")))
    assert jax.vmap(jq.linear)(x, experts).shape == (0, 5, 48)
    q = jax.vmap(lambda x: jq.quantize(x, "fp8", group=jq.PER_TENSOR))(x)
    assert q.scale.shape == (0, 1, 1)


def test_vllm_functions(on):
    def run(x, b, scale_b):
        a, scale_a = jq.vllm_ops.scaled_fp8_quant(x)
        return jq.vllm_ops.cutlass_scaled_mm(a, b, scale_a, scale_b, jnp.float32)

    examples = [
        {"x": data.floats((4, 32), seed=seed), "b": w.values.T, "scale_b": w.scale}
        for seed in range(2)
        for w in [data.operand((8, 32), "fp8", seed=seed)]
    ]
    check_vmap(on, run, examples, [["x"], ["b", "scale_b"]])
