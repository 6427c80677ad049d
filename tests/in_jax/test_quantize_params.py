"""Which leaves `quantize_params` converts, and how `requantize` gives them new values."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq

from support.checks import assert_same_bits
from support.programs import normal, report_of, weight

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.only("jax")]

D = 128
X = jax.ShapeDtypeStruct((4, D), "float32")


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in sizes.items()}


def test_the_report_says_why_each_matrix_is_left():
    def fn(p, x, token):
        x = x + p["embedding"][token] @ p["after_embedding"] + p["lookup"][token]
        x = jnp.tanh(x @ p["plain"] + p["bias"] + p["layers"][0]["w"].sum())
        x += (2 * x @ p["a"]).astype("bfloat16") * 0.5 @ p["b"] + jnp.tanh(x @ p["down"]) @ p["up"]
        x = x @ p["widen"] @ p["narrow"] + x @ p["both_ways"] @ p["both_ways"].T
        x += x @ (p["left"] @ p["right"]) + x @ p["layers"][1]["w"] + x @ p["integers"]
        scores = lax.scan(lambda s, w: (s + x @ w, None), jnp.zeros((4, 64)), p["router"])[0]
        parts = [x @ part for part in jnp.split(p["fused"], 2, 1)]
        ranked = lax.top_k(jax.nn.softmax(scores), 2), lax.approx_max_k(x @ p["head"], 2)
        return x @ p["embedding"].T, x @ p["thin"], parts, ranked

    square = dict.fromkeys(["after_embedding", "plain", "both_ways", "left", "right"], (D, D))
    params = shapes(**square, embedding=(99, D), lookup=(99, D), bias=(D,), unused=(D, D))
    params |= shapes(
        a=(D, 64), b=(64, D), down=(D, 64), up=(64, D), widen=(D, 256), narrow=(256, D)
    )
    params |= shapes(router=(2, D, 64), fused=(D, 192), head=(D, 1025), thin=(D, 31))
    params |= {"layers": [shapes(w=(D, D)), shapes(w=(D, D))], "name": "static"}
    params["integers"] = jax.ShapeDtypeStruct((D, D), "int32")
    qparams, report = jq.quantize_params(
        fn, params, X, np.int32(0), scheme="fp8-block", skip="l*.1"
    )

    converted = "after_embedding", "down", "head", "narrow", "plain", "up", "widen"
    assert report.converted == converted
    reasons = {
        "a": "low-rank pair",
        "b": "low-rank pair",
        "both_ways": "contract different axes",
        "embedding": "different axes",
        "fused": "cut through a 128 x 128 block",
        "integers": "it is int32[128, 128]",
        "layers.0.w": "it goes to reduce_sum",
        "layers.1.w": "it matches skip",
        "left": "a product with other parameters",
        "lookup": "not a product's weight",
        "right": "a product with other parameters",
        "router": "it is a router",
        "thin": "N = 31",
        "unused": "never reaches it",
    }
    assert report.left.keys() == reasons.keys()
    for path, reason in reasons.items():
        assert reason in report.left[path] or path == "embedding", path
    assert "also used in another way" in report.left["embedding"]
    matrices = sum(leaf.size for leaf in jax.tree.leaves(params) if getattr(leaf, "ndim", 0) > 1)
    assert report.share == sum(params[name].size for name in converted) / matrices
    assert str(report).startswith(f"Share in 8 bits: {report.share:.1%}\n")
    assert (qparams["name"], qparams["thin"], qparams["up"].shape) == (
        "static",
        params["thin"],
        (64, D),
    )
    assert (
        "fused"
        in report_of(lambda p, x: fn(p | {"name": ""}, x, 0), params | {"name": None}, X).converted
    )


def test_a_carry_that_starts_as_parameters_holds_data_after_one_step():
    def fn(p, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ p["w"]) + x, None), p["h"], xs)[0]

    assert report_of(fn, shapes(w=(D, D), h=(D,)), X).converted == ("w",)


def mlp(params, x):
    x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"].swapaxes(0, 1))[0]
    return x @ params["head"]["w"] + params["head"]["bias"]


def mlp_params(seed):
    head = {"w": weight(D, 200, seed=seed), "bias": normal(200, seed=seed)}
    return {"stack": weight(D, 2, D, seed=seed), "head": head}


def convert(params, scheme="int8"):
    return jq.quantize_params(mlp, params, X, scheme=scheme)[0]


def test_bad_arguments_are_refused():
    params = jax.eval_shape(lambda: mlp_params(0))
    with pytest.raises(ValueError, match="scheme must be"):
        convert(params, "int4")
    with pytest.raises(TypeError, match="fn must be a function"):
        jq.quantize_params(params, mlp, X, scheme="int8")
    with pytest.raises(TypeError, match="fn must be a function"):
        jq.quantize_fn(params)
    with pytest.raises(TypeError, match="params must be a pytree that holds arrays"):
        convert(object())
    with pytest.raises(ValueError, match="'tail', which matches no path"):
        report_of(mlp, params, X, skip="tail")
    with pytest.raises(ValueError, match=r"(?s)no weight to convert.*head\.w: it matches skip"):
        report_of(mlp, params, X, skip="*")
    with pytest.raises(ValueError, match="stack: it is already quantised"):
        convert(convert(params))


def assert_same_tree(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_same_bits(np.asarray(found), np.asarray(wanted))


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_requantize_reuses_the_memory_and_the_compiled_program(on, scheme):
    old, new = convert(on.put(mlp_params(0)), scheme), on.put(mlp_params(1))
    x, forward = on.put(normal(4, D)), jax.jit(jq.quantize_fn(mlp))
    forward(old, x)
    assert_same_tree(jq.requantize(old, new), convert(new, scheme))

    addresses = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(old)}
    fresh = jax.jit(jq.requantize, donate_argnums=0)(old, new)
    assert {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(fresh)} == addresses
    assert_same_tree(fresh, convert(new, scheme))
    with jax.no_tracing(True):
        forward(fresh, x)


def test_a_trainer_and_its_rollout_can_each_be_donated(on):
    params = on.put(mlp_params(0))
    qparams = jq.requantize(convert(params), params)
    qparams = jax.jit(jq.requantize, donate_argnums=0)(qparams, params)
    converted = convert(params)
    jax.jit(lambda params: jax.tree.map(jnp.negative, params), donate_argnums=0)(params)
    assert params["head"]["bias"].is_deleted()
    assert_same_tree(qparams, converted)


def test_random_keys_are_refreshed_too():
    old, new = ({**mlp_params(seed), "key": jax.random.key(seed)} for seed in (0, 1))
    for refresh in (jq.requantize, jax.jit(jq.requantize)):
        assert refresh(convert(old), new)["key"] == new["key"]


def test_a_float32_trainer_refreshes_a_bfloat16_model():
    params = mlp_params(0)
    old = convert(jax.tree.map(lambda leaf: leaf.astype("bfloat16"), params))
    new = jq.requantize(old, params)
    assert (new["head"]["bias"].dtype, new["stack"].dtype) == ("bfloat16", "bfloat16")
    assert_same_tree(new["stack"].quantized, convert(params)["stack"].quantized)


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_codes_fill_an_abstract_tree_as_they_are(scheme):
    params = mlp_params(0)
    codes = {
        "stack": jq.quantize_weight(params["stack"], scheme, contract_axes=0, batch_axes=1),
        "head.w": jq.quantize_weight(params["head"]["w"], scheme, contract_axes=0),
        "head.bias": params["head"]["bias"],
    }
    filled = jq.requantize(convert(jax.eval_shape(lambda: params), scheme), codes)
    assert_same_tree(filled, convert(params, scheme))
    assert_same_tree(pickle.loads(pickle.dumps(filled)), filled)


def codes(shape, dtype="int8", **options):
    return jq.Quantized(np.zeros(shape, dtype), np.ones((*shape[:-1], 1), "float32"), **options)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"bias": None}, r"params lacks head\.bias"),
        ({"gain": 1.0}, r"params has head\.gain"),
        (
            {"w": normal(200, D)},
            r"head\.w must be like float32\[128, 200\], got float32\[200, 128\]",
        ),
        ({"w": np.ones((D, 200), int)}, r"head\.w must be like"),
        ({"w": "text"}, r"head\.w must be an array"),
        ({"bias": normal(1)}, r"head\.bias must be like"),
        ({"bias": codes((200,))}, r"head\.bias is a Quantized, but was left in float"),
        ({"w": codes((D, 200))}, r"head\.w must be a Quantized of shape \(200, 128\)"),
        ({"w": codes((200, D), jnp.float8_e4m3fn)}, r"head\.w must be in int8"),
        ({"w": codes((200, D), zero_point=1)}, r"head\.w must be in int8"),
    ],
)
def test_another_tree_is_refused_by_name_and_nothing_is_lost(head, message):
    old, new = convert(mlp_params(0)), mlp_params(1)
    new["head"] |= head
    refresh = (
        jq.requantize
        if "text" in map(str, head.values())
        else jax.jit(jq.requantize, donate_argnums=0)
    )
    with pytest.raises((TypeError, ValueError), match=message):
        refresh(old, new)
    assert_same_tree(old, convert(mlp_params(0)))


def test_orbax_restores_a_tree_of_the_same_scheme_only(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    params = mlp_params(0)
    qparams = convert(jax.device_put(params), "fp8-block")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", qparams)
        checkpointer.wait_until_finished()
        abstract = jax.eval_shape(lambda params: convert(params, "fp8-block"), params)
        assert_same_tree(checkpointer.restore(tmp_path / "state", abstract), qparams)
        with pytest.raises(ValueError, match=r"mismatch|do not match"):
            checkpointer.restore(tmp_path / "state", jax.eval_shape(convert, params))
