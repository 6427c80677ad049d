"""`checkpoint.load`, on good files and on bad ones."""

import functools
import json
import operator
import pickle
import sys

import numpy as np
import pytest

import jaxquant as jq
from jaxquant import checkpoint, llama

from support import oracle
from support.checkpoints import QUERY, VARIANTS, group, tiny_llama
from support.checks import assert_same_bits, relative_error

INDEX = "model.safetensors.index.json"


def refusal(source, load=checkpoint.load):
    with pytest.raises(checkpoint.CheckpointError) as caught:
        load(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("variant", "shards"), [*((name, 3) for name in VARIANTS), ("int8", 1)])
def test_every_tensor_comes_back_with_its_scales(variant, shards, tmp_path):
    tiny = VARIANTS[variant]()
    loaded = checkpoint.load(tiny.save(tmp_path, shards))
    assert loaded.config == tiny.config
    assert set(loaded.tensors) == {n for n in tiny.tensors if n.endswith((".weight", ".bias"))}
    assert set(loaded.activations) == {f"{layer}.weight" for layer in tiny.layers}
    for name, tensor in loaded.tensors.items():
        if name in loaded.activations:
            expected = tiny.layers[name.removesuffix(".weight")][0]
            assert tensor.group == expected.group
            assert_same_bits(np.asarray(tensor.scale), expected.scale)
            tensor = tensor.values
        assert_same_bits(np.asarray(tensor), tiny.tensors[name])

    name = f"{QUERY}.weight"
    x = np.random.default_rng(0).normal(size=(5, 128)).astype(np.float32)
    bias = loaded.tensors.get(f"{QUERY}.bias")
    out = jq.linear(x, loaded.tensors[name], bias, **loaded.activations.get(name, {}))
    assert relative_error(np.asarray(out), tiny.linear(QUERY, x)) < 1e-3


def test_older_writers_are_understood(tmp_path):
    tiny = VARIANTS["int8"]()
    config = tiny.config["compression_config"] = tiny.config.pop("quantization_config")
    config |= {"sparsity_config": {"format": "dense"}, "kv_cache_scheme": None}
    scale = tiny.tensors[f"{QUERY}.weight_scale"].astype("bfloat16")
    tiny.tensors[f"{QUERY}.weight_scale"] = scale.reshape(-1)
    tiny.tensors[f"{QUERY}.weight_zero_point"] = np.zeros(scale.shape, np.int8)
    weight = checkpoint.load(tiny.save(tmp_path)).tensors[f"{QUERY}.weight"]
    assert_same_bits(np.asarray(weight.scale), scale.astype(np.float32))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding, tmp_path):
    tiny = tiny_llama()
    for path in tiny.save(tmp_path, 2).glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert checkpoint.load(tmp_path).config == tiny.config


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("quant_method", "gptq", 'quant_method "gptq"'),
        ("format", "pack-quantized", "pack-quantized"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config"),
        ("transform_config", {"config_groups": {"u": {}}}, "transforms"),
        ("ignore", ["re:("], "bad pattern"),
        ("ignore", "lm_head", "not a list"),
        ("config_groups", None, "must be an object"),
        ("group.weights.num_bits", 4, "num_bits 4"),
        ("group.weights.strategy", "group", 'strategy "group"'),
        ("group.weights.symmetric", False, "symmetric false"),
        ("group.input_activations", None, "weight-only"),
        ("group.input_activations.type", "float", "different types"),
        ("group.input_activations.dynamic", "local", 'dynamic "local"'),
        ("group.output_activations", {"num_bits": 8}, "quantised outputs"),
    ],
)
def test_a_feature_that_we_lack_is_named(place, value, cause, tmp_path):
    tiny = tiny_llama().compress(group("int", "channel", "token"))
    *parents, key = place.replace("group.", "config_groups.group_0.").split(".")
    functools.reduce(operator.getitem, parents, tiny.config["quantization_config"])[key] = value
    (tmp_path / "config.json").write_text(json.dumps(tiny.config))
    message = refusal(tmp_path)
    assert message.startswith(f"{tmp_path}/config.json: ")
    assert cause in message


