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
ROUTED = {**SMALL, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 32}
ROUTED |= {"num_local_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0}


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


def test_llama_4s_experts_are_in_8_bits_and_transformers_reads_them_in_any_form(tmp_path):
    pytest.importorskip("compressed_tensors")
    floats = random_model("llama4_text", **ROUTED, intermediate_size_mlp=48)
    source, exact = tmp_path / "float", logits(floats)
    floats.save_pretrained(source)
    model = from_pretrained(source, "fp8")
    assert model.model.layers[0].feed_forward.experts[3].up_proj.weight_codes.shape == (48, 64)
    save_pretrained(model, tmp_path / "a")
    quantize_model(floats, "fp8", skip="*.router", extended=True)  # which leaves the experts
    save_pretrained(floats, tmp_path / "b")
    _cli.main(["convert", str(source), str(tmp_path / "c"), "--scheme=fp8", "--skip=*.experts"])
    for folder in (tmp_path / name for name in "abc"):
        theirs, notes = type(floats).from_pretrained(folder, output_loading_info=True)
        assert not any(notes.values())
        assert_close(logits(theirs), exact)
        assert_close(logits(from_pretrained(folder)), exact)


def qwen3_vl_moe():
    text = {**ROUTED, "moe_intermediate_size": 48}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@pytest.mark.parametrize(
    "build",
    [
        lambda: random_model("granitemoe", **ROUTED),  # its stacks have other names in the file
        lambda: random_model("aria_text", **SMALL, intermediate_size=48),  # they are [E, K, N]
        qwen3_vl_moe,  # transformers looks at the parameters to see which way they lie
    ],
)
def test_experts_that_transformers_reads_only_in_stacks_are_saved_and_restored(build, tmp_path):
    build().save_pretrained(tmp_path / "float")
    model = from_pretrained(tmp_path / "float", "fp8")
    assert any(key.endswith("gate_up_proj_codes") for key in model.state_dict())
    with pytest.warns(UserWarning, match="only fused"):
        save_pretrained(model, tmp_path / "out")
    assert_same_state(from_pretrained(tmp_path / "out"), model)


def test_gpt_oss_experts_that_are_stored_one_by_one_are_interleaved_again(tmp_path):
    floats = random_model("gpt_oss", **ROUTED)
    floats.save_pretrained(tmp_path)
    stored, experts = stored_in(tmp_path), "model.layers.0.mlp.experts"
    for kind, suffix in {"weight": "", "bias": "_bias"}.items():
        gate_up, down = (stored.pop(f"{experts}.{n}_proj{suffix}") for n in ("gate_up", "down"))
        parts = {"gate": gate_up[..., ::2], "up": gate_up[..., 1::2], "down": down}
        for part, stack in parts.items():
            stored |= {f"{experts}.{j}.{part}_proj.{kind}": w.t() for j, w in enumerate(stack)}
    save_file({k: w.contiguous() for k, w in stored.items()}, tmp_path / "model.safetensors")
    assert_same_state(
        from_pretrained(tmp_path, "int8").get_submodule(experts), floats.get_submodule(experts)
    )


def test_a_head_of_several_layers_stays_float(tmp_path):
    config = transformers.RobertaConfig(**SMALL, intermediate_size=64)
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path)
    head = from_pretrained(tmp_path, "int8").classifier
    assert type(head.dense) is type(head.out_proj) is torch.nn.Linear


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
