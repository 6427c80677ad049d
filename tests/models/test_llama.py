"""`jaxquant.llama`, on tiny checkpoints."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import checkpoint, llama
from jaxquant.llama import _model

from support.checkpoints import CONTEXT, TOKENS, VARIANTS, VOCABULARY, group, tiny_llama
from support.checks import relative_error

pytestmark = pytest.mark.only("jax")


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):
        yield


def assert_same_logits(on, found, tiny):
    """A code that rounds the other way disturbs every later token, so most, not all, are close."""
    # A GPU's narrow fp8 accumulator would move codes in every token, so the products are its own.
    tiny.product = functools.partial(on.call, jq.scaled_matmul, out_dtype="float32")
    expected = tiny.logits(TOKENS)
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.quantile(errors, 0.1) < 1e-3
    assert errors.max() < 0.1


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "method" not in name])
def test_logits_are_those_of_the_unfused_unmerged_model(on, variant, tmp_path):
    tiny = VARIANTS[variant]()
    logits = on.get(llama.load(tiny.save(tmp_path))(TOKENS))
    assert (logits.shape, logits.dtype) == ((*TOKENS.shape, VOCABULARY), np.float32)
    assert_same_logits(on, logits, tiny)


def test_a_scheme_quantises_a_float_checkpoint(on, tmp_path):
    model = llama.load(tiny_llama().save(tmp_path), "fp8-block")
    assert_same_logits(on, on.get(model(TOKENS)), VARIANTS["fp8-block"]())


@pytest.mark.parametrize(
    ("tiny", "parts"),
    [
        (VARIANTS["int8-asymmetric"], ([256], [320])),
        (VARIANTS["fp8-static"], ([192, 64], [320])),
        (VARIANTS["fp8-block"], ([192, 64], [160, 160])),
        (
            lambda spec=group("float", "block", "group"): (  # noqa: B008
                tiny_llama(head_dim=64, intermediate_size=256)
                .quantize("_proj", spec)
                .compress(spec)
            ),
            ([512], [512]),
        ),
    ],
)
def test_layers_merge_as_far_as_their_scales_allow(tiny, parts, tmp_path):
    block = llama.load(tiny().save(tmp_path))._blocks[0]
    assert tuple([p.weight.shape[0] for p in each] for each in (block.qkv, block.gate_up)) == parts


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama_3_matches_transformers(key, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if key == "rope_parameters":
        rope["rope_theta"] = 50.0
    tiny_llama(tie_word_embeddings=False, attention_bias=True, **{key: rope}).save(tmp_path)
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path)(torch.tensor(TOKENS))
    assert (
        relative_error(np.asarray(llama.load(tmp_path)(TOKENS)), theirs.logits.detach().numpy())
        < 1e-5
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_cached_decoding_is_the_full_pass(on, dtype, tolerance, tmp_path):
    tiny = tiny_llama()
    model = llama.load(tiny.save(tmp_path), dtype=dtype)
    expected = tiny.logits(TOKENS)
    logits, cache = model.prefill(TOKENS[:, :5], capacity=12)
    programs = _model.decode._cache_size()
    for position in range(5, 12):
        assert relative_error(on.get(logits), expected[:, position - 1]) < tolerance
        old, (logits, cache) = cache, model.decode(TOKENS[:, position], cache)
        assert all(array.is_deleted() for array in jax.tree.leaves(old._blocks))
    assert _model.decode._cache_size() <= programs + 1
    with pytest.raises(ValueError, match="the cache's batch of 2, got 1"):
        model.decode([0], cache)
    with pytest.raises(ValueError, match="cache is full"):
        model.decode(TOKENS[:, 0], cache)
    assert np.isnan(jax.jit(llama.Llama.decode)(model, TOKENS[:, 0], cache)[0]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_activations_stay_close(on, dtype, tmp_path):
    tiny = VARIANTS["int8"]()
    logits = on.get(llama.load(tiny.save(tmp_path), dtype=dtype)(TOKENS))
    assert relative_error(logits, tiny.logits(TOKENS)) < 0.05


def test_parts_that_cannot_merge_still_share_one_fused_norm(on, tmp_path):
    model = llama.load(VARIANTS["fp8-block"]().save(tmp_path))
    text = jax.jit(llama.Llama.__call__).lower(model, TOKENS).compile().as_text()
    assert len(re.findall(r'custom_call_target="jaxquant_quantize', text)) == 2 * 3


def test_bad_arguments_are_refused(tmp_path):
    model = llama.load(VARIANTS["int8"]().save(tmp_path))
    for tokens, error, message in [
        (TOKENS[0], ValueError, r"must be \[B, T\]"),
        ([[]], ValueError, "not empty"),
        ([[0.5]], TypeError, "token_ids must be int8"),
        ([[VOCABULARY]], ValueError, "from 0 to 257"),
        ([[-1]], ValueError, "from 0 to 257"),
        ([[0] * (CONTEXT + 1)], ValueError, "97 tokens, but the context is 96"),
    ]:
        with pytest.raises(error, match=message):
            model(tokens)
    assert np.isnan(model(jax.numpy.full(TOKENS.shape, -1))).all()
    for capacity in (11, CONTEXT + 1):
        with pytest.raises(ValueError, match="capacity must be"):
            model.prefill(TOKENS, capacity)
    logits, cache = model.prefill(TOKENS, jax.numpy.int32(12))
    with pytest.raises(TypeError, match="cache must be what prefill returned, got tuple"):
        model.decode(TOKENS[:, 0], (logits, cache))
    deeper = llama.Cache(cache._blocks * 2, 5)
    narrower = jax.tree.map(lambda a: a[..., :2] if np.ndim(a) else 5, cache)
    for other in (deeper, narrower):
        with pytest.raises(ValueError, match="a model of another shape"):
            model.decode(TOKENS[:, 0], other)
    with pytest.raises(ValueError, match="scheme must be"):
        llama.load(tmp_path, "int4")
    with pytest.raises(checkpoint.CheckpointError, match="already quantised"):
        llama.load(tmp_path, "fp8")
