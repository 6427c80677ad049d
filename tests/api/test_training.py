"""`scheme` and `backward`, in both frameworks."""

import functools

import jax
import numpy as np
import pytest

import jaxquant as jq

from support import data, experts, oracle, training
from support.checks import assert_same_bits, relative_error
from support.gradients import assert_gradient, gradients
from support.training import assert_product_of_codes

each_scheme = pytest.mark.parametrize("scheme", data.SCHEMES)
SIZES = np.array([140, 0, 3, 100], np.int32)  # of 260 rows


def both(scheme):
    return {"scheme": scheme, "backward": scheme}


def dense(rows=(3, 90), n=136, k=264, dtype="float32"):
    shapes = (*rows, k), (n, k), (*rows, n)
    return [data.floats(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def ragged(m=260, n=136, k=144, dtype="float32", count=4):
    shapes = (m, k), (count, n, k), (m, n)
    return [data.floats(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def ragged_layer(on, sizes=SIZES, **options):
    sizes = on.put(sizes)
    return lambda x, w, bias=None: jq.ragged_linear(x, w, sizes, bias, **options)


def weight(w, scheme):
    return jq.quantize_weight(w, scheme, contract_axes=-1, batch_axes=range(w.ndim - 2))


def value(on, function, arguments):
    """The result of a call that is being differentiated."""
    if on.framework == "torch":
        return on.get(function(*(each.requires_grad_() for each in on.put(arguments))))
    return on.get(jax.vjp(function, *on.put(arguments))[0])


@each_scheme
@pytest.mark.parametrize("backward", [None, "int8", "fp8-block"])
def test_the_result_has_the_bits_of_a_quantised_weight(on, scheme, backward):
    (x, w, _), bias = dense(dtype="bfloat16"), data.floats((136,))
    layer = functools.partial(jq.linear, scheme=scheme, backward=backward)
    expected = on.call(lambda x, w, bias: jq.linear(x, weight(w, scheme), bias), x, w, bias)
    assert_same_bits(on.call(layer, x, w, bias), expected)
    assert_same_bits(value(on, layer, [x, w, bias]), expected)

    x, w, _ = ragged(dtype="bfloat16")
    expected = on.call(lambda x, w: ragged_layer(on)(x, weight(w, scheme)), x, w)
    assert_same_bits(
        value(on, ragged_layer(on, scheme=scheme, backward=backward), [x, w]), expected
    )


@pytest.mark.parametrize(
    ("scheme", "backward", "dtype"),
    [
        *((scheme, scheme, "float32") for scheme in data.SCHEMES),
        ("int8", "fp8-block", "bfloat16"),
        ("fp8-block", "int8", "float16"),
    ],
)
def test_each_gradient_is_the_product_of_the_rounded_operands(on, scheme, backward, dtype):
    (x, w, dy), bias = dense(dtype=dtype), data.floats((136,), dtype)
    layer = functools.partial(jq.linear, scheme=scheme, backward=backward)
    dx, dw, dbias = gradients(on, layer, [x, w, bias], dy)
    for got, like, exact in zip(
        (dx, dw), (x, w), training.dense_gradients(x, w, dy, backward), strict=True
    ):
        assert_product_of_codes(on, got, like, exact, backward)
    assert_gradient(dbias, bias, dy.astype(np.float64).sum((0, 1)))


@each_scheme
def test_experts_and_nans_past_the_last_group(on, scheme):
    (x, w, dy), bias = ragged(), data.floats((4, 136), "float32")
    expected = training.ragged_gradients(x, w, SIZES, dy, scheme)
    x[243:], dy[243:] = np.nan, np.nan
    dx, dw, dbias = gradients(on, ragged_layer(on, **both(scheme)), [x, w, bias], dy)
    for got, like, exact in zip((dx, dw), (x, w), expected, strict=True):
        assert_product_of_codes(on, got, like, exact, scheme)
    assert not dw[1].any()
    assert not dx[243:].any()
    sums = [dy[start:end].sum(0, np.float64) for start, end in training.bounds(SIZES, 260)]
    assert_gradient(dbias, bias, np.stack(sums))


@each_scheme
def test_a_tiny_gradient_is_as_accurate_as_any(on, scheme):
    x, w, dy = dense()
    exact = dy.astype(np.float64) @ w, np.einsum("abn,abk->nk", dy.astype(np.float64), x)
    layer = functools.partial(jq.linear, **both(scheme))
    usual, tiny = (gradients(on, layer, [x, w], dy * np.float32(size)) for size in (1, 1e-20))
    for first, second, wanted in zip(usual, tiny, exact, strict=True):
        assert relative_error(first, wanted) < 0.05
        assert relative_error(second, wanted * 1e-20) < 1.05 * relative_error(first, wanted)


@each_scheme
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_nan_or_an_infinity_shows_and_stays_with_its_expert(on, scheme, special):
    x, w, dy = ragged()
    dy[141, 7] = special
    dx, dw = gradients(on, functools.partial(jq.linear, **both(scheme)), [x, w[0]], dy)
    assert np.flatnonzero(~np.isfinite(dx).all(1)).tolist() == [141]
    assert np.flatnonzero(~np.isfinite(dw).all(1)).tolist() == [7]
    dx, dw = gradients(on, ragged_layer(on, **both(scheme)), [x, w], dy)
    assert not np.isfinite(dx[141]).any()
    assert np.argwhere(~np.isfinite(dw).all(2)).tolist() == [[2, 7]]


def test_int8_sums_past_the_limit_of_an_int32(on):
    """With every code at 127, a sum of 140,000 would wrap around."""
    long, layer = 140_000, functools.partial(jq.linear, **both("int8"))
    ones = functools.partial(np.ones, dtype=np.float32)
    np.testing.assert_allclose(gradients(on, layer, [ones((long, 2)), ones((3, 2))])[1], long, 1e-6)
    np.testing.assert_allclose(gradients(on, layer, [ones((3, 2)), ones((long, 2))])[0], long, 1e-6)
    sizes = np.array([5, long, 0], np.int32)
    layer = ragged_layer(on, sizes, **both("int8"))
    dw = gradients(on, layer, [ones((long + 9, 2)), ones((3, 4, 2))])[1]
    np.testing.assert_allclose(dw, np.broadcast_to(sizes[:, None, None], dw.shape), 1e-6)
    dx = gradients(on, layer, [ones((6, 2)), ones((3, long, 2))])[0]
    np.testing.assert_allclose(dx, long, 1e-6)


@each_scheme
def test_without_backward_the_gradients_are_in_floats(on, scheme):
    x, w, dy = ragged()
    dtype, group = scheme.removesuffix("-block"), (1, 128 if "block" in scheme else -1)
    rounded_x = oracle.dequantize(oracle.quantize(x, dtype, group=group), "float64")
    rounded_w = oracle.dequantize(oracle.quantize_weight(w, scheme), "float64")
    with jax.default_matmul_precision("highest"):
        dx, dw = gradients(on, functools.partial(jq.linear, scheme=scheme), [x, w[0]], dy)
        of_experts = gradients(on, ragged_layer(on, scheme=scheme), [x, w], dy)
    assert_gradient(dx, x, dy @ rounded_w[0])
    assert_gradient(dw, w[0], dy.T @ rounded_x)
    groups = [slice(*pair) for pair in training.bounds(SIZES, 260)]
    assert_gradient(of_experts[1], w, np.stack([dy[rows].T @ rounded_x[rows] for rows in groups]))
    assert_gradient(of_experts[0][:140], x[:140], dy[:140] @ rounded_w[0])


@pytest.mark.parametrize(
    ("stored", "backward", "pack"),
    [("int8", "int8", True), ("fp8-block", "fp8-block", True), ("fp8-block", "fp8", False)],
)
def test_a_weight_in_8_bits_gets_dx_alone(on, stored, backward, pack):
    x, w, dy = ragged(k=140)
    codes = oracle.quantize_weight(w, stored)
    q = jq.pack(on.put(codes)) if pack else on.put(codes)
    floats, index = oracle.dequantize(codes), on.put(np.array(2, np.int32))
    (dx,) = gradients(on, lambda x: jq.linear(x, q, index=index, backward=backward), [x], dy)
    exact = training.dense_gradients(x, floats[2], dy, backward)[0]
    assert_product_of_codes(on, dx, x, exact, backward)
    (dx,) = gradients(on, lambda x: ragged_layer(on, backward=backward)(x, q), [x], dy)
    exact = training.ragged_gradients(x, floats, SIZES, dy, backward)[0]
    assert_product_of_codes(on, dx, x, exact, backward)


def test_index_keywords_and_quantised_activations(on):
    x, w, dy = ragged()
    options = both("int8") | {"index": on.put(np.array(9, np.int32)), "symmetric": False}
    layer = functools.partial(jq.linear, **options)
    expected = on.call(lambda x, w: jq.linear(x, weight(w, "int8"), symmetric=False), x, w[3])
    assert_same_bits(value(on, layer, [x, w]), expected)
    dx, dw = gradients(on, layer, [x, w], dy)
    exact = training.dense_gradients(x, w[3], dy, "int8")
    assert_product_of_codes(on, dx, x, exact[0], "int8")
    assert_product_of_codes(on, dw[3], w[3], exact[1], "int8")
    assert not dw[:3].any()

    codes = oracle.quantize(x, "int8")
    layer = functools.partial(jq.linear, on.put(codes), out_dtype="float32", **both("int8"))
    exact = training.dense_gradients(oracle.dequantize(codes), w[0], dy, "int8")
    assert_product_of_codes(on, gradients(on, layer, [w[0]], dy)[0], w[0], exact[1], "int8")


@pytest.mark.parametrize(
    "shape", [((0,), 8, 16), ((4,), 0, 16), ((4,), 8, 0), ((), 8, 16)], ids=str
)
def test_empty_arrays_and_a_single_token(on, shape):
    x, w, dy = dense(*shape)
    dx, dw = gradients(on, functools.partial(jq.linear, **both("int8")), [x, w], dy)
    np.testing.assert_allclose(dx, dy @ w, atol=0.5)
    np.testing.assert_allclose(dw, np.atleast_2d(dy).T @ np.atleast_2d(x), atol=1e-4)


@pytest.mark.parametrize(("scheme", "backward"), [("int8", "int8"), ("fp8-block", None)])
@pytest.mark.parametrize("pair", [False, True])
def test_gated_linear(on, scheme, backward, pair):
    (x, w, dy), options = dense(n=256), {"scheme": scheme, "backward": backward}
    weights = np.split(w / 16, 2) if pair else [w / 16]

    def gated(x, *w):
        return jq.gated_linear(x, w if pair else w[0], **options)

    def in_steps(x, *weights):
        halves = [jq.linear(x, w, **options) for w in weights]
        gate, up = halves if pair else (halves[0][..., :128], halves[0][..., 128:])
        return gate / (1 + np.e**-gate) * up

    def frozen(x, *weights):
        w = [weight(w, scheme) for w in weights]
        return jq.gated_linear(x, w if pair else w[0])

    assert_same_bits(on.call(gated, x, *weights), on.call(frozen, x, *weights))
    got, expected = (gradients(on, f, [x, *weights], dy[..., :128]) for f in (gated, in_steps))
    assert max(map(relative_error, got, expected)) < 2e-3  # a last bit may change a code


@pytest.mark.parametrize(
    ("scheme", "backward"), [("int8", "int8"), ("fp8", "fp8-block"), ("int8", None)]
)
def test_moe(on, scheme, backward):
    layer = experts.layer("int8", (70,), 2, 4, 64, 48, dtype="float32")
    ids = np.where(layer["expert_ids"] == 2, -1, layer["expert_ids"])
    floats = [oracle.dequantize(layer[name]) for name in ("gate_up", "down")]
    arguments, dy = [layer["x"], *floats, layer["expert_weights"]], data.floats((70, 64), "float32")
    chosen = ids[..., None] == np.arange(4)

    def exact(x, gate_up, down, weights):
        gate, up = jax.numpy.split(jax.numpy.einsum("td,ehd->teh", x, gate_up), 2, -1)
        shares = (weights[..., None] * chosen).sum(1)
        return jax.numpy.einsum("teh,edh,te->td", jax.nn.silu(gate) * up, down, shares)

    def moe(x, gate_up, down, weights):
        return jq.moe(x, gate_up, down, on.put(ids), weights, scheme=scheme, backward=backward)

    def frozen(x, gate_up, down, weights):
        return jq.moe(x, weight(gate_up, scheme), weight(down, scheme), on.put(ids), weights)

    assert_same_bits(value(on, moe, arguments), on.call(frozen, *arguments))
    got = gradients(on, moe, arguments, dy)
    for found, wanted in zip(got, jax.vjp(exact, *arguments)[1](dy), strict=True):
        assert relative_error(found, np.asarray(wanted)) < (0.03 if scheme == "int8" else 0.09)
    assert not got[1][2].any()
    x, _, down, weights = on.put(arguments)
    (alone,) = gradients(on, lambda gate_up: moe(x, gate_up, down, weights), floats[:1], dy)
    assert_same_bits(alone, got[1])


def test_errors(on):
    x, w, _ = on.put(ragged(m=6))
    q, sizes = weight(w, "fp8"), on.put(SIZES)
    ids, shares = on.put([np.zeros((6, 1), np.int32), np.ones((6, 1), np.float32)])
    layers = {
        "w": lambda w, **options: jq.ragged_linear(x, w, sizes, **options),
        "gate_up": lambda w, **options: jq.moe(x, w, w, ids, shares, **options),
    }
    for name, layer in layers.items():
        with pytest.raises(TypeError, match=f"{name} must be a Quantized.* or pass a scheme"):
            layer(w)
    layers = [
        *layers.values(),
        *(functools.partial(f, x, index=0) for f in (jq.linear, jq.gated_linear)),
    ]
    for layer in layers:
        with pytest.raises(TypeError, match="is in 8 bits already"):
            layer(q, scheme="fp8")
        with pytest.raises(TypeError, match="backward needs a scheme"):
            layer(w, backward="fp8")
        with pytest.raises(ValueError, match="backward must be one of"):
            layer(w, scheme="fp8", backward="e5m2")
        with pytest.raises(ValueError, match=r"must be \[.*N, K\]"):
            layer(w[0], scheme="fp8")
    with pytest.raises(ValueError, match="the same K"):
        jq.linear(x[:, :9], w[0], **both("fp8"))
    with pytest.raises(TypeError, match="packed float weight"):
        jq.linear(x, jq.pack(w[0]), scheme="fp8")

    def of_scale(scale):
        return jq.linear(x, jq.Quantized(q.values[0], scale), backward="fp8")

    with pytest.raises(TypeError, match="no gradient with respect to a scale"):
        gradients(on, of_scale, [on.get(q.scale[0])])


@pytest.mark.only("torch")
@pytest.mark.parametrize("backward", [None, "int8"])
def test_torch_refuses_a_second_derivative(on, backward):
    import torch

    x, w, _ = (each.requires_grad_() for each in on.put(dense()))
    out = jq.linear(x, w, scheme="int8", backward=backward)
    with pytest.raises(TypeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), w, create_graph=True)


@pytest.mark.only("torch")
def test_torch_saves_codes_and_compiles(on):
    import torch

    x, w, dy = ragged(dtype="bfloat16")
    of_experts, saved = ragged_layer(on, **both("fp8-block")), []

    def layers(x, w):
        return jq.linear(x, w[0], **both("int8")) + of_experts(x, w)

    def gated_layers(x, w):
        halves = [jq.gated_linear(x, w[i], activation="gelu_tanh", **both("fp8")) for i in (0, 1)]
        return torch.cat(halves, -1)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        expected = gradients(on, layers, [x, w], dy)
    assert torch.bfloat16 not in {tensor.dtype for tensor in saved}
    compile = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    for got, wanted in zip(gradients(on, compile(layers), [x, w], dy), expected, strict=True):
        assert_same_bits(got, wanted)
    both_ways = (
        gradients(on, f, [x, w], dy) for f in (compile(gated_layers, dynamic=True), gated_layers)
    )
    assert max(map(relative_error, *both_ways)) < 0.01
