"""The ways in which other writers store W8A8 weights and experts."""

import json

import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import checkpoint
from jaxquant.checkpoint._codes import Codes, on_device
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._source import Source
from jaxquant.checkpoint._writer import write_checkpoint

from support import oracle
from support.checkpoints import QUERY, VARIANTS, Tiny, group, tiny_llama
from support.checks import assert_same_bits, relative_error

WEIGHT = f"{QUERY}.weight"
X = np.random.default_rng(0).normal(size=(5, 128)).astype(np.float32)
STATIC, BLOCKS = group("float", "tensor", "static"), group("float", "block", "group")
BY_TOKEN = group("float", "channel", "token")


def renamed(tiny, old, new):
    tiny.tensors = {name.replace(old, new): tensor for name, tensor in tiny.tensors.items()}
    return tiny


def with_method(spec, **fields):
    return tiny_llama(quantization_config=fields).quantize("_proj", spec)


def assert_loads(tiny, folder):
    """With its own codes and scales, and keywords that give its own product."""
    loaded = checkpoint.load(tiny.save(folder))
    assert set(loaded.tensors) == {n for n in tiny.tensors if n.endswith((".weight", ".bias"))}
    assert set(loaded.activations) == {f"{layer}.weight" for layer in tiny.layers}
    for layer, (expected, _, _) in tiny.layers.items():
        assert_same_bits(np.asarray(loaded.tensors[f"{layer}.weight"].values), expected.values)
        assert_same_bits(np.asarray(loaded.tensors[f"{layer}.weight"].scale), expected.scale)
    bias = loaded.tensors.get(f"{QUERY}.bias")
    out = jq.linear(X, loaded.tensors[WEIGHT], bias, **loaded.activations[WEIGHT])
    assert relative_error(np.asarray(out), tiny.linear(QUERY, X)) < 1e-3
    return loaded


def test_a_float_layer_needs_no_place_in_ignore(tmp_path):
    assert_loads(tiny_llama().quantize("q_proj", BY_TOKEN).compress(BY_TOKEN), tmp_path)


def test_targets_may_know_the_layers_by_other_names(tmp_path):
    spec = BY_TOKEN | {"targets": ["re:model.language_model.*"]}
    assert_loads(tiny_llama().quantize("_proj", spec).compress(spec), tmp_path)


@pytest.mark.parametrize("blocks", [None, [128, 128]])
def test_transformers_static_fp8(blocks, tmp_path):
    spec = group("float", "block" if blocks else "tensor", "static")
    tiny = with_method(spec, quant_method="fp8", activation_scheme="static")
    tiny.config["quantization_config"]["weight_block_size"] = blocks
    renamed(renamed(tiny, "input_scale", "activation_scale"), "weight_scale", "weight_scale_inv")
    assert assert_loads(tiny, tmp_path).activations[WEIGHT]["scale"] == np.float32(0.04)


def test_the_config_may_be_the_text_models_and_have_an_underscore(tmp_path):
    tiny = VARIANTS["int8"]()
    tiny.config["quantization_config"]["quant_method"] = "compressed_tensors"
    tiny.config["text_config"] = {"quantization_config": tiny.config.pop("quantization_config")}
    assert_loads(tiny, tmp_path)


def test_fbgemm_limits_each_tokens_scale(tmp_path):
    tiny = with_method(BY_TOKEN, quant_method="fbgemm_fp8", activation_scale_ub=1.5)
    tiny.layers[QUERY][2]["amax_limit"] = 1.5
    tiny.tensors[f"{QUERY}.input_scale_ub"] = np.float32([1.5])
    assert assert_loads(tiny, tmp_path).activations[WEIGHT] == {"group": (1, -1), "amax_limit": 1.5}


@pytest.mark.parametrize("place", ["config", "config without a method", "own file"])
@pytest.mark.parametrize(
    ("name", "spec"), [("FP8", STATIC), ("FP8_PER_CHANNEL_PER_TOKEN", BY_TOKEN)]
)
def test_modelopt(place, name, spec, tmp_path):
    tiny = tiny_llama().quantize("_proj", spec)
    if place == "own file":
        fields = {"quantization": {"quant_algo": name, "exclude_modules": ["lm_head*"]}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    else:
        method = "modelopt" if place == "config" else None
        tiny.config["quantization_config"] = {"quant_algo": name, "quant_method": method}
    assert_loads(tiny, tmp_path)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float8_e8m0fnu, np.uint8])
