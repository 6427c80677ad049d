"""vLLM's oneDNN functions."""

import functools
import itertools

import jax
import numpy as np
import pytest

from jaxquant import _core, vllm_ops

from support import data, oracle
from support.checks import assert_product, assert_same_bits, case

pytestmark = pytest.mark.only("cpu")

# Only the last reaches oneDNN at every level.
ROW_ORDERS = ((16, 1, 32, 128, 64), (1, 17, 1, 31, 17), (300, 257, 330))
SMALL = ((256, 128), (1023, 491), (1001, 15))
LARGE = ((4096, 4096), (16384, 4096))
CHECKED_COLUMNS = slice(None, None, 61)  # of a large weight: one or two in each panel


def signed(q):
    q.scale.flat[::2] *= -1
    return q


def as_column_slice(on, values):
    wider = np.pad(values, ((0, 0), (3, 5)), constant_values=1)
    return on.put(wider)[:, 3:-5]


def check_handler(on, n, k, per_token, per_channel, use_azp, columns=slice(None)):
    b = signed(data.operand((n, k), "int8", (1 if per_channel else -1, -1), seed=1))
    handler = vllm_ops.create_onednn_scaled_mm(
        on.put(b.values).T, on.put(b.scale.T), "bfloat16", per_token, use_azp, 2
    )
    assert (handler.n, handler.k) == (n, k)
    adjustment = b.scale.T * b.values.sum(1, dtype=np.float32)
    if not (use_azp or per_token):  # the only case in which vLLM does not pass it
        adjustment = None
    checked = b._replace(values=b.values[columns], scale=b.scale[columns])
    multiply = on.jit(vllm_ops.onednn_scaled_mm)
    for turn, m in enumerate(itertools.chain(*ROW_ORDERS)):
        a = signed(data.operand((m, k), "int8", (1 if per_token else -1, -1), zero_point=use_azp))
        bias = data.floats((n,)) if turn % 2 else None
        output = on.put(np.zeros((m, n), "bfloat16")) if on.framework == "torch" else None
        x = as_column_slice(on, a.values)
        got = on.call(multiply, handler, x, output, a.scale, a.zero_point, adjustment, bias)
        with case(f"M = {m}, turn {turn}"):
            expected = oracle.scaled_matmul(a, checked, None if bias is None else bias[columns])
            assert_product(got[:, columns], expected, "bfloat16")
            assert output is None or np.array_equal(on.get(output), got)


@pytest.mark.only("torch")
@pytest.mark.parametrize(("n", "k"), SMALL)
def test_one_handler_serves_every_m(on, n, k):
    for way in itertools.product([False, True], repeat=3):
        with case(f"per token, per channel, zero point: {way}"):
            check_handler(on, n, k, *way)


@pytest.mark.only("jax")
@pytest.mark.parametrize("way", [False, True], ids=["static", "dynamic"])
def test_handler_is_an_argument_of_a_jitted_function(on, way):
    check_handler(on, 1023, 491, way, way, way)


@pytest.mark.only("torch")
@pytest.mark.parametrize(("n", "k"), LARGE)
def test_model_sized_handler(on, n, k):
    check_handler(on, n, k, True, True, True, CHECKED_COLUMNS)


@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [
        *((n, k, "bfloat16") for n, k in SMALL + LARGE),
        (1023, 491, "float32"),
        (1001, 15, "float16"),
    ],
)
def test_float_handler(on, n, k, dtype):
    if on.framework == "jax" and (n, k, dtype) != (1023, 491, "bfloat16"):
        pytest.skip("JAX compiles each M, and calls the same kernels")
    columns = CHECKED_COLUMNS if (n, k) in LARGE else slice(None)
    w = np.resize(data.summable((min(n, 1021), k), dtype), (n, k))
    handler = vllm_ops.create_onednn_mm(on.put(w).T, primitive_cache_size=2)
    multiply = on.jit(vllm_ops.onednn_mm)
    for turn, m in enumerate(itertools.chain(*ROW_ORDERS)):
        x, bias = data.summable((m, k), dtype), data.summable((n,), dtype) * (turn % 2)
        got = on.call(multiply, handler, as_column_slice(on, x), bias if turn % 2 else None)
        exact = x.astype(float) @ w[columns].astype(float).T + bias[columns].astype(float)
        np.testing.assert_array_equal(got[:, columns], exact.astype(dtype), strict=True)


