"""`quantize_fn` on plain `jnp`: the ways in which a weight can reach its product."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxquant as jq

from support import hlo
from support.checks import assert_same_bits
from support.programs import assert_close, check_in_8_bits, normal, weight

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.only("jax")]

D = 128
X = normal(2, 3, D)
SIZES = np.array([1, 0, 3, 2], np.int32)


def rows(x):
    return x.reshape(-1, D)


# The weight's shape, and a function of it, the activations and a traced 1.
PRODUCTS = {
    "left": ((64, D), lambda w, x, i: w @ x[0].T),
    "vector": ((64, D), lambda w, x, i: w @ x[0, 0]),
    "heads": ((2, D, 32), lambda w, x, i: jnp.einsum("btd,ndh->nbht", x, w)),
    "k reversed": (
        (2, 40, 64),
        lambda w, x, i: jnp.einsum("nfh,bthn->fbt", w, x.reshape(2, 3, 64, 2)),
    ),
    "k merged": ((2, 64, 40), lambda w, x, i: x @ w.swapaxes(0, 1).reshape(D, 40)),
    "batched": ((D, 3, 32), lambda w, x, i: jnp.einsum("bed,def->bef", x, w)),
    "batch in an axis": (
        (3 * D, 32),
        lambda w, x, i: jnp.einsum("bed,edf->ebf", x, w.reshape(3, D, 32)),
    ),
    "mask": ((D, 32), lambda w, x, i: (x > 0) @ w),
    "flat": ((D * 32,), lambda w, x, i: x @ w.reshape(32, D).T),
    "scaled": ((D, 32), lambda w, x, i: x @ (-(3.0 * w) / (i + 1.0))),
    "cast": (
        (D, 32),
        lambda w, x, i: (
            x.astype("bfloat16") @ lax.stop_gradient(checkpoint_name(w, "w")).astype("bfloat16")
        ),
    ),
    "picked": ((3, D, 32), lambda w, x, i: (x @ w[2], x @ w[i], x @ w[i - 2], x @ w[1:][i][None])),
    "taken": ((D, 3, 32), lambda w, x, i: (x @ jnp.take(w, i, 1), x @ jnp.unstack(w, axis=1)[2])),
    "picked twice": ((2, 3, D, 32), lambda w, x, i: (x @ w[i, 2], x @ w.reshape(6, D, 32)[i + 3])),
    "layer of experts": ((3, 2, D, 32), lambda w, x, i: jnp.einsum("bed,edf->bef", x, w[:, i])),
    "picked and whole": ((2, D, 32), lambda w, x, i: (x @ w[1], jnp.einsum("btd,edf->btfe", x, w))),
    "split": ((D, 3 * D), lambda w, x, i: [x @ part for part in jnp.split(w, 3, 1)]),
    "split unevenly": (
        (2, D, 400),
        lambda w, x, i: [x @ part for part in jnp.split(w[i], [256], 1)],
    ),
    "split along k": ((2 * D, 32), lambda w, x, i: x @ w[:D] + jnp.sin(x) @ w[D:]),
    "interleaved": ((D, 64), lambda w, x, i: x @ w[:, ::2] * (x @ w[:, 1::2])),
    "ragged": (
        (4, 2, 32, D),
        lambda w, x, i: lax.ragged_dot(rows(x), w.transpose(0, 3, 1, 2).reshape(4, D, 64), SIZES),
    ),
    "ragged layer": ((4, 2, D, 32), lambda w, x, i: lax.ragged_dot(rows(x), w[:, i], SIZES)),
}


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_a_weight_reaches_its_product_in_any_layout(on, scheme):
    def fn(params, x, i):
        return {name: product(params[name], x, i) for name, (_, product) in PRODUCTS.items()}

    params = {name: weight(*shape) for name, (shape, _) in PRODUCTS.items()}
    check_in_8_bits(fn, *on.put((params, X, np.array(1))), scheme=scheme)


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-block"])
def test_a_product_has_the_bits_of_linear(on, scheme):
    """The leaf is quantised before its cast, with K in its own order and not the product's."""

    def fn(w, x):
        return jnp.einsum("thn,nfh->tf", x, w.astype(x.dtype))

    w, x = on.put((weight(3, 40, 64), normal(5, 64, 3, dtype="bfloat16")))
    qw, report = jq.quantize_params(fn, w, x, scheme=scheme)
    by_hand = jq.quantize_weight(w, scheme, contract_axes=(0, 2))
    assert (qw.shape, qw.dtype, report.share) == (w.shape, w.dtype, 1)
    assert (report.bytes_before, report.bytes_after) == (w.nbytes, qw.nbytes)
    assert_same_bits(*on.get((qw.quantized.values, by_hand.values)))
    expected = jq.linear(x.swapaxes(1, 2).reshape(5, -1), by_hand)
    assert_same_bits(*on.get((jq.quantize_fn(fn)(qw, x), expected)))


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(w, x, **options):
    return lax.scan(lambda x, w: (layer(x, w), x), x, w, **options)


