"""Gradients of `ragged_linear` and `moe`, in both frameworks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import data, experts, oracle
from support.checks import assert_same_bits, relative_error
from support.gradients import assert_gradient, gradients
from support.targets import HAS_TORCH

if HAS_TORCH:
    import torch

N, K = 130, 200


@pytest.fixture(autouse=True)
def _full_float32_products():
    with jax.default_matmul_precision("highest"):
        yield


def ragged_gradients(w, sizes, g):
    """Of `x` and the bias."""
    floats, g = oracle.dequantize(w).astype(np.float64), g.astype(np.float64)
    dx, dbias = np.zeros((len(g), floats.shape[2])), np.zeros(floats.shape[:2])
    for expert, rows in enumerate(experts.groups(sizes, len(g))):
        dx[rows], dbias[expert] = g[rows] @ floats[expert], g[rows].sum(0)
    return dx, dbias


@pytest.mark.parametrize(
    ("scheme", "packed", "dtype", "sizes", "m"),
    [
        ("int8", False, "float32", [2, 2], 6),
        ("int8", True, "bfloat16", [30, -4, 0, 3, 2**31 - 1, 2**31 - 1], 40),
        ("fp8", False, "float32", [0] * 60 + [3, 0, 1], 5),
        ("fp8-block", True, "float32", [1, 0, 17], 20),
    ],
    ids=lambda value: str(value)[:9],
)
def test_each_row_meets_its_expert_and_the_rest_get_zeros(on, scheme, packed, dtype, sizes, m):
    stack = experts.weight(scheme, 2, len(sizes), N, K)
    x, bias, g = (data.floats(shape, dtype) for shape in ((m, K), (len(sizes), N), (m, N)))
    end = experts.groups(sizes, m)[-1].stop
    x[end:], g[end:] = np.nan, np.nan
    w, group_sizes, index = on.put((stack, np.array(sizes, np.int32), np.array(7, np.int32)))
    w = jq.pack(w) if packed else w
    layer = on.jit(lambda x, bias: jq.ragged_linear(x, w, group_sizes, bias, index=index))
    got = gradients(on, layer, (x, bias), g)
    exact = ragged_gradients(data.layer_of(stack, 1), sizes, g)
    for gradient, like, wanted in zip(got, (x, bias), exact, strict=True):
        assert_gradient(gradient, like, wanted)
        assert not gradient[wanted == 0].any()


def moe_gradients(x, gate_up, down, expert_ids, expert_weights, g, first_expert=0):
    """Of `x` and `expert_weights`, at the values that the forward pass rounded."""
    halves = gate_up if not isinstance(gate_up, oracle.Codes) else [gate_up]
    first, second = np.concatenate([*map(oracle.dequantize, halves)], 1), oracle.dequantize(down)
    dx, dweights = np.zeros(x.shape), np.zeros(expert_ids.shape)

    def linear(row, w, expert):
        product = oracle.scaled_matmul(experts.quantize_for(row, w), experts.expert_of(w, expert))
        return product.exact.astype(np.float32)

    for slot in np.ndindex(expert_ids.shape):
        token, expert = slot[:-1], expert_ids[slot] - first_expert
        if expert in range(len(second)):
            both = np.concatenate([linear(x[token], w, expert) for w in halves])
            dweights[slot] = g[token] @ linear(oracle.gated(both), down, expert)
            gate, up = np.split(both.astype(np.float64), 2)
            sigmoid, dh = 1 / (1 + np.exp(-gate)), expert_weights[slot] * g[token] @ second[expert]
            slopes = up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
            dx[token] += np.concatenate([dh * slope for slope in slopes]) @ first[expert]
    return dx, dweights


def assert_moe_gradients(on, got, exact):
    # A GPU's fp8 sums have 14 bits, and may change a hidden code.
    for gradient, wanted in zip(got, exact, strict=True):
        assert relative_error(gradient, wanted) < (1e-5 if on.platform == "cpu" else 1e-2)


@pytest.mark.parametrize(("scheme", "pair"), [("int8", True), ("fp8-block", False)])
def test_moe_in_the_tokens_and_the_routers_weights(on, scheme, pair):
    layer = experts.layer(scheme, (2, 3), 3, 4, K, 40, pair=pair, dtype="float32")
    x, gate_up, down, ids, weights = layer.values()
    ids += 2
    ids[0] = [[1, 6, -1], [3, 3, 6], [2, -(2**31), 5]]  # the first token has no expert here
    g, is_here = data.floats(x.shape, "float32"), (ids >= 2) & (ids < 6)
    x[0, 0], g[0, 0], weights[~is_here] = np.nan, np.nan, np.nan
    others = on.put((gate_up, down, ids))
    function = on.jit(lambda x, weights: jq.moe(x, *others, weights, first_expert=2))
    dx, dweights = gradients(on, function, (x, weights), g)
    exact = moe_gradients(x, gate_up, down, ids.astype(int), weights, g, first_expert=2)
    assert_moe_gradients(on, (dx, dweights), exact)
    assert not dx[0, 0].any()
    assert not dweights[~is_here].any()


def test_a_gradient_changes_no_bit_of_the_result_and_takes_no_tokens_too(on):
    for tokens in (9, 0):
        x, *others = on.put(list(experts.layer("int8", tokens, 4, 5, 32, 16).values()))
        function = on.jit(lambda x, others=others: jq.moe(x, *others, out_dtype="float32"))
        plain = on.get(function(x))
        out = jax.vjp(function, x)[0] if on.framework == "jax" else function(x.requires_grad_())
        assert_same_bits(on.get(out), plain)
    assert gradients(on, function, (on.get(x),))[0].shape == (0, 32)


@pytest.mark.only("jax")
def test_jax_forward_mode_second_order_vmap_and_scan(on):
    x, stack = data.floats((2, 5, 16), "float32"), experts.weight("int8", 2, 3, 16, 16)
    sizes = np.array([[2, 0, 2], [0, 5, 0]], np.int32)
    wide = oracle.dequantize(stack).astype(np.float64)
    matrices = np.stack([[*wide[0, [0, 0, 2, 2]], 0 * wide[0, 0]], wide[1, [1] * 5]])
    w = on.put(stack)

    def scanned(x):
        def layer(_, i):
            return None, jq.ragged_linear(x[i], w, jnp.asarray(sizes)[i], index=i)

        return jax.lax.scan(jax.checkpoint(layer), None, jnp.arange(2))[1]

    def mapped(x):
        return jax.vmap(jq.ragged_linear)(x, w, sizes)

    for function in (scanned, mapped):
        slope = jax.grad(lambda x, f=function: jnp.square(f(x)).sum() / 2)
        curvature = jax.jit(lambda x, slope=slope: jax.jvp(slope, (x,), (x,))[1])(x)
        exact = np.einsum("bmk,bmnk,bmnj->bmj", x, matrices, matrices)
        assert relative_error(on.get(curvature), exact) < 1e-5


@pytest.mark.only("jax")
def test_jax_moe_in_a_scan_with_index_under_vmap(on):
    layer = experts.layer("int8", (2, 3), 2, 4, 32, 16, stack=(2,), dtype="float32")
    x, gate_up, down, ids, weights = layer.values()
    stacks, g = on.put((gate_up, down)), data.floats(x.shape, "float32")

    def both_layers(x, ids, weights):
        def add(total, index):
            return total + jq.moe(x, *stacks, ids, weights, index=index), None

        return jax.lax.scan(add, jnp.zeros_like(x), jnp.arange(2))[0]

    got = gradients(on, jax.jit(lambda x, w: jax.vmap(both_layers)(x, ids, w)), (x, weights), g)
    each = [moe_gradients(**experts.layer_at(layer, index), g=g) for index in range(2)]
    assert_moe_gradients(on, got, map(np.add, *each))


@pytest.mark.only("jax")
@pytest.mark.parametrize("platform", [None, "tpu"])
def test_jax_widens_one_expert_at_a_time_and_gives_it_only_its_rows(on, platform):
    x, *others = on.put(list(experts.layer("fp8", 64, 2, 32, 48, 24).values()))
    traced = jax.jit(jax.grad(lambda x, others: jq.moe(x, *others).sum())).trace(x, others)
    text = traced.lower(lowering_platforms=platform and (platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all(re.search(r"-> tensor<(1x)?8x\d+xf32>", line) for line in products)
    assert not re.search(r"tensor<32x\d\dx\d\dx(bf16|f32)>", text)


@pytest.mark.only("torch")
@pytest.mark.parametrize("sizes", [[4] * 32, [128] + [0] * 31, [1] * 31 + [97]], ids=max)
def test_torch_gives_each_expert_only_its_rows(on, sizes):
    from jaxquant._torch.ragged_gradient import _tiles

    tile_experts, rows = _tiles(on.put(np.cumsum(sizes)), 128)
    assert rows.numel() <= 2 * 128
    in_use = on.get(tile_experts[:, None].expand_as(rows)[rows < 128])
    assert in_use.tolist() == np.repeat(np.arange(32), sizes).tolist()


@pytest.mark.only("torch")
def test_torch_compiles_for_any_number_of_tokens_and_differentiates_twice(on):
    torch.compiler.reset()
    bias, sizes = on.put((data.floats((4, 32), "float32"), np.array([2, 0, 1, 3])))

    def loss(x, gate_up, down, ids, weights):
        y = jq.ragged_linear(jq.moe(x, gate_up, down, ids, weights), gate_up, sizes, bias)
        return y.square().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 20):
        arguments = on.put(
            list(experts.layer("int8", tokens, 2, 4, 48, 16, dtype="float32").values())
        )
        moving = [each.requires_grad_() for each in (arguments[0], arguments[4], bias)]
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 20 else "default"):
            got = torch.autograd.grad(compiled(*arguments), moving)
        torch.testing.assert_close(got, torch.autograd.grad(loss(*arguments), moving))

    x, w = moving[0], arguments[1]
    (dx,) = torch.autograd.grad(jq.ragged_linear(x, w, sizes).square().sum(), x, create_graph=True)
    wide = oracle.dequantize(on.get(w)).astype(np.float64)[2]
    (second,) = torch.autograd.grad(dx[2, 0], x)
    assert relative_error(on.get(second)[2], 2 * (wide.T @ wide)[0]) < 1e-5


@pytest.mark.only("torch", "cuda")
def test_torch_captures_a_backward_pass_and_replays_it_with_new_routing(on):
    x, gate_up, down, ids, weights = on.put(list(experts.layer("int8", 9, 2, 4, 48, 16).values()))

    def slope():
        tokens = x.detach().requires_grad_()
        return torch.autograd.grad(jq.moe(tokens, gate_up, down, ids, weights).sum(), tokens)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        slope()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            captured = slope()
    torch.cuda.synchronize()
    ids.sub_(1)
    graph.replay()
    torch.testing.assert_close(captured, slope())