@pytest.mark.skipif(len(_core.cpu_levels()) < 3, reason="this processor does not use oneDNN")
def test_cache_holds_as_many_primitives_as_asked(on):
    for size, k in ((2, 6400), (3, 6464)):  # no other test has such a K
        k += 128 * (on.framework == "jax")
        weight = on.put(np.ones((k, 4096), np.int8))
        handler = vllm_ops.create_onednn_scaled_mm(weight, 1.0, "float32", False, False, size)
        before = _core.cached_onednn_primitives()
        for m in (288, 320, 352, 384, 288):  # enough to reach oneDNN at every level
            x = np.ones((m, k), np.int8)
            assert (
                on.call(vllm_ops.onednn_scaled_mm, handler, x, None, 1.0, None, None, None) == k
            ).all()
        assert _core.cached_onednn_primitives() == before + size


def scaled_call(on, *, use_azp=False, dynamic_quant=True, **changes):
    weight = on.put(np.ones((8, 4), np.int8))
    handler = vllm_ops.create_onednn_scaled_mm(weight, 0.5, "float32", dynamic_quant, use_azp)
    arguments = {"handler": handler, "x": np.ones((2, 8), np.int8), "input_scale": 2.0}
    absent = dict.fromkeys(["output", "input_zp", "input_zp_adj", "bias"])
    return vllm_ops.onednn_scaled_mm(**on.put(absent | arguments | changes))


def test_handlers_are_pytrees(on):
    trees = jax.tree_util if on.framework == "jax" else pytest.importorskip("torch.utils._pytree")
    weight = on.put(np.ones((8, 4), np.int8))
    handler = vllm_ops.create_onednn_scaled_mm(weight, 3.0, "float32", True, False)
    got = scaled_call(on, handler=trees.tree_map(lambda leaf: leaf, handler))
    assert_same_bits(on.get(got), np.full((2, 4), 48, np.float32))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"handler": 7}, TypeError, "handler must come from create_onednn_scaled_mm"),
        ({"x": np.ones((2, 8), np.float32)}, TypeError, "x must be int8"),
        ({"x": np.ones((2, 9), np.int8)}, ValueError, "K = 8"),
        ({"input_zp": 1}, ValueError, "use_azp=False"),
        ({"use_azp": True}, ValueError, "input_zp must be given"),
        ({"input_zp_adj": np.ones(3, np.float32)}, ValueError, "input_zp_adj must have shape"),
        (
            {"use_azp": True, "input_zp": 1, "input_zp_adj": np.ones(4, np.int32)},
            TypeError,
            "float32",
        ),
        (
            {"use_azp": True, "input_zp": 1, "input_zp_adj": np.ones(3, np.float32)},
            ValueError,
            "shape",
        ),
        ({"input_scale": np.ones(3, np.float32)}, ValueError, "input_scale must have"),
        (
            {"input_scale": np.ones(2, np.float32), "dynamic_quant": False},
            ValueError,
            "dynamic_quant",
        ),
        ({"bias": np.ones(5, np.float32)}, ValueError, "bias must have shape"),
        (
            {"output": np.ones((2, 4), np.float16)},
            TypeError,
            "output (is for torch|must be float32)",
        ),
    ],
)
def test_bad_calls(on, changes, error, message):
    with pytest.raises(error, match=message):
        scaled_call(on, **changes)


@pytest.mark.only("torch")
def test_bad_outputs(on):
    output = on.put(np.zeros((2, 4), np.float32))
    for changes, message in (
        ({"output": output[:1]}, "output must have shape"),
        ({"output": output[:1].expand(2, 4)}, "overlaps itself"),
        ({"output": output, "bias": output[1]}, "overlaps bias"),
    ):
        with pytest.raises(ValueError, match=message):
            scaled_call(on, **changes)
    assert not output.any()


def test_bad_handlers(on):
    codes, floats = on.put((np.ones((8, 4), np.int8), np.ones((8, 4), np.float32)))
    scaled = functools.partial(
        vllm_ops.create_onednn_scaled_mm, output_type="float32", dynamic_quant=True, use_azp=False
    )
    for call, error, message in (
        (lambda: scaled(floats, 1.0), TypeError, "weight must be int8"),
        (lambda: scaled(codes[0], 1.0), ValueError, r"weight must be \[K, N\]"),
        (lambda: scaled(codes, floats), ValueError, "weight_scales must have"),
        (lambda: scaled(codes, 1.0, output_type="int8"), TypeError, "output_type"),
        (lambda: scaled(codes, 1.0, primitive_cache_size=0), ValueError, "primitive_cache_size"),
        (lambda: vllm_ops.create_onednn_mm(codes), TypeError, "weight must be float32"),
        (
            lambda: vllm_ops.onednn_mm(scaled(codes, 1.0), floats.T, None),
            TypeError,
            "create_onednn_mm",
        ),
    ):
        with pytest.raises(error, match=message):
            call()