def carried(w, x):
    def step(carry):
        i, w, x = carry
        return i + 1, *jax.checkpoint(lambda w, x: (w, layer(x, w[i])))(w, x)

    return lax.while_loop(lambda carry: carry[0] < 3, step, (0, w, x))[2]


def in_groups(w, x):
    return lax.scan(lambda x, group: scanned(group, x), x, w.reshape(2, 2, D, D))[0]


LOOPS = {
    "scan": scanned,
    "reversed": lambda w, x: scanned(w[1:], x, reverse=True, unroll=2),
    "axis 1": lambda w, x: scanned(w.reshape(D, 4, D).swapaxes(0, 1), x),
    "nested": in_groups,
    "cond": lambda w, x: lax.cond(x[0, 0, 0] > 0, lambda: x @ w[0], lambda: x @ w[3]),
    "jit": lambda w, x: jax.jit(layer)(x, jax.jit(lambda w: w[2] * 2)(w)),
    "checkpoint": jax.checkpoint(scanned),
}


def test_weights_are_followed_into_control_flow_and_are_never_copied(on):
    loops = LOOPS | {"while": carried}

    def fn(params, x):
        return {name: loop(params[name], x) for name, loop in loops.items()}

    params, x = on.put(({name: weight(4, D, D) for name in loops}, X))
    qparams, report = jq.quantize_params(fn, params, x, scheme="int8")
    compiled = jax.jit(jq.quantize_fn(fn)).lower(qparams, x).compile()
    assert report.share == 1
    assert_close(compiled(qparams, x), jax.jit(fn)(params, x))
    assert hlo.copies_of(compiled, (D, D)) == []


@jax.custom_vjp
def reversed_gradient(x, w):
    return x @ w


reversed_gradient.defvjp(lambda x, w: (x @ w, w), lambda w, dy: (-dy @ w.T, None))


@jax.custom_jvp
def doubled_tangent(x, w):
    return x @ w


doubled_tangent.defjvp(lambda p, t: (p[0] @ p[1], 2 * t[0] @ p[1]))


@jax.custom_vjp
def clipped_gradient(w):
    return w


clipped_gradient.defvjp(lambda w: (w, None), lambda _, dw: (dw.clip(-1, 1),))


def test_gradients_reach_float_leaves_and_arguments_by_custom_rules_too(on):
    def fn(params, x):
        w = params["w"]
        x = LOOPS["checkpoint"](w[:2], x * params["gain"])[0]
        x = reversed_gradient(x, w[2]) + doubled_tangent(x, w[3])
        return jnp.sin(x @ (clipped_gradient(w[0]) * params["scalar"])).sum()

    def gradients(fn):
        def loss(floats, w, x):
            return fn(floats | {"w": w}, x)

        return lambda p, x: jax.grad(loss, (0, 2))(p | {"w": None}, p["w"], x)

    params = {"w": weight(4, D, D), "gain": weight(D) * 8, "scalar": np.array(0.5, "float32")}
    check_in_8_bits(fn, *on.put((params, X)), transform=gradients)


def test_a_custom_derivative_keeps_the_8_bit_result(on):
    w, x = on.put((weight(D, D), X))
    qw, _ = jq.quantize_params(lambda w, x: x @ w, w, x, scheme="int8")
    fn = jq.quantize_fn(lambda w, x: reversed_gradient(x, w))
    found = jax.jit(lambda qw, x: (fn(qw, x), jax.vjp(lambda x: fn(qw, x), x)[0]))(qw, x)
    for result in found:
        assert_same_bits(*on.get((result, jq.linear(x, qw.quantized))))


