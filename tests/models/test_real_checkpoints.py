"""SmolLM2, and the checkpoints that llm-compressor makes of it, against transformers."""

import importlib.util
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _cli, checkpoint, decoder
from jaxquant.checkpoint._source import Source, UnreachableError
from jaxquant.decoder._generation import generate

from support.architectures import run_llm_compressor
from support.checkpoints import log_softmax, mean_kl
from support.checks import assert_same_bits

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("W8A8", "FP8_DYNAMIC", "FP8", "FP8_BLOCK")
TESTS = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    give_up = pytest.fail if request.config.getoption("--require-models") else pytest.skip
    if importlib.util.find_spec("llmcompressor") is None:
        give_up("llmcompressor is not installed")
    try:
        source = Source(MODEL)
        source.fetch(["model.safetensors"])
    except UnreachableError as error:
        give_up(str(error))
    floats, out = source.config_path.parent, tmp_path_factory.mktemp("llm-compressor")
    run_llm_compressor([(floats, out / scheme, scheme) for scheme in SCHEMES], out)
    return {"float": floats, **{scheme: out / scheme for scheme in SCHEMES}}


@pytest.fixture(scope="module")
def tokens(folders):
    from transformers import AutoTokenizer

    text = (TESTS / "data" / "prose.txt").read_text()
    return np.array([AutoTokenizer.from_pretrained(folders["float"]).encode(text)])


@pytest.fixture(scope="module")
def their_logits(folders, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    def logits(name, dtype, tokens=tokens):
        model = AutoModelForCausalLM.from_pretrained(folders[name], dtype=dtype)
        with torch.no_grad():
            return model(torch.tensor(tokens)).logits.float().numpy()

    return logits


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_are_those_that_compressed_tensors_decompresses(scheme, folders):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from safetensors.torch import load_file

    loaded = checkpoint.load(folders[scheme])
    stored = load_file(folders[scheme] / "model.safetensors")
    (group,) = loaded.config["quantization_config"]["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    assert len(loaded.activations) == 30 * 7
    for name in loaded.activations:
        state = {"weight": stored[name], "weight_scale": stored[f"{name}_scale"]}
        theirs = compressor.decompress(state, QuantizationScheme(**group))["weight"]
        ours = jq.dequantize(loaded.tensors[name], theirs.dtype)
        assert_same_bits(np.asarray(ours).astype(np.float32), theirs.float().numpy(), name)


def test_the_float_model_matches_transformers(folders, tokens, their_logits):
    kl = mean_kl(their_logits("float", "float32"), decoder.load(MODEL)(tokens))
    print(f"KL {kl:.4f}")
    assert kl <= 0.003


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_loses_no_more_than_in_transformers(scheme, folders, tokens, their_logits):
    exact = their_logits("float", "float32")
    kl = mean_kl(exact, decoder.load(folders[scheme])(tokens))
    print(f"KL {kl:.4f}")
    if scheme == "FP8_BLOCK":  # transformers needs a width that is a multiple of 128
        assert kl < 0.04
    else:
        theirs = mean_kl(exact, their_logits(scheme, "auto"))
        print(f"transformers' KL {theirs:.4f}")
        assert kl <= 1.25 * theirs


@pytest.mark.parametrize("scheme", SCHEMES)
def test_cached_decoding_agrees_with_a_full_pass(scheme, folders, their_logits, capsys):
    from transformers import AutoTokenizer

    question = "Explain why the sky is blue, in detail."
    options = ["--prompt", question, "--max-tokens", "32", "--logprobs", "10", "--json"]
    assert _cli.main(["generate", str(folders[scheme]), *options]) == 0
    result = json.loads(capsys.readouterr().out)
    prompt, steps = result["prompt_ids"], result["tokens"]
    tokenizer = AutoTokenizer.from_pretrained(folders[scheme])
    chat = [{"role": "user", "content": question}]
    assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    chosen = [step["id"] for step in steps]
    assert len(chosen) == 32
    assert result["text"] == tokenizer.decode(chosen)

    ids, cached = (
        np.array([[each[key] for each in step["top"]] for step in steps])
        for key in ("id", "logprob")
    )
    text = np.array([prompt + chosen])
    full, exact = (
        log_softmax(np.asarray(logits)[0, -33:-1])
        for logits in (decoder.load(folders[scheme])(text), their_logits("float", "float32", text))
    )
    assert (full.argmax(-1)[:, None] == ids).any(-1).all()
    assert (np.argsort(-full)[:, :10] == ids[:, :1]).any(-1).all()
    # After one sum rounds the other way, each pass has its own quantisation noise. Two such
    # noises differ by up to the root of 2 times one of them.
    full, exact = (np.take_along_axis(each, ids, -1) for each in (full, exact))
    gap, noise = np.abs(cached - full).mean(), np.abs(exact - full).mean()
    print(f"gap {gap:.3f}, quantisation noise {noise:.3f}")
    assert gap <= 2**0.5 * noise


def test_without_quantisation_noise_cached_decoding_agrees_closely(folders, tokens, their_logits):
    with jax.default_matmul_precision("highest"):
        model, prompt = decoder.load(MODEL, dtype="float32"), tokens[0, :8].tolist()
        steps = [step for burst in generate(model, prompt, 32, 10) for step in burst]
    ids, cached = map(np.array, zip(*steps, strict=True))
    text = np.array([prompt + ids[:, 0].tolist()])
    full = log_softmax(their_logits("float", "float32", text)[0, -33:-1])
    assert ids[:, 0].tolist() == full.argmax(-1).tolist()
    np.testing.assert_allclose(cached, np.take_along_axis(full, ids, -1), atol=2e-3)


@pytest.mark.parametrize("scheme", ["W8A8", "FP8"])
def test_torch_loses_no_more_than_the_decoder(scheme, folders, tokens, their_logits):
    import torch

    from jaxquant.torch import from_pretrained

    with torch.no_grad():
        found = from_pretrained(folders[scheme])(torch.tensor(tokens)).logits.float().numpy()
    exact = their_logits("float", "float32")
    assert mean_kl(exact, found) <= 1.25 * mean_kl(exact, decoder.load(folders[scheme])(tokens))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_other_real_architectures_run_in_torch(name, folders):
    import torch
    from transformers import AutoTokenizer

    from jaxquant.torch import from_pretrained

    model, text = from_pretrained(name, "fp8"), (TESTS / "data" / "prose.txt").read_text()
    ids = AutoTokenizer.from_pretrained(name)(text[:300], return_tensors="pt").input_ids
    with torch.no_grad():
        floats = type(model).from_pretrained(name)
        exact, found = (each(ids, labels=ids).logits.numpy() for each in (floats, model))
    print(f"KL {mean_kl(exact, found):.4f}")
    assert 0 < mean_kl(exact, found) < 0.1