def test_power_of_two_scales(dtype, tmp_path):
    tiny = with_method(BLOCKS, quant_method="fp8", weight_block_size=[128, 128], scale_fmt="ue8m0")
    stored = np.uint8([[120]]) if dtype is np.uint8 else np.array([[2**-7]], dtype)
    tiny.tensors[f"{WEIGHT}_scale"] = stored
    loaded = checkpoint.load(tiny.save(tmp_path))
    assert loaded.tensors[WEIGHT].scale.tolist() == [[2**-7]]
    assert loaded.activations[WEIGHT] == {"group": (1, 128), "power_of_two": True}


@pytest.mark.parametrize("name", ["k_scale", "v_proj.v_scale", "k_proj.output_scale", "q_scale"])
def test_scales_of_the_kv_cache_are_passed_over_with_a_warning(name, tmp_path):
    of_attention = {"targets": ["LlamaAttention"], "weights": None, "input_activations": {}}
    tiny = tiny_llama().quantize("_proj", STATIC).compress(STATIC, of_attention)
    tiny.config["quantization_config"]["kv_cache_scheme"] = STATIC["input_activations"]
    tiny.tensors[f"model.layers.0.self_attn.{name}"] = np.float32([0.1])
    with pytest.warns(UserWarning, match="KV cache are not used: the cache stays in float"):
        assert_loads(tiny, tmp_path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 'quant_algo "NVFP4"'),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 0}, "must be positive"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": "9"}, "must be positive"),
    ],
)
def test_what_these_methods_cannot_mean_is_named(fields, cause, tmp_path):
    with pytest.raises(checkpoint.CheckpointError, match=cause):
        checkpoint.load(tiny_llama(quantization_config=fields).save(tmp_path))


EXPERTS, E, D = "model.layers.0.mlp.experts", 3, 256
GROUPS = {"tensor": (-1, -1), "channel": (1, -1), "block": (128, 128)}


def expert_matrices(count, n, k, strategy, seed):
    """Each expert's codes, and the floats that they stand for."""
    random = np.random.default_rng(seed)
    floats = [(random.normal(size=(n, k)) * (1 + j)).astype(np.float32) for j in range(count)]
    codes = [oracle.quantize(each, "fp8", group=GROUPS[strategy]) for each in floats]
    return codes, np.stack([oracle.dequantize(each) for each in codes]).astype(np.float32)


def fp8_config(strategy, **fields):
    blocks = [128, 128] if strategy == "block" else None
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": blocks, **fields}}