@pytest.mark.parametrize(
    "fields", [{"weight_block_size": [64, 64]}, {"fmt": "e5m2"}, {"expert_dtype": "fp4"}]
)
def test_other_kinds_of_fp8_are_named(fields, tmp_path):
    config = {"quantization_config": {"quant_method": "fp8", **fields}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert f"config.json: quantization_config has {min(fields)}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("variant", "kind", "tensor", "cause"),
    [
        ("int8", "weight_scale", None, "weight_scale_inv, which is missing"),
        ("fp8-static", "input_scale", None, "input_scale, which is missing"),
        ("int8-static-asymmetric", "input_zero_point", None, "input_zero_point, which is missing"),
        ("int8", "weight_scale", np.float32([1]), "shape [1], but config.json implies [128, 1]"),
        ("int8", "weight_scale", np.ones((128, 1), np.uint8), "must be a float"),
        ("fp8-block", "weight_scale", np.ones((128, 1), np.float32), "implies [1, 1]"),
        ("fp8-static", "input_scale", np.float32([np.nan]), "NaN"),
        ("fp8-static", "input_scale", np.float32([0]), "is 0, but must be positive"),
        ("fp8-static", "input_scale", np.float32([-1]), "is -1, but must be positive"),
        ("fp8-block", "gate_up_proj", np.ones((2, 8, 8), oracle.FP8), "with a scale"),
        ("fp8-block", "gate_up_proj_scale_inv", np.ones((2, 1, 1), np.float32), "has no use"),
        ("int8", "weight_zero_point", np.ones((128, 1), np.int8), "is not zero"),
        ("int8", "input_scale", np.float32([1]), "has no use"),
        ("int8", "output_scale", np.float32([1]), "quantised outputs"),
        ("int8", "weight", np.ones((128, 128), np.float32), "config.json says int8"),
        ("int8", "weight", np.ones((128, 128), oracle.FP8), "config.json says int8"),
        ("float", "weight", np.ones((128, 128), np.int8), "not quantised"),
        ("float", "weight", np.ones((128, 128)), "dtype F64"),
        ("float", "steps", np.int64([2**40]), "64 bits"),
    ],
)
def test_a_tensor_at_odds_with_the_config_is_named(variant, kind, tensor, cause, tmp_path):
    tiny = VARIANTS[variant]()
    tiny.tensors[f"{QUERY}.{kind}"] = tensor
    if tensor is None:
        del tiny.tensors[f"{QUERY}.{kind}"]
    message = refusal(tiny.save(tmp_path))
    assert message.startswith(f"{tmp_path}/model.safetensors: {QUERY}")
    assert cause in message


@pytest.mark.parametrize(
    ("file", "keep", "cause"),
    [
        ("1.safetensors", -1, "truncated"),
        ("1.safetensors", 20, "truncated"),
        ("1.safetensors", 0, "truncated"),
        ("1.safetensors", None, "missing"),
        ("config.json", 20, "not valid JSON"),
        ("config.json", None, "missing"),
        (INDEX, 20, "not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(file, keep, cause, tmp_path):
    path = tiny_llama().save(tmp_path, 2) / file
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:keep])
    message = refusal(tmp_path)
    assert message.startswith(f"{path}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../other/0.safetensors", "outside the folder"),
        ("{}/other/0.safetensors", "outside the folder"),
        ("..\\other\\0.safetensors", "outside the folder"),
        ("pytorch_model.bin", "not a safetensors file"),
        ("1.safetensors", "1.safetensors: lacks model.embed_tokens.weight"),
    ],
)
def test_an_index_is_held_to_its_folder_and_its_shards(shard, cause, tmp_path):
    tiny_llama().save(tmp_path / "other", 2)
    index = tiny_llama().save(tmp_path / "model", 2) / INDEX
    document = json.loads(index.read_text())
    document["weight_map"]["model.embed_tokens.weight"] = shard.format(tmp_path)
    index.write_text(json.dumps(document))
    assert cause in refusal(index.parent)


def test_pickled_weights_are_not_read(tmp_path):
    (tiny_llama().save(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    assert "pickled weights (.bin, .pt) are never read" in refusal(tmp_path)


def test_a_path_is_never_taken_for_a_model_name(tmp_path):
    assert refusal(f"{tmp_path}/absent").endswith("absent: no such folder")
    assert "is a file" in refusal(tiny_llama().save(tmp_path) / "config.json")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, 'config.json: model_type is "gpt2"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "config.json: architectures"),
        ({"hidden_act": "gelu"}, "config.json: hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'config.json: rope_type is "dynamic"'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "config.json: factor is missing"),
        ({"hidden_size": "128"}, "config.json: hidden_size"),
        ({"num_key_value_heads": 3}, "config.json: num_key_value_heads"),
        ({"intermediate_size": 64}, "has shape [160, 128], but config.json implies [64, 128]"),
        ({"num_hidden_layers": 3}, "config.json: calls for model.layers.2"),
        ({"num_hidden_layers": 1}, "model.safetensors: model.layers.1"),
        ({"tie_word_embeddings": False}, "config.json: calls for lm_head.weight"),
    ],
)
def test_a_llama_is_held_to_its_config(changes, cause, tmp_path):
    tiny = tiny_llama()
    tiny.config |= changes
    assert cause in refusal(tiny.save(tmp_path), llama.load)


@pytest.mark.parametrize("package", ["safetensors", "huggingface_hub"])
def test_a_missing_package_comes_with_its_install_command(package, monkeypatch, tmp_path):
    source = tiny_llama().save(tmp_path) if package == "safetensors" else "owner/model"
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'needs {package}.*pip install "\.\[models\]"'):
        checkpoint.load(source)


def test_a_single_file_does_not_hide_the_shards_of_an_index(tmp_path):
    tiny_llama().save(tmp_path, 2)
    (tmp_path / "0.safetensors").rename(tmp_path / "model.safetensors")
    assert f"model.safetensors: lies beside {INDEX}" in refusal(tmp_path)
    tiny = tiny_llama()
    folder = tiny.save(tmp_path / "one")
    weight_map = dict.fromkeys(tiny.tensors, "model.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert checkpoint.load(folder).tensors.keys() == tiny.tensors.keys()


def test_a_null_rope_theta_counts_as_absent(tmp_path):
    tiny = tiny_llama()
    tiny.config["rope_theta"] = None
    assert llama.load(tiny.save(tmp_path))._config.rope_theta == 10000