def test_no_token_depends_on_another_and_vmap_makes_one_product(on):
    def fn(w, x, *, name, power):
        return {"name": name, "y": (w @ x) ** power}

    w, x = on.put((weight(64, D), rows(X)))
    example = jax.ShapeDtypeStruct((D,), "float32")
    qw, _ = jq.quantize_params(lambda w, x, name: w @ x, w, example, "static", scheme="int8")
    one = jq.quantize_fn(fn)(qw, x[0], name="y", power=1)
    many = jax.jit(
        jax.vmap(lambda qw, x: jq.quantize_fn(fn)(qw, x, name="", power=1)["y"], (None, 0))
    )
    compiled = many.lower(qw, x).compile()
    assert (one["name"], hlo.kernels(compiled)) == ("y", ["linear"])
    assert "while" not in [result.opcode for result in hlo.results(compiled)]
    assert_same_bits(*on.get((compiled(qw, x.at[1:].multiply(1e4))[0], one["y"])))


def test_a_layer_that_is_out_of_range_is_nan_or_clamped_as_in_float(on):
    def fn(w, x, i):
        return x @ jnp.take(w, i, 0), x @ w[i]

    w, x, i = on.put((weight(3, D, 32), X, np.array(7)))
    qw, _ = jq.quantize_params(fn, w, x, i, scheme="int8")
    taken, indexed = jax.jit(jq.quantize_fn(fn))(qw, x, i)
    assert np.isnan(taken).all()
    assert_close(indexed, X @ on.get(w)[2])


def test_a_use_that_the_trace_did_not_show_gets_dequantised_values_and_a_warning(on):
    def fn(params, x):
        return [x @ params["block"][name] for name in "abc"]

    def other(params, x):
        a, b, c = params["block"].values()
        return params["block"]["a"], a[1:3, ::2] * 2, x @ b.T, params["gain"] @ c

    params = on.put({"block": dict.fromkeys("abc", weight(D, D)), "gain": weight(D)})
    qparams, _ = jq.quantize_params(fn, params, X, scheme="fp8")
    with pytest.warns(UserWarning, match="is dequantised") as caught:
        same, *found = jax.jit(jq.quantize_fn(other))(qparams, X)
    assert [str(each.message).split()[0] for each in caught] == ["block.a", "block.b", "block.c"]
    assert type(same) is type(qparams["block"]["a"])
    floats = np.asarray(same.dequantize())
    exact = other({"block": dict.fromkeys("abc", floats), "gain": weight(D)}, X)[1:]
    for got, wanted in zip(found, exact, strict=True):
        np.testing.assert_allclose(got, wanted, atol=5e-3)  # a GPU multiplies in TF32
    with pytest.warns(UserWarning, match="params holds no 8-bit weight"):
        jax.eval_shape(jq.quantize_fn(fn), params, X)


def test_layers_can_be_taken_from_outside_only_along_a_leading_axis(on):
    w, x = on.put((weight(4, D, D), X))
    qw, _ = jq.quantize_params(scanned, w, x, scheme="int8")
    step = jq.quantize_fn(lambda w, x: layer(x, w))
    outside = lax.scan(lambda x, w: (step(w, x), x), x, qw)
    assert_same_bits(*on.get((outside[0], jq.quantize_fn(scanned)(qw, x)[0])))
    inner, _ = jq.quantize_params(lambda w, x: x @ w[:, 0], weight(D, 4, D), x, scheme="int8")
    with pytest.raises(ValueError, match="Only layers along its leading axes"):
        jax.vmap(step, (1, None))(inner, x)


def sum_of_sines(fn):
    def loss(*arguments):
        results = jax.tree.leaves(fn(*arguments))
        return sum(jnp.sin(each.astype("float32") / 8 + 1).sum() for each in results)

    return loss


def test_training_has_the_bits_of_a_converted_model_and_the_float_gradients(on):
    def fn(params, x, i):
        return {name: product(params[name], x, i) for name, (_, product) in PRODUCTS.items()}

    @jax.jit
    def run(params, *args):
        trained = jq.quantize_fn(fn, "int8", backward="int8")
        qparams, _ = jq.quantize_params(fn, params, *args, scheme="int8")
        results = jax.vjp(lambda params: trained(params, *args), params)[0]
        slopes = [jax.grad(sum_of_sines(f), (0, 1))(params, *args) for f in (trained, fn)]
        return results, jq.quantize_fn(fn)(qparams, *args), *slopes

    params = {name: weight(*shape) for name, (shape, _) in PRODUCTS.items()}
    trained, converted, got, exact = run(*on.put((params, X, np.array(1))))
    # In training, a part along K has scales of its own.
    assert_close(trained.pop("split along k"), converted.pop("split along k"))
    jax.tree.map(assert_same_bits, *jax.device_get((trained, converted)))
    assert not got[0].pop("cast").any()  # which is behind `stop_gradient`
    del exact[0]["cast"]
    assert_close(got, exact)


