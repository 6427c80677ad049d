"""The decoder on each of its architectures, against tiny random transformers models."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import checkpoint, decoder, llama

from support.architectures import WRITTEN, random_model
from support.checkpoints import TOKENS, tiny_llama
from support.checks import assert_same_bits, relative_error

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.only("jax")

ARCHITECTURES = ["qwen2", "qwen3", "mistral", "qwen3_moe", "mixtral"]
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, TRAINED: 24}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):
        yield


def their_logits(model):
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.numpy()


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen2", SLIDING | {"max_window_layers": 1, "rope_parameters": YARN}),
        (
            "qwen3",
            {"attention_bias": True, "rope_parameters": YARN | {"truncate": False, "beta_fast": 4}},
        ),
        (
            "mistral",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}},
        ),
        ("qwen3_moe", SLIDING | {"mlp_only_layers": [0]}),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "rope_parameters": YARN | {"attention_factor": 1.3}},
        ),
        ("mixtral", {}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_the_float_decoder_matches_transformers(on, architecture, changes, tmp_path):
    theirs = random_model(architecture, **changes)
    theirs.save_pretrained(tmp_path, save_original_format="norm_topk_prob" not in changes)
    model, exact = decoder.load(tmp_path), their_logits(theirs)
    logits, cache = model.prefill(TOKENS[:, :-1], 12)
    assert relative_error(on.get(logits), exact[:, -2]) < 1e-4
    assert relative_error(on.get(model.decode(TOKENS[:, -1], cache)[0]), exact[:, -1]) < 1e-4


def assert_close(found, exact):
    """A token whose router chooses another expert may be far off."""
    errors = np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
    assert np.median(errors) < 0.15


@pytest.mark.filterwarnings("ignore:.*static input scales")
@pytest.mark.parametrize(("architecture", "scheme"), WRITTEN)
def test_what_llm_compressor_writes_has_its_codes_and_close_logits(
    on, architecture, scheme, tiny_models
):
    from safetensors.torch import load_file

    folder = tiny_models(architecture, scheme)
    stored, loaded = load_file(folder / "model.safetensors"), checkpoint.load(folder)
    assert loaded.activations.keys() == {n for n, t in stored.items() if t.element_size() == 1}
    for name in loaded.activations:
        weight = on.get(loaded.tensors[name])
        assert_same_bits(weight.values.view("int8"), stored[name].view(torch.int8).numpy())
        assert_same_bits(weight.scale.ravel(), stored[f"{name}_scale"].numpy().ravel())
    if architecture in ARCHITECTURES:
        assert_close(on.get(decoder.load(folder)(TOKENS)), their_logits(random_model(architecture)))


@pytest.mark.parametrize(("scheme", "width"), [("int8", 128), ("fp8-block", 96)])
def test_a_scheme_quantises_experts_and_leaves_the_router(on, scheme, width, tmp_path):
    theirs = random_model("qwen3_moe", moe_intermediate_size=width)
    theirs.save_pretrained(tmp_path)
    model = decoder.load(tmp_path, scheme)
    experts = model._blocks[0].experts
    assert (experts.router.is_float, experts.is_float) == (True, False)
    assert_close(on.get(model(TOKENS)), their_logits(theirs))


def test_a_tied_model_may_store_only_its_head(tmp_path):
    tiny = tiny_llama()
    exact = tiny.logits(TOKENS)
    tiny.tensors["lm_head.weight"] = tiny.tensors.pop("model.embed_tokens.weight")
    assert relative_error(np.asarray(decoder.load(tiny.save(tmp_path))(TOKENS)), exact) < 1e-5


def test_the_first_names_load_every_architecture(tiny_models):
    model = llama.load(tiny_models("qwen3"), "int8")
    assert isinstance(model, llama.Llama)
    assert isinstance(model._blocks[0].out.weight, jq.Packed)
    assert repr(model) == "Qwen3(2 layers of width 128)"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma", but must be "llama" or'),
        ({"num_experts_per_tok": 9}, "at most the 4 experts"),
        ({"num_local_experts": 8, "num_experts": 8}, r"gate\.weight has shape"),
        ({"moe_intermediate_size": 64}, "4 gated MLPs of 128 x 64"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type is"),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else "",
)
def test_a_config_that_does_not_fit_is_refused(fields, message, tiny_models, tmp_path):
    path = shutil.copytree(tiny_models("qwen3_moe"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(checkpoint.CheckpointError, match=message):
        decoder.load(path.parent)
