"""`jaxquant.decoder`, on tiny checkpoints."""

import copy
import functools
import re

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import checkpoint, decoder
from jaxquant.decoder import _attention, _generation, _model

from support import data
from support.checkpoints import (
    CONTEXT,
    TOKENS,
    VARIANTS,
    VOCABULARY,
    group,
    log_softmax,
    tiny_llama,
)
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
    logits = on.get(decoder.load(tiny.save(tmp_path))(TOKENS))
    assert (logits.shape, logits.dtype) == ((*TOKENS.shape, VOCABULARY), np.float32)
    assert_same_logits(on, logits, tiny)


@pytest.mark.parametrize(
    ("spec", "fields", "keywords"),
    [
        (
            group("float", "channel", "token"),
            {"quant_method": "fbgemm_fp8", "activation_scale_ub": 0.5},
            {"amax_limit": 0.5},
        ),
        (
            group("float", "block", "group"),
            {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
            {"power_of_two": True},
        ),
    ],
    ids=["fbgemm", "ue8m0"],
)
def test_every_layer_quantises_its_input_as_the_config_says(on, spec, fields, keywords, tmp_path):
    tiny = tiny_llama(quantization_config=fields).quantize("_proj", spec)
    for _, _, own in tiny.layers.values():
        own.update(keywords)
    assert_same_logits(on, on.get(decoder.load(tiny.save(tmp_path))(TOKENS)), tiny)


def test_a_scheme_quantises_a_float_checkpoint(on, tmp_path):
    model = decoder.load(tiny_llama().save(tmp_path), "fp8-block")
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
    block = decoder.load(tiny().save(tmp_path))._blocks[0]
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
        relative_error(np.asarray(decoder.load(tmp_path)(TOKENS)), theirs.logits.detach().numpy())
        < 1e-5
    )


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"


