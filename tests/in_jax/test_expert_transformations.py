"""Experts under `vmap` and `scan`, and in the lowering for platforms with no kernels."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxquant as jq

from support import data, experts, hlo
from support.checks import assert_product, assert_same_bits
from support.targets import Portable


@pytest.mark.only("jax")
def test_examples_that_share_weights_and_groups_take_one_kernel(on):
    arguments = on.put(experts.layer("int8", (3, 5), 2, 3, 32, 16))
    x, gate_up, down, ids, weights = arguments.values()
    sizes = on.put(np.array([2, -1, 2**31 - 1], np.int32))

    def both(x, ids, weights):
        return jq.moe(x, gate_up, down, ids, weights), jq.ragged_linear(x, gate_up, sizes)

    compiled = jax.jit(jax.vmap(both)).lower(x, ids, weights).compile()
    assert sorted(hlo.kernels(compiled)) == ["moe", "ragged_matmul"]
    assert "while" not in [each.opcode for each in hlo.results(compiled)]
    for got, expected in zip(
        compiled(x, ids, weights), both(x[2], ids[2], weights[2]), strict=True
    ):
        assert_same_bits(*on.get((got[2], expected)))


@pytest.mark.only("jax")
def test_vmap_over_packed_stacks_with_zero_points(on):
    examples = [on.put(experts.layer("int8", 5, 2, 3, 32, 16, stack=(2,), seed=i)) for i in (0, 1)]
    examples = [
        each | {"down": jq.pack(each["down"]), "index": i} for i, each in enumerate(examples)
    ]
    sizes = on.put(np.array([2, 0, 2], np.int32))

    @jax.jit
    def both(own):
        options = {"index": own["index"], "symmetric": False}
        return jq.moe(**own | options), jq.ragged_linear(own["x"], own["gate_up"], sizes, **options)

    results = jax.vmap(both)(jax.tree.map(lambda *leaves: np.stack(leaves), *examples))
    for i, example in enumerate(examples):
        for got, expected in zip(results, both(example), strict=True):
            assert_same_bits(*on.get((got[i], expected)))


@pytest.mark.only("jax")
def test_a_scan_reads_its_layers_in_place(on):
    arguments = on.put(experts.layer("fp8", 5, 2, 3, 32, 48, stack=(2,)))

    def layers(arguments):
        def step(x, index):
            return jq.moe(**arguments | {"x": x}, index=index), None

        return jax.lax.scan(step, arguments["x"], np.arange(2))[0]

    compiled = jax.jit(layers).lower(arguments).compile()
    assert hlo.copies_of(compiled, (96, 32)) == hlo.copies_of(compiled, (32, 48)) == []
    assert not {"sort", "scatter"} & {each.opcode for each in hlo.results(compiled)}
    expected = jq.moe(**arguments | {"x": jq.moe(**arguments, index=0)}, index=1)
    assert_same_bits(*on.get((compiled(arguments), expected)))


@pytest.mark.only("jax")
def test_scratch_does_not_grow_with_tokens_times_experts(on):
    def scratch(count):
        arguments = on.put(experts.layer("int8", 512, 2, count, 16, 16))
        compiled = jax.jit(jq.moe).lower(**arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(256) - scratch(2) < 256 * 64


@pytest.fixture
def tpu():
    target = Portable("cpu")
    with target.as_default():
        yield target


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8_block"])
def test_ragged_linear_in_plain_jax_numpy(tpu, maths):
    a, w = data.operands(maths, 30, 133, 137, stack=(2, 4))
    bias, sizes = data.floats((4, 133)), np.array([[19, 0, -3, 7], [1, 2**31 - 1, 5, 0]], np.int32)
    function = tpu.jit(
        jax.vmap(functools.partial(jq.ragged_linear, index=1), (None, None, 0, None))
    )
    for got, own in zip(tpu.call(function, a, w, sizes, bias), sizes, strict=True):
        assert_product(got, experts.ragged_linear(a, data.layer_of(w, 1), own, bias), "bfloat16")


@pytest.mark.parametrize(("scheme", "pair"), [("int8", True), ("fp8-block", False)])
def test_moe_in_plain_jax_numpy(tpu, scheme, pair):
    arguments = experts.layer(scheme, (2, 6), 3, 4, 137, 139, pair=pair)
    arguments["expert_weights"][arguments["expert_ids"] == 0] = np.nan
    got = tpu.call(tpu.jit(functools.partial(jq.moe, first_expert=1)), *arguments.values())
    experts.assert_moe(got, experts.moe(**arguments, first_expert=1), scheme)


def test_plain_jax_numpy_multiplies_tiles_of_one_group(tpu):
    traced = jax.jit(jq.moe).trace(**tpu.put(experts.layer("int8", 512, 2, 64, 32, 24)))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"dot_general.*-> tensor<([\dx]+)xi32>", text)
    assert sorted(products) == ["16x32", "16x48"]
