"""`from_pretrained` and `save_pretrained`, on tiny random transformers models."""

import json
import os
import shutil

import numpy as np
import pytest

from jaxquant import _cli, checkpoint

from support.architectures import CONFIGS, WRITTEN, auto_class, random_model
from support.checkpoints import TOKENS, VARIANTS, group, tiny_llama

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from jaxquant.torch import (  # noqa: E402
    QuantizedLinear,
    from_pretrained,
    quantize_model,
    save_pretrained,
)

pytestmark = pytest.mark.only("torch")

SMALL = {"vocab_size": 258, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@torch.no_grad()
def logits(model):
    return model(torch.tensor(TOKENS % 256, device=model.device)).logits.float().cpu()


def assert_close(found, exact, tolerance=0.15):
    """A token whose router chooses another expert may be far off."""
    assert ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < tolerance


def codes_of(tensors):
    """Every code, in an order that does not depend on how the layers are split."""
    codes = [each.view(torch.int8).flatten().cpu() for each in tensors if each.itemsize == 1]
    return torch.cat(codes).sort().values


def stored_in(folder):
    return load_file(folder / "model.safetensors")


def assert_same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert torch.equal(tensor.cpu().float(), second[key].cpu().float()), key


@pytest.mark.filterwarnings(
    "ignore:.*(static input scales|cannot run this)", "error:.*no (use|kernel)"
)
@pytest.mark.parametrize(("architecture", "scheme"), WRITTEN)
def test_what_llm_compressor_writes_loads_and_saves(
    on, architecture, scheme, tiny_models, tmp_path
):
    folder = tiny_models(architecture, scheme)
    model = from_pretrained(folder).to(on.device)
    assert torch.equal(codes_of(model.state_dict().values()), codes_of(stored_in(folder).values()))
    assert_close(logits(model), logits(random_model(architecture)))
    save_pretrained(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path), model)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "float"])
def test_activations_are_quantised_as_the_checkpoint_asks(variant, tmp_path):
    tiny = VARIANTS[variant]()
    found, exact = logits(from_pretrained(tiny.save(tmp_path))).numpy(), tiny.logits(TOKENS % 256)
    errors = np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
    assert np.quantile(errors, 0.1) < 1e-3  # a code that rounds the other way moves later tokens


@pytest.mark.parametrize("architecture", CONFIGS)
def test_a_float_checkpoint_is_quantised_as_it_loads_and_transformers_reads_it(
    architecture, tiny_models, tmp_path
):
    pytest.importorskip("compressed_tensors")
    model = from_pretrained(tiny_models(architecture), "fp8")
    exact = logits(random_model(architecture))
    assert_close(logits(model), exact)
    save_pretrained(model, tmp_path)
    theirs, notes = auto_class(architecture).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values())
    assert_close(logits(theirs), exact)


def test_it_gives_what_convert_and_quantize_model_give(tiny_models, tmp_path):
    source, floats = tiny_models("qwen3_moe"), random_model("qwen3_moe")
    model = from_pretrained(source, "fp8-block")
    quantize_model(floats, "fp8-block", skip="lm_head", extended=True)
    assert_same_state(model, floats)
    _cli.main(["convert", str(source), str(tmp_path / "a"), "--scheme", "fp8-block"])
    save_pretrained(floats, tmp_path / "b")
    converted, saved = stored_in(tmp_path / "a"), stored_in(tmp_path / "b")
    assert converted.keys() == saved.keys()
    assert all(torch.equal(saved[key].float(), converted[key].float()) for key in saved)


