"""Gradients of `linear`, in both frameworks, and the errors for all others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import relative_error
from support.gradients import assert_gradient, gradients
from support.targets import HAS_TORCH

if HAS_TORCH:
    import torch

REFUSAL = "no gradient.*linear.*dot_general"
N, K = 130, 200


@pytest.fixture(autouse=True)
def _full_float32_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize(
    ("rows", "dtype", "out_dtype"),
    [((2, 3), "float32", "float32"), ((), "bfloat16", "bfloat16"), ((4,), "float32", "float16")],
    ids=str,
)
def test_straight_through_in_x_and_bias(on, scheme, rows, dtype, out_dtype):
    x, bias = data.floats((*rows, K), dtype), data.floats((N,), dtype)
    w, g = oracle.quantize_weight(data.floats((N, K)), scheme), data.floats((*rows, N), out_dtype)
    for weight in (on.put(w), jq.pack(on.put(w))):
        dx, dbias = gradients(
            on, lambda x, bias, w=weight: jq.linear(x, w, bias, out_dtype=out_dtype), (x, bias), g
        )
        assert_gradient(dx, x, g.astype(np.float64) @ oracle.dequantize(w))
        assert_gradient(dbias, bias, g.astype(np.float64).reshape(-1, N).sum(0))


@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"scale": 0.01}], ids=str)
@pytest.mark.parametrize("group", [jq.PER_ROW, jq.PER_TENSOR], ids=str)
def test_with_an_index_and_quantisation_options(on, options, group):
    x, g = data.floats((4, K), "float32"), data.floats((4, N), "float32")
    stack = data.operand((3, N, K), "int8", group)
    w, index = on.put((stack, np.array(9, np.int32)))
    (dx,) = gradients(on, lambda x: jq.linear(x, w, index=index, **options), (x,), g)
    assert_gradient(dx, x, g.astype(np.float64) @ oracle.dequantize(data.layer_of(stack, 2)))


def test_bias_of_an_x_that_is_already_quantized(on):
    a, b = on.put(data.operands("fp8", 4, N, K))
    bias, g = data.floats((N,), "float32"), data.floats((4, N))
    (dbias,) = gradients(on, lambda bias: jq.linear(a, b, bias), (bias,), g)
    assert_gradient(dbias, bias, g.astype(np.float64).sum(0))


def test_float_weight(on):
    x, w, g = (data.floats(shape, "float32") for shape in ((4, K), (N, K), (4, N)))
    dx, dw = gradients(on, lambda x, w: jq.linear(x, jq.pack(w)), (x, w), g)
    assert_gradient(dx, x, g.astype(np.float64) @ w)
    assert_gradient(dw, w, g.astype(np.float64).T @ x)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("form", ["int8", "packed", "pair", "codes", "float"])
def test_gated_linear_has_the_gradients_of_its_steps(on, form, activation):
    x, bias = data.floats((2, 3, K), "float32"), data.floats((N,), "float32")
    w, g = data.operand((N, K), "int8"), data.floats((2, 3, N // 2), "float32")
    floats, rows = oracle.dequantize(w), (slice(N // 2), slice(N // 2, N))
    halves = [w._replace(values=w.values[half], scale=w.scale[half]) for half in rows]
    weight = on.put({"pair": halves, "float": floats}.get(form, w))
    weight = jq.pack(weight) if form == "packed" else weight
    codes = jq.quantize(on.put(x), "int8")

    def layer(bias, x=codes, weight=weight):
        bias = [bias[half] for half in rows] if form == "pair" else bias
        return jq.gated_linear(x, weight, bias, activation=activation, out_dtype="float32")

    arguments = (bias, x, floats)[: {"codes": 1, "float": 3}.get(form, 2)]
    got = gradients(on, layer, arguments, g)

    def act(gate):
        z = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if activation != "silu" else gate / 2
        return gate * (1 + np.tanh(z)) / 2

    gate_up = on.call(jq.linear, x, floats if form == "float" else w, bias)
    gate, up = np.split(gate_up.astype(np.float64), 2, axis=-1)
    slope = (act(gate + 1e-6) - act(gate - 1e-6)) / 2e-6
    dy = np.concatenate([g * slope * up, g * act(gate)], axis=-1).reshape(-1, N)
    exact = dy.sum(0), (dy @ floats).reshape(x.shape), dy.T @ x.reshape(-1, K)
    for gradient, like, wanted in zip(got, arguments, exact, strict=False):
        assert_gradient(gradient, like, wanted)


def with_scale(q, scale):
    return jq.Quantized(q.values, scale, group=q.group)


def one_expert(q, scales):
    return jq.Quantized(q.values[None], scales[None, :, :1])


def ones(q):
    return (q.scale == q.scale) * 1


# Each takes a float array [8, 8] and an 8-bit weight of that shape.
REFUSED = {
    "quantize": lambda f, w: jq.dequantize(jq.quantize(f, "int8")),
    "scale of quantize": lambda f, w: jq.quantize(f, "fp8").scale,
    "quantize_weight": lambda f, w: jq.quantize_weight(f, "int8", contract_axes=0).scale,
    "silu": lambda f, w: jq.silu_mul_quantize(f, "fp8").scale,
    "residual": lambda f, w: jq.add_rms_norm_quantize(f, f, f[0], "fp8")[1],
    "dequantize": lambda f, w: jq.dequantize(with_scale(w, f[:, :1])),
    "scaled_matmul's bias": lambda f, w: jq.scaled_matmul(w, w, f[0]),
    "linear's quantized x": lambda f, w: jq.linear(jq.quantize(f, "fp8"), w, f[0]),
    "linear's weight scale": lambda f, w: jq.linear(f, with_scale(w, f[:, :1])),
    "linear's static scale": lambda f, w: jq.linear(f, w, scale=f[0, 0]),
    "linear's amax_limit": lambda f, w: jq.linear(f, w, amax_limit=f[0, 0]),
    "gated_linear's quantized x": lambda f, w: jq.gated_linear(jq.quantize(f, "fp8"), w),
    "gated_linear's weight scale": lambda f, w: jq.gated_linear(f, (w, with_scale(w, f[:, :1]))),
    "gated_linear's static scale": lambda f, w: jq.gated_linear(f, w, scale=f[0, 0]),
    "ragged_linear's weight scale": lambda f, w: jq.ragged_linear(f, one_expert(w, f), ones(w)[0]),
    "ragged_linear's static scale": lambda f, w: jq.ragged_linear(
        f, one_expert(w, w.scale), ones(w)[0], scale=f[0, 0]
    ),
    "moe's weight scale": lambda f, w: jq.moe(
        f, [one_expert(w, w.scale)] * 2, one_expert(w, f), ones(w), f[:, :1], first_expert=1
    ),
    "vllm": lambda f, w: jq.vllm_ops.scaled_fp8_quant(f)[1],
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_gradient_is_an_error(on, name):
    w = on.put(data.operand((8, 8), "fp8"))
    with pytest.raises(TypeError, match=REFUSAL):
        gradients(on, lambda f: REFUSED[name](f, w), (data.floats((8, 8), "float32"),))


@pytest.mark.parametrize("name", ["dequantize", "linear's weight scale", "linear's static scale"])
def test_gradient_of_a_scale_is_refused_as_such(on, name):
    w = on.put(data.operand((8, 8), "fp8"))
    with pytest.raises(TypeError, match="no gradient with respect to a scale"):
        gradients(on, lambda f: REFUSED[name](f, w), (data.floats((8, 8), "float32"),))


def test_gradient_of_fp8_codes_is_an_error(on):
    x, w = on.put(data.floats((2, 8))), data.operand((8, 8), "fp8")
    scale = on.put(w.scale)
    with pytest.raises(TypeError, match="no gradient with respect to an 8-bit weight"):
        gradients(on, lambda codes: jq.linear(x, jq.Quantized(codes, scale)), (w.values,))


@pytest.mark.only("torch")
def test_writing_into_a_given_tensor_does_not_detach(on):
    import jaxquant.torch  # noqa: F401

    x = on.put(data.floats((2, 8))).requires_grad_()
    q = jq.quantize(x.detach(), "fp8", group=jq.PER_TENSOR)
    with pytest.raises(TypeError, match=REFUSAL):
        jq.vllm_ops.scaled_fp8_quant(x, output=q.values)
    with pytest.raises(TypeError, match=REFUSAL):
        torch.ops.jaxquant.static_scaled_fp8_quant(q.values, x, q.scale)


def chain(x, weights):
    for w in weights:
        x = jq.linear(x, w)
    return x


@pytest.mark.only("jax")
def test_jax_keeps_no_widened_weight_between_layers(on):
    x, w = on.put((data.floats((2, 512), "float32"), data.operand((512, 512), "fp8")))
    _, pull_back = jax.vjp(lambda x: chain(x, [w, w]), x)
    assert {leaf.dtype for leaf in jax.tree.leaves(pull_back) if leaf.size > x.size} == {w.dtype}
    gradient = jax.jit(jax.grad(lambda x, weights: jnp.square(chain(x, weights)).sum()))
    memory = gradient.lower(x, [w] * 8).compile().memory_analysis()
    one_layer = gradient.lower(x, [w]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < one_layer.temp_size_in_bytes + 4 * w.values.size


@pytest.mark.only("torch")
def test_torch_keeps_no_widened_weight_between_layers(on):
    x, w = on.put((data.floats((2, 512), "float32"), data.operand((512, 512), "fp8")))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        chain(x.requires_grad_(), [w, w])
    assert {t.data_ptr() for t in saved} == {w.values.data_ptr(), w.scale.data_ptr()}


@pytest.mark.only("jax")
def test_jax_forward_mode_second_order_vmap_scan_and_remat(on):
    x, stack = data.floats((3, 2, 32), "float32"), data.operand((3, 32, 32), "int8")
    wide = oracle.dequantize(stack).astype(np.float64)
    w = on.put(stack)

    def first(x):
        return jq.linear(x, w, index=0)

    def scanned(x):
        layer = jax.checkpoint(lambda x, i: (jq.linear(x, w, index=i), None))
        return jax.lax.scan(layer, x, jnp.arange(3))[0]

    assert_gradient(on.get(jax.jvp(first, (x,), (x,))[1]), x, x @ wide[0].T)
    hessian = jax.jit(jax.hessian(lambda row: jnp.square(first(row)).sum() / 2))(x[0, 0])
    assert relative_error(on.get(hessian), wide[0].T @ wide[0]) < 1e-6
    (dx,) = gradients(on, jax.jit(scanned), (x,), x)
    assert_gradient(dx, x, x @ wide[2] @ wide[1] @ wide[0])
    (dx,) = gradients(on, lambda x: jax.vmap(jq.linear)(x, w), (x,), x)
    assert_gradient(dx, x, x @ wide)
    (dx,) = gradients(on, lambda x: jax.vmap(jq.linear, (None, 0))(x, w), (x[0],), x)
    assert_gradient(dx, x[0], (x @ wide).sum(0))


@pytest.mark.only("torch")
def test_torch_result_can_be_written_to_and_differentiated_twice(on):
    w = data.operand((N, K), "int8")
    x = on.put(data.floats((K,), "float32")).requires_grad_()
    out = jq.linear(x, on.put(w)).mul_(0.5)
    (dx,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    (row,) = torch.autograd.grad(dx[0], x)
    wide = oracle.dequantize(w).astype(np.float64)
    assert relative_error(on.get(row), (wide.T @ wide)[0] / 2) < 1e-6


@pytest.mark.only("torch")
@pytest.mark.parametrize("function", [jq.linear, lambda x, w: jq.quantize(x, "fp8")])
def test_torch_forward_mode_is_an_error_and_not_zero(on, function):
    x, w = on.put((data.floats((2, 8)), data.operand((8, 8), "fp8")))
    function(x, w)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        function(torch.autograd.forward_ad.make_dual(x, x), w)


def test_adapter_trains_before_a_frozen_layer(on):
    x, change = data.floats((64, 32), "float32"), data.floats((32, 32), "float32") / 50
    w = oracle.quantize_weight(data.floats((32, 32)) / np.float32(10), "int8")
    x, w, target = on.put((x, w, (x + x @ change) @ oracle.dequantize(w).T))

    def loss(adapter):
        return ((jq.linear(x + x @ adapter, w) - target) ** 2).mean()

    adapter = np.zeros_like(change)
    before = on.call(loss, adapter)
    for _ in range(60):
        adapter -= np.float32(0.1) * gradients(on, on.jit(loss), (adapter,))[0]
    assert on.call(loss, adapter) < before / 10


def by_dot_general(rows, w, bias):
    return jq.dot_general(rows, jq.dequantize(w), (((1,), (1,)), ((), ())), scheme="int8") + bias


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    "layer",
    [jq.linear, jax.checkpoint(jax.vmap(jq.linear, (0, None, None))), by_dot_general],
    ids=["linear", "vmap", "dot_general"],
)
def test_second_derivative_through_a_scan(on, layer):
    x, bias = data.floats((3, 2, 32), "float32"), data.floats((8,), "float32")
    w = oracle.quantize_weight(data.floats((8, 32)), "int8")
    wide, point, w = oracle.dequantize(w).astype(np.float64), on.put((x, bias)), on.put(w)

    def loss(x, bias):
        return jax.lax.scan(lambda _, rows: (None, layer(rows, w, bias) ** 2 / 2), None, x)[1].sum()

    in_x, in_bias = on.get(jax.jvp(jax.grad(loss, (0, 1)), point, point)[1])
    assert relative_error(in_x, (x @ wide.T + bias) @ wide) < 1e-5
    assert relative_error(in_bias, (x @ wide.T + bias).sum((0, 1))) < 1e-5


@pytest.mark.only("jax")
def test_gradient_outside_two_vmaps_over_inner_axes(on):
    x, bias = data.floats((2, 3, 32), "float32"), data.floats((8, 4), "float32")
    stack, g = data.operand((3, 8, 32), "int8"), data.floats((4, 3, 2, 8), "float32")
    w = on.put(stack)
    layers = jax.jit(jax.vmap(jax.vmap(jq.linear, (1, 0, None)), (None, None, 1)))
    dx, dbias = gradients(on, lambda x, bias: layers(x, w, bias), (x, bias), g)
    g = g.astype(np.float64)
    assert_gradient(dx, x, np.einsum("belo,eok->lek", g, oracle.dequantize(stack)))
    assert_gradient(dbias, bias, g.sum((1, 2)).T)
