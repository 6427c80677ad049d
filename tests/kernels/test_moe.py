"""`moe` against the oracle, and against the dense layers that it stands for."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, experts
from support.checks import assert_same_bits, case
from support.experts import assert_moe
from support.oracle import F32


def packed(arguments):
    gate_up = arguments["gate_up"]
    halves = tuple(map(jq.pack, gate_up)) if isinstance(gate_up, tuple) else jq.pack(gate_up)
    return arguments | {"gate_up": halves, "down": jq.pack(arguments["down"])}


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize(
    ("tokens", "d", "h", "pair"),
    [(1, 256, 128, False), (90, 144, 256, True), ((2, 7), 137, 139, False), (5, 137, 139, True)],
)
def test_random_routing(on, guard_bands_are_intact, scheme, tokens, d, h, pair):
    arguments = experts.layer(scheme, tokens, 3, 4, d, h, pair=pair)
    expected = experts.moe(**arguments)
    assert_moe(on.call(jq.moe, **arguments), expected, scheme)
    assert_moe(on.get(jq.moe(**packed(on.put(arguments)))), expected, scheme)
    assert guard_bands_are_intact()


@pytest.mark.parametrize(("activation", "dtype"), [("silu", "bfloat16"), ("gelu_tanh", "float16")])
def test_int8_has_the_bits_of_the_dense_layers(on, activation, dtype):
    arguments = experts.layer("int8", 40, 3, 2, 72, 48, dtype=dtype)
    x, gate_up, down, ids, _ = arguments.values()
    weights = 2.0 ** -(ids + np.arange(3)).astype(F32)  # whose products are exact
    terms = []
    for expert in range(2):
        hidden = on.call(jq.gated_linear, x, data.layer_of(gate_up, expert), activation=activation)
        terms.append(on.call(jq.linear, hidden, data.layer_of(down, expert)).astype(F32))
    total = sum(weights[:, [j]] * np.where(ids[:, [j]], terms[1], terms[0]) for j in range(3))
    got = on.call(jq.moe, x, gate_up, down, ids, weights, activation=activation)
    assert_same_bits(got, total.astype(dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_ids_that_name_no_expert_add_nothing_and_repeats_count_twice(on, scheme):
    arguments = experts.layer(scheme, 5, 2, 3, 32, 16, dtype="float32")
    arguments["x"][:] = arguments["x"][0]
    arguments["x"][4] = np.nan
    ids = np.array([[1, -1], [3, 1], [1, 1], [2**31 - 1, -(2**31)], [-1, 3]], np.int32)
    weights = np.where(ids == 1, F32(0.5), F32(np.nan))
    got = on.call(jq.moe, **arguments | {"expert_ids": ids, "expert_weights": weights})
    assert got[0].all()
    assert_same_bits(got, np.stack([got[0], got[0], 2 * got[0], *np.zeros_like(got[3:])]))
    nowhere = arguments | {"expert_ids": np.full_like(ids, -1)}
    assert_same_bits(on.call(jq.moe, **nowhere), np.zeros_like(got))


@pytest.mark.sanitize
@pytest.mark.parametrize(("top_k", "d"), [(1, 32), (6, 137), (32, 1160), (33, 32)])
def test_a_token_alone_has_the_bits_that_it_has_in_a_batch(on, top_k, d):
    """A GPU routes it another way. Its ids may repeat, or name no expert."""
    arguments = experts.layer("int8", 3, top_k, 33, d, 16)
    arguments["expert_ids"][1, ::2], arguments["expert_ids"][1, 1::4] = 32, 33
    arguments["expert_ids"][2] = -1
    for symmetric in (True, False):
        together = on.call(jq.moe, **arguments, symmetric=symmetric)
        for i in range(3):
            own = {name: arguments[name][[i]] for name in ("x", "expert_ids", "expert_weights")}
            assert_same_bits(on.call(jq.moe, **arguments | own, symmetric=symmetric), together[[i]])


def test_first_expert(on):
    arguments = experts.layer("int8", 9, 2, 3, 32, 16)
    ids = np.arange(18, dtype=np.int32).reshape(9, 2) % 7 - 2
    for first in (2, -1, np.array(2, np.int32), np.array(2, np.uint8)):
        with case(first):
            own = arguments | {"expert_ids": ids, "first_expert": first}
            expected = experts.moe(**own | {"first_expert": int(first)})
            assert_moe(on.call(jq.moe, **own), expected, "int8")
    wrapped = arguments | {"expert_ids": np.full_like(ids, -(2**31)), "first_expert": 2**31 - 1}
    assert not on.call(jq.moe, **wrapped).any()


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [3, 150])
def test_all_slots_to_the_last_of_512_experts(on, tokens):
    arguments = experts.layer("fp8", tokens, 4, 512, 32, 16)
    arguments["expert_ids"][1:] = 511
    assert_moe(on.call(jq.moe, **arguments), experts.moe(**arguments), "fp8")


@pytest.mark.sanitize
def test_no_tokens(on):
    assert on.call(jq.moe, **experts.layer("int8", 0, 2, 3, 32, 16)).shape == (0, 32)


@pytest.mark.parametrize(
    ("scheme", "keywords"),
    [
        ("int8", {"symmetric": False, "out_dtype": "float32"}),
        ("int8", {"amax_limit": 1.0, "group": jq.PER_ROW}),
        ("fp8", {"amax_limit": np.array(1.0, F32), "fast_accum": True}),
        ("fp8-block", {"power_of_two": True}),
    ],
)
def test_keywords_apply_to_both_products_of_a_layer_in_a_stack(on, scheme, keywords):
    arguments = experts.layer(scheme, 9, 2, 3, 144, 128, stack=(2,))
    own = {name: value for name, value in keywords.items() if name != "fast_accum"}
    expected = experts.moe(**experts.layer_at(arguments, 1), **own)
    assert_moe(on.call(jq.moe, **arguments, **keywords, index=np.array(7, "i4")), expected, scheme)


def test_the_products_may_differ_in_scheme_and_layout(on):
    arguments = experts.layer("int8", 9, 2, 3, 144, 136)
    arguments["down"] = experts.weight("fp8-block", 3, 144, 136)
    got = on.call(jq.moe, **arguments | {"down": jq.pack(on.put(arguments["down"]))})
    assert_moe(got, experts.moe(**arguments), "fp8")


def test_in_int8_a_token_has_the_same_bits_in_any_batch(on):
    arguments = experts.layer("int8", 200, 2, 2, 64, 32)
    arguments["x"][0], arguments["x"][1] = arguments["x"][0] / 100, arguments["x"][1] * 1000
    first = {name: arguments[name][:1] for name in ("x", "expert_ids", "expert_weights")}
    assert_same_bits(on.call(jq.moe, **arguments)[:1], on.call(jq.moe, **arguments | first))


@pytest.mark.sanitize
@pytest.mark.parametrize(("tokens", "count"), [(2559, 7), (2560, 7), (2777, 1100), (17001, 7)])
def test_thousands_of_slots_have_the_bits_of_a_few(on, tokens, count):
    """On Hopper, a cluster routes them from 10,240 on."""
    arguments = experts.layer("int8", tokens, 4, count, 32, 16)
    arguments["expert_ids"][::5, 1] = -1
    some = {name: arguments[name][::59] for name in ("x", "expert_ids", "expert_weights")}
    assert_same_bits(on.call(jq.moe, **arguments)[::59], on.call(jq.moe, **arguments | some))