@pytest.mark.parametrize("backward", [None, "fp8-block"])
def test_training_through_control_flow_and_custom_rules(on, backward):
    def fn(params, x):
        w = params["rules"]
        rules = reversed_gradient(x, w[0]), x @ (clipped_gradient(w[1] * 2) * params["scalar"])
        return rules, {name: loop(params[name], x) for name, loop in LOOPS.items()}

    params = {name: weight(4, D, D) for name in ("rules", *LOOPS)}
    arguments = on.put((params | {"scalar": np.array(8, "float32")}, X))
    trained = jq.quantize_fn(fn, "int8", backward=backward)
    got, exact = (jax.jit(jax.grad(sum_of_sines(f), (0, 1)))(*arguments) for f in (trained, fn))
    assert np.abs(got[0]["rules"][1]).max() == 2
    assert_close(got, exact, "fp8-block")


def products_of(fn, *arguments):
    """The number of 8-bit products, and of float ones."""
    text = jax.jit(fn).lower(*arguments).as_text()
    return len(re.findall(r"@jaxquant_(?:linear|scaled_matmul)_", text)), text.count("dot_general")


def test_training_converts_weights_with_other_uses_but_no_tied_embedding(on):
    def fn(p, tokens):
        x = jnp.tanh(p["embedding"][tokens] @ p["decayed"]) @ p["skipped"]
        mixed = jnp.tanh(p["skipped"].T) @ p["decayed"]
        return (x @ p["embedding"].T).sum() + jnp.square(p["decayed"]).sum() + mixed.sum()

    params = on.put({"embedding": weight(50, D), "decayed": weight(D, D), "skipped": weight(D, D)})
    trained = jq.quantize_fn(fn, "int8", skip=iter(["skipped"]))
    for tokens in (np.arange(6), np.array(3)):
        assert products_of(trained, params, tokens) == (1, 3)
    assert_close(*(jax.jit(jax.grad(f))(params, np.arange(6)) for f in (trained, fn)))


def test_a_converted_model_takes_backward_for_dx(on):
    w, x = on.put((weight(3, D, D), X))
    qw, _ = jq.quantize_params(scanned, w, x, scheme="fp8")
    slopes = jax.grad(sum_of_sines(jq.quantize_fn(scanned, backward="int8")), 1)
    assert products_of(slopes, qw, x) == (2, 0)
    assert_close(jax.jit(slopes)(qw, x), jax.grad(sum_of_sines(scanned), 1)(w, x), "fp8")


@pytest.mark.parametrize(
    ("policy", "products"),
    [("dots_saveable", 6), ("dots_with_no_batch_dims_saveable", 7), ("nothing_saveable", 8)],
)
def test_a_function_s_own_policy_saves_what_it_saved(on, policy, products):
    @functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    def fn(params, x):
        return jnp.sin(jnp.einsum("bed,edf->bef", jnp.sin(x @ params[0]), params[1])).sum()

    def count(fn):
        text = str(jax.make_jaxpr(jax.grad(fn, (0, 1)))([weight(D, D), weight(3, D, 32)], X))
        return len(re.findall(r"= (?:dot_general|jaxquant_linear|jaxquant_scaled_matmul)", text))

    assert count(jq.quantize_fn(fn, "fp8", backward="fp8")) == count(fn) == products


def test_errors_in_training(on):
    w, x = on.put((weight(D, D), X))
    qw, _ = jq.quantize_params(lambda w, x: x @ w, w, x, scheme="int8")
    with pytest.raises(ValueError, match="found no weight"):
        jq.quantize_fn(lambda w, x: x + w[0], "fp8")(w, x)
    with pytest.raises(TypeError, match="params holds 8-bit ones"):
        jq.quantize_fn(layer, "fp8")(qw, w)
    with pytest.raises(TypeError, match="backward needs a scheme"):
        jq.quantize_fn(layer, backward="fp8")(w, w)
    with pytest.raises(TypeError, match="skip needs a scheme"):
        jq.quantize_fn(layer, skip="w")
    with pytest.raises(ValueError, match="backward must be one of"):
        jq.quantize_fn(layer, "fp8", backward="bf16")
