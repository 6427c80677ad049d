"""A repeated eager product skips its checks, and must still do what the first call did."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_product, assert_same_bits
from support.layouts import LAYOUTS, view_of

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.only("torch")


@pytest.fixture
def checked(monkeypatch):
    """Counts the launches that took the usual path, starting with nothing to replay."""
    from jaxquant._api import torch_replay as replay
    from jaxquant._torch import bridge

    launches, launch = [], bridge.launch
    monkeypatch.setattr(replay, "REPLAYS", {})
    monkeypatch.setattr(bridge, "launch", lambda *call: launches.append(launch(*call)))
    return launches


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8", "fp8_block"])
def test_replays_read_their_own_arguments(on, checked, maths):
    a, stack = data.operands(maths, 5, 130, 300, stack=(3,))
    w = jq.pack(on.put(stack))
    checked.clear()
    for layer in range(3):
        a, bias = a._replace(values=np.roll(a.values, 1)), data.floats((130,), seed=layer)
        got = on.call(jq.scaled_matmul, a, w, bias, index=np.array(layer), out_dtype="float16")
        assert_product(got, oracle.scaled_matmul(a, data.layer_of(stack, layer), bias), "float16")
    assert len(checked) == 1


def test_linear_is_replayed_unless_it_needs_a_gradient(on, checked):
    x, w = on.put((data.floats((5, 64)), data.operand((8, 64), "int8")))
    assert_same_bits(on.call(jq.linear, x, w), on.call(jq.linear, x, w))
    assert len(checked) == 1
    x.requires_grad_()
    for grad_mode in (False, False, True, True):
        with torch.set_grad_enabled(grad_mode):
            assert jq.linear(x, w).requires_grad == grad_mode


def test_a_gated_pair_is_replayed_with_its_own_activation_and_biases(on, checked):
    x, bias = on.put((data.floats((5, 60)), data.floats((8,))))
    pair = [on.put(data.operand((8, 60), "int8", seed=seed)) for seed in range(2)]
    calls = [(name, own) for name in ("silu", "gelu_tanh") for own in ((bias, None), (None, bias))]
    first, again = (
        [on.get(jq.gated_linear(x, pair, own, activation=name)) for name, own in calls]
        for _ in range(2)
    )
    assert len(checked) == len({each.tobytes() for each in first}) == len(calls)
    assert_same_bits(np.stack(again), np.stack(first))


def test_one_tensor_in_two_places_is_not_mistaken_later(on, checked):
    a, b = data.operands("int8", 8, 8, 32)
    same = on.put(a)
    jq.scaled_matmul(same, same)
    assert_product(on.call(jq.scaled_matmul, a, b), oracle.scaled_matmul(a, b), "bfloat16")


def test_other_layouts_and_bad_input_after_a_good_call(on, checked):
    x, w = on.put((data.floats((8, 64)), data.operand((8, 64), "int8")))
    expected = on.call(jq.linear, x, w)
    views = [*(view_of(on, layout, on.get(x)) for layout in LAYOUTS), torch._neg_view(-x)]
    for view in views + views:
        assert_same_bits(on.call(jq.linear, view, w), expected)
    with pytest.raises(TypeError, match="x must be"):
        jq.linear(x.double(), w)
    with pytest.raises(ValueError, match="device"):
        jq.linear(x.to("meta"), w)
    with pytest.raises(TypeError, match="out_dtype"):
        jq.linear(x, w, out_dtype=[])


def test_tracers_still_see_the_operator(on, checked):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other, w = on.put(
        [data.floats((2, 64), seed=s) for s in (0, 1)] + [data.operand((8, 64), "fp8")]
    )
    jq.linear(x, w)
    graph = make_fx(lambda x: jq.linear(x, w))(x)
    assert_same_bits(on.get(graph(other)), on.call(jq.linear, other, w))


def test_a_call_in_inference_mode_does_not_detach_later_ones(on, checked):
    x, w = on.put((data.floats((3, 32)), data.operand((8, 32), "int8")))
    w.scale.requires_grad_()
    with torch.inference_mode(), torch.enable_grad():
        jq.linear(x, w)
    assert jq.linear(x, w).requires_grad