def test_no_float_weight_of_a_converted_layer_is_kept_while_loading(tiny_models, monkeypatch):
    from jaxquant.torch._pretrained import filling

    held, install = [], filling._install

    def watch(layer, name, weight):
        held.extend(p for p in layer.parameters() if p.ndim > 1)
        install(layer, name, weight)

    def refuse(*_, **__):
        raise AssertionError("a weight was dequantised")

    monkeypatch.setattr(filling, "_install", watch)
    monkeypatch.setattr("jaxquant.dequantize", refuse)
    model = from_pretrained(tiny_models("mixtral"), "int8", dtype="bfloat16")
    assert held == []
    assert (model.dtype, model.model.layers[0].self_attn.q_proj.weight.dtype) == (
        torch.bfloat16,
    ) * 2
    assert model.generate(torch.tensor(TOKENS), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


def test_a_quantised_head_and_a_skipped_layer_are_saved_as_they_are(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = random_model("llama")
    quantize_model(model, "int8", skip="*.1.mlp")
    save_pretrained(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path), model)
    assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model), 0.05)


def test_conv1d_runs_in_8_bits_and_is_saved_in_float(tmp_path):
    floats = random_model("gpt2", **SMALL)
    floats.save_pretrained(tmp_path / "float")
    model = from_pretrained(tmp_path / "float", "int8")
    assert model.transformer.h[0].mlp.c_fc.weight_codes.shape == (256, 64)
    assert_close(logits(model), logits(floats), 0.05)
    with pytest.warns(UserWarning, match="compressed-tensors lacks these layers"):
        save_pretrained(model, tmp_path / "out")
    assert_close(logits(type(floats).from_pretrained(tmp_path / "out")), logits(floats), 0.05)


def test_a_tied_model_may_store_only_its_head(tmp_path):
    spec = group("int", "channel", "token")
    tiny = tiny_llama().quantize("_proj", spec).compress(spec)
    exact = logits(from_pretrained(tiny.save(tmp_path / "usual")))
    tiny.tensors["lm_head.weight"] = tiny.tensors.pop("model.embed_tokens.weight")
    assert torch.equal(logits(from_pretrained(tiny.save(tmp_path / "head"))), exact)


@pytest.mark.parametrize("lost", ["model.layers.1.mlp.up_proj", "model.norm"])
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_a_missing_weight_is_an_error(lost, scheme, tmp_path):
    tiny = VARIANTS["float" if scheme else "int8"]()
    tiny.tensors = {name: each for name, each in tiny.tensors.items() if not name.startswith(lost)}
    with pytest.raises(checkpoint.CheckpointError, match=f"lacks {lost}"):
        from_pretrained(tiny.save(tmp_path), scheme)


def test_a_missing_expert_is_an_error(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models("mixtral"), tmp_path / "model")
    kept = {name: each for name, each in stored_in(folder).items() if "experts.3" not in name}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(checkpoint.CheckpointError, match="the shape"):
        from_pretrained(folder, "int8")


def test_bad_calls_get_a_plain_error_and_write_nothing(tiny_models, tmp_path):
    eight = VARIANTS["int8"]().save(tmp_path / "eight")
    with pytest.raises(checkpoint.CheckpointError, match="give a scheme"):
        from_pretrained(tiny_models("llama"))
    with pytest.raises(checkpoint.CheckpointError, match="already quantised"):
        from_pretrained(eight, "fp8")
    with pytest.raises(ValueError, match="tp_plan cannot be used"):
        from_pretrained(eight, tp_plan="auto")
    model = from_pretrained(eight)
    with pytest.raises(checkpoint.CheckpointError, match="already exists"):
        save_pretrained(model, eight)
    with pytest.raises(ValueError, match="has no 8-bit layer"):
        save_pretrained(random_model("llama"), tmp_path / "out")
    with pytest.raises(TypeError, match="must be a transformers model"):
        save_pretrained(QuantizedLinear(8, 8, scheme="int8"), tmp_path / "out")

    config = json.loads((eight / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq"}
    (eight / "config.json").write_text(json.dumps(config))
    with pytest.raises(checkpoint.CheckpointError, match='quant_method "awq"'):
        from_pretrained(eight)
    assert os.listdir(tmp_path) == ["eight"]