@pytest.mark.parametrize(
    "fields",
    [
        {"is_causal": False},
        {"rope_scaling": LLAMA_3 | {TRAINED: 64}, TRAINED: 16},
        {"rope_parameters": LLAMA_3, TRAINED: 16},
        {"rope_scaling": LLAMA_3},
        {TRAINED: 16, "sliding_window": None, "pretraining_tp": 2, "attention_dropout": 0.5},
        {"sliding_window": 4},
        {"attention_chunk_size": 4},
        {"sliding_window": 4, "layer_types": ["full_attention"] * 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_config_means_what_it_does_in_transformers(fields, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    model = decoder.load(tiny_llama(**fields).save(tmp_path))
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    whole = theirs(torch.tensor(TOKENS))
    assert relative_error(np.asarray(model(TOKENS)), whole.logits.numpy()) < 1e-5
    step = theirs(torch.tensor(TOKENS[:, :1]), past_key_values=whole.past_key_values)
    logits, _ = model.decode(TOKENS[:, 0], model.prefill(TOKENS, 13)[1])
    assert relative_error(np.asarray(logits), step.logits[:, 0].numpy()) < 1e-5


@pytest.mark.parametrize(
    "fields",
    [
        {"is_causal": "no"},
        {"per_layer_config": {"1": {"rms_norm_eps": 1}}},
        {"num_kv_shared_layers": 1},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"rope_parameters": {"full_attention": {"rope_theta": 5}}},
        {"transformers_weights": "other.safetensors"},
        {"configuration_files": ["config.5.0.0.json"]},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_field_that_would_be_ignored_is_refused(fields, tmp_path):
    with pytest.raises(checkpoint.CheckpointError, match=f"config.json: {next(iter(fields))} is"):
        decoder.load(tiny_llama(**fields).save(tmp_path))


@pytest.mark.parametrize("window", [None, 150])
def test_a_long_cache_is_read_in_chunks(window):
    q, k, v = (data.floats((2, rows, 8), "float32") / 4 for rows in (3, 600, 600))
    attend = jax.jit(lambda q, k, at: _attention._attend_from_one(q, k, v, at, window))
    for position in (0, 127, 128, 300, 512, 599):
        seen = slice(max(position + 1 - (window or 600), 0), position + 1)
        weights = np.exp(log_softmax(q @ k[:, seen].swapaxes(1, 2) / 8**0.5))
        assert relative_error(np.asarray(attend(q, k, position)), weights @ v[:, seen]) < 1e-5
    gradient = jax.grad(lambda k: attend(q, k, 300).sum())(k)
    assert np.flatnonzero(gradient.any(axis=(0, 2)))[[0, -1]].tolist() == [
        151 if window else 0,
        300,
    ]


@pytest.mark.only("cpu")
def test_the_unused_part_of_a_long_cache_is_not_read(on, tmp_path):
    model = decoder.load(tiny_llama(max_position_embeddings=4096).save(tmp_path))
    _, cache = model.prefill(TOKENS[:, :-1], 4096)
    poisoned = jax.tree.map(lambda a: a.at[:, 128:].set(np.nan) if np.ndim(a) else a, cache)
    logits, _ = model.decode(TOKENS[:, -1], poisoned)
    assert relative_error(on.get(logits), tiny_llama().logits(TOKENS)[:, -1]) < 1e-5


def test_the_cache_of_greedy_decoding_grows_with_the_text(on, tmp_path, monkeypatch):
    capacities = []

    def advance(model, state, *static, real=_generation.advance):
        capacities.append(state.past[0][0].shape[1])
        return real(model, state, *static)

    monkeypatch.setattr(_generation, "_FIRST_ROOM", 16)
    monkeypatch.setattr(_generation, "advance", advance)
    tiny = tiny_llama()
    bursts = list(_generation.generate(decoder.load(tiny.save(tmp_path)), [5, 6, 7], 49))
    assert list(dict.fromkeys(capacities)) == [3 + 16, 3 + 32, 3 + 48]
    assert sum(burst.waited_for_compiler for burst in bursts) == 3
    ids, logprobs = np.array([step for burst in bursts for step in burst])[..., 0].T
    expected = log_softmax(tiny.logits(np.array([[5, 6, 7, *ids]], int))[0, 2:-1])
    np.testing.assert_allclose(logprobs, expected.max(-1), atol=1e-4)


def test_a_spent_cache_is_named_and_a_copy_is_not_spent(tmp_path):
    model = decoder.load(tiny_llama().save(tmp_path))
    _, cache = model.prefill(TOKENS[:, :5], 12)
    kept = copy.deepcopy(cache)
    logits, _ = model.decode(TOKENS[:, 5], cache)
    with pytest.raises(ValueError, match="cache is spent"):
        model.decode(TOKENS[:, 5], cache)
    np.testing.assert_array_equal(model.decode(TOKENS[:, 5], kept)[0], logits)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_cached_decoding_is_the_full_pass(on, dtype, tolerance, tmp_path):
    tiny = tiny_llama()
    model = decoder.load(tiny.save(tmp_path), dtype=dtype)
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
    assert np.isnan(jax.jit(decoder.Decoder.decode)(model, TOKENS[:, 0], cache)[0]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_activations_stay_close(on, dtype, tmp_path):
    tiny = VARIANTS["int8"]()
    logits = on.get(decoder.load(tiny.save(tmp_path), dtype=dtype)(TOKENS))
    assert relative_error(logits, tiny.logits(TOKENS)) < 0.05


def test_parts_that_cannot_merge_still_share_one_fused_norm(on, tmp_path):
    model = decoder.load(VARIANTS["fp8-block"]().save(tmp_path))
    text = jax.jit(decoder.Decoder.__call__).lower(model, TOKENS).compile().as_text()
    assert len(re.findall(r'custom_call_target="jaxquant_quantize', text)) == 2 * 2
    assert len(re.findall(r'custom_call_target="jaxquant_gated_matmul', text)) == 2


def test_bad_arguments_are_refused(tmp_path):
    model = decoder.load(VARIANTS["int8"]().save(tmp_path))
    for tokens, error, message in [
        (TOKENS[0], ValueError, r"must be \[B, T\]"),
        ([[1, 2, 3], [4]], ValueError, "prompts of different lengths, from 1 to 3 tokens"),
        ([np.arange(2), jax.numpy.arange(3)], ValueError, "prompts of different lengths"),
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
    deeper = decoder.Cache(cache._blocks * 2, 5)
    narrower = jax.tree.map(lambda a: a[..., :2] if np.ndim(a) else 5, cache)
    for other in (deeper, narrower):
        with pytest.raises(ValueError, match="a model of another shape"):
            model.decode(TOKENS[:, 0], other)
    with pytest.raises(ValueError, match="scheme must be"):
        decoder.load(tmp_path, "int4")
    with pytest.raises(checkpoint.CheckpointError, match="already quantised"):
        decoder.load(tmp_path, "fp8")
