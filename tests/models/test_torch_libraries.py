"""Quantised models in the hands of transformers and PEFT."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from safetensors.torch import load_file  # noqa: E402

from jaxquant.torch import QuantizedLinear, quantize_model  # noqa: E402

pytestmark = pytest.mark.only("torch")
TOKENS = torch.tensor([[1, 5, 9, 30, 2, 17]])
SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def llama(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, initializer_range=0.1)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def with_adapter(model, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", **options)
    tuned = peft.get_peft_model(model, config).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return tuned


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str
)
def test_merging_an_adapter_gives_the_merged_model_requantised(on, options, safe_merge):
    model, floats = llama().to(on.device), llama().to(on.device)
    quantize_model(model, "int8")
    base = logits(model)
    tuned = with_adapter(model, **options)
    expected = logits(tuned)
    assert distance(base, expected) > 0.3

    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert distance(logits(merged), expected) < 0.06
    quantize_model(floats, "int8")
    assert merged.state_dict().keys() == floats.state_dict().keys()


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-block"])
def test_a_merged_layer_has_the_codes_of_the_float_sum(scheme):
    model = llama()
    quantize_model(model, scheme)
    tuned = with_adapter(model)
    adapted = model.model.layers[0].mlp.up_proj
    expected = QuantizedLinear(32, 64, scheme=scheme)
    expected.weight.copy_(adapted.weight + adapted.get_delta_weight("default"))
    assert torch.equal(tuned.merge_and_unload().model.layers[0].mlp.up_proj.weight, expected.weight)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_merges_and_unmerges(adapter_first, use_dora):
    model = llama()
    if not adapter_first:
        quantize_model(model, "int8")
    tuned = with_adapter(model, use_dora=use_dora)
    if adapter_first:
        quantize_model(tuned, "int8")
    expected = logits(tuned)
    for step in (tuned.merge_adapter, tuned.unmerge_adapter):
        step()
        assert distance(logits(tuned), expected) < 0.06
    with tuned.disable_adapter():
        assert distance(logits(tuned), logits(llama())) < 0.06


@pytest.mark.parametrize("part", ["", "model", "model.layers.0.mlp.up_proj"])
def test_a_saved_model_is_refused_by_from_pretrained_and_loads_as_a_state(tmp_path, part):
    model = llama()
    quantize_model(model.get_submodule(part), "int8")
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    for loader in (transformers.AutoModelForCausalLM, transformers.LlamaModel):
        with pytest.raises(ValueError, match="quantization config"):
            loader.from_pretrained(tmp_path, ignore_mismatched_sizes=True)

    config = transformers.AutoConfig.from_pretrained(tmp_path)
    restored = transformers.AutoModelForCausalLM.from_config(config).eval()
    quantize_model(restored.get_submodule(part), "int8")
    restored.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(restored), logits(model))


def test_a_float_model_with_the_same_config_still_saves_and_loads(tmp_path):
    floats = llama()
    model = transformers.LlamaForCausalLM(floats.config)
    quantize_model(model, "int8")
    model.save_pretrained(tmp_path / "quantised")
    floats.save_pretrained(tmp_path / "floats")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert torch.equal(logits(loaded), logits(floats))


def test_resizing_keeps_a_quantised_heads_rows_and_tying_it_is_refused():
    model = llama()
    quantize_model(model, "int8")
    head, tied = model.lm_head.weight.clone(), copy.deepcopy(model)
    model.resize_token_embeddings(50)
    assert torch.equal(model.lm_head.weight[:48], head)
    tied.config.tie_word_embeddings = True
    with pytest.raises(AttributeError, match="cannot be set"):
        tied.tie_weights()


def test_t5_asks_for_a_dtype_without_dequantising():
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2)
    model, inputs = transformers.T5EncoderModel(config).eval(), {"input_ids": TOKENS}
    expected = model(**inputs)[0].detach()
    quantize_model(model, "int8")
    with torch.no_grad(), torch.profiler.profile() as profile:
        got = model(**inputs)[0]
    assert not [event.name for event in profile.events() if "dequantize" in event.name]
    assert distance(got, expected) < 0.05