def dequantized(stored):
    parts = [stored] if isinstance(stored, Codes) else stored
    return np.concatenate([jq.dequantize(on_device(part)) for part in parts], axis=1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("strategy", GROUPS)
def test_fused_experts(strategy, transposed, tmp_path):
    tensors, expected = {}, {}
    for seed, (kind, shape) in enumerate({"gate_up_proj": (768, D), "down_proj": (D, 384)}.items()):
        name = f"{EXPERTS}.{kind}"
        codes, expected[name] = expert_matrices(E, *shape, strategy, seed)
        for suffix, field in (("", "values"), ("_scale_inv", "scale")):
            stack = np.stack([getattr(each, field) for each in codes])
            tensors[name + suffix] = stack.swapaxes(1, 2).copy() if transposed else stack
    folder = Tiny(fp8_config(strategy), tensors, {}).save(tmp_path)
    loaded = checkpoint.load(folder)
    assert loaded.tensors.keys() == loaded.activations.keys() == expected.keys()
    reader = Reader(Source(folder))
    assert reader.experts[EXPERTS][1:] == (E, D, 384)
    *stored, keywords = reader.stored_experts(EXPERTS)
    assert keywords == {"group": (1, 128) if strategy == "block" else (1, -1)}
    for (name, floats), part in zip(expected.items(), stored, strict=True):
        assert_same_bits(np.asarray(jq.dequantize(loaded.tensors[name])), floats)
        assert_same_bits(dequantized(part), floats)


def test_fbgemm_transposes_down_proj_but_not_its_scales(tmp_path):
    scale = np.random.default_rng(0).random((E, 16, 1), np.float32)
    tensors = {
        f"{EXPERTS}.gate_up_proj": np.ones((E, 16, 48), oracle.FP8),
        f"{EXPERTS}.gate_up_proj_scale": np.ones((E, 1, 48), np.float32),
        f"{EXPERTS}.down_proj": np.ones((E, 24, 16), oracle.FP8),
        f"{EXPERTS}.down_proj_scale": scale,
    }
    config = {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    down = checkpoint.load(Tiny(config, tensors, {}).save(tmp_path)).tensors[f"{EXPERTS}.down_proj"]
    assert_same_bits(np.asarray(jq.dequantize(down)), scale.repeat(24, 2))


@pytest.mark.parametrize(
    ("suffix", "shape"), [("_weight_scale", ()), ("_scale", (E,)), ("_scale_inv", (E, 2, 1))]
)
def test_fused_experts_with_static_scales(suffix, shape, tmp_path):
    name, scale = f"{EXPERTS}.gate_up_proj", np.random.default_rng(0).random(shape, np.float32)
    tensors = {name: np.ones((E, 8, 16), oracle.FP8), name + suffix: np.asarray(scale)}
    tensors[f"{name}_activation_scale"] = np.ones(E, np.float32)
    with pytest.warns(UserWarning, match="experts' static input scales are not used"):
        loaded = checkpoint.load(
            Tiny(fp8_config("tensor", activation_scheme="static"), tensors, {}).save(tmp_path)
        )
    halves = np.broadcast_to(np.reshape(scale, (*shape, 1, 1, 1)[:3]), (E, 2, 16))
    assert_same_bits(np.asarray(jq.dequantize(loaded.tensors[name])), halves.repeat(4, 1))
    assert loaded.activations[name] == {"group": (1, -1)}


def separate_experts(strategy, hidden, kinds=("gate_proj", "up_proj", "down_proj")):
    """More than ten, so that their names sort in another order than their numbers."""
    tensors, floats = {}, []
    for seed, (kind, shape) in enumerate(
        zip(kinds, [(hidden, D)] * 2 + [(D, hidden)], strict=True)
    ):
        codes, stack = expert_matrices(11, *shape, strategy, seed)
        floats.append(stack)
        for j, each in enumerate(codes):
            name = f"{EXPERTS}.{j}.{kind}.weight"
            tensors |= {name: each.values, f"{name}_scale": each.scale}
    return Tiny(fp8_config(strategy), tensors, {}), np.concatenate(floats[:2], 1), floats[2]


@pytest.mark.parametrize(
    ("strategy", "hidden"), [("tensor", 32), ("channel", 32), ("block", 128), ("block", 96)]
)
def test_separate_experts_are_stacked(strategy, hidden, tmp_path):
    tiny, *expected = separate_experts(strategy, hidden, ("w1", "w3", "w2"))
    gate_up, down, _ = Reader(Source(tiny.save(tmp_path))).stored_experts(EXPERTS)
    assert isinstance(gate_up, Codes) == (hidden != 96)
    for part, floats in zip((gate_up, down), expected, strict=True):
        assert_same_bits(dequantized(part), floats)


def test_one_float_expert_among_codes_cannot_be_stacked(tmp_path):
    tiny, _, down = separate_experts("channel", 32)
    tiny.tensors[f"{EXPERTS}.4.down_proj.weight"] = down[4]
    del tiny.tensors[f"{EXPERTS}.4.down_proj.weight_scale"]
    with pytest.raises(
        checkpoint.CheckpointError, match=r"4\.down_proj\.weight has another scheme"
    ):
        Reader(Source(tiny.save(tmp_path))).stored_experts(EXPERTS)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "float"])
def test_the_writer_keeps_all_that_the_reader_gives(variant, tmp_path):
    def contents(reader):
        for name in sorted(reader.names):
            stored = reader.stored(name)
            if isinstance(stored, Codes):
                keywords = {key: np.asarray(x).tolist() for key, x in stored.keywords.items()}
                yield name, stored.values.tobytes(), stored.scale.tolist(), stored.group, keywords
            else:
                yield name, stored.tobytes()

    first = Reader(Source(VARIANTS[variant]().save(tmp_path / "first")))
    write_checkpoint(tmp_path, first.config, ((n, first.stored(n)) for n in first.names), [])
    assert list(contents(Reader(Source(tmp_path)))) == list(contents(first))


@pytest.mark.parametrize("keywords", [{"amax_limit": 9.0}, {"power_of_two": True}])
def test_the_writer_drops_no_option_in_silence(keywords, tmp_path):
    codes = Codes(np.ones((2, 2), oracle.FP8), np.ones((2, 1), np.float32), (1, -1), keywords)
    with pytest.raises(checkpoint.CheckpointError, match="compressed-tensors cannot store"):
        write_checkpoint(tmp_path, {}, [(WEIGHT, codes)], [])
