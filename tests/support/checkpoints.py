"""Tiny Llama checkpoints, written from NumPy, and the logits that they should give."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from support import oracle

safetensors_numpy = pytest.importorskip("safetensors.numpy")
pytest.importorskip("tqdm")

VOCABULARY = 258  # bytes, and two special tokens
CONTEXT = 96
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 12))
QUERY = "model.layers.0.self_attn.q_proj"
TEMPLATE = "{{ bos_token }}{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}\n>"


def group(kind, weights, inputs, targets=("Linear",), **more_inputs):
    """A compressed-tensors config group. `inputs` is a strategy, or "static"."""
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    return {
        "targets": list(targets),
        "weights": {
            **common,
            "strategy": weights,
            "block_structure": [128, 128] if weights == "block" else None,
        },
        "input_activations": {
            **common,
            "strategy": "tensor" if inputs == "static" else inputs,
            "dynamic": inputs != "static",
            "group_size": 128 if inputs == "group" else None,
            **more_inputs,
        },
    }


@dataclass
class Tiny:
    config: dict
    tensors: dict  # as they are stored
    layers: dict  # each 8-bit layer's weight, and the keywords that quantise its input
    product: Callable = lambda a, b: oracle.dequantize(a) @ oracle.dequantize(b).T

    def quantize(self, suffixes, spec, scale_name="weight_scale"):
        """Stores the layers with these suffixes as the config group `spec` says."""
        weights, inputs = spec["weights"], spec["input_activations"]
        dtype = "int8" if weights["type"] == "int" else "fp8"
        groups = {"tensor": (-1, -1), "channel": (1, -1), "block": (128, 128)}
        groups |= {"token": (1, -1), "group": (1, 128)}
        for layer in [name.removesuffix(".weight") for name in self.tensors]:
            if not layer.endswith(suffixes):
                continue
            floats = self.tensors[f"{layer}.weight"]
            q = oracle.quantize(floats, dtype, group=groups[weights["strategy"]])
            self.tensors[f"{layer}.weight"] = q.values
            one = weights["strategy"] == "tensor"
            self.tensors[f"{layer}.{scale_name}"] = q.scale.reshape(1) if one else q.scale
            keywords = {"group": groups[inputs["strategy"]], "symmetric": inputs["symmetric"]}
            if not inputs["dynamic"]:  # V's differs from Q's and K's
                scale = np.float32([0.05 if layer.endswith("v_proj") else 0.04])
                self.tensors[f"{layer}.input_scale"] = scale
                keywords = {"scale": float(scale[0])}
                if not inputs["symmetric"]:
                    self.tensors[f"{layer}.input_zero_point"] = np.int8([-7])
                    keywords["zero_point"] = -7
            self.layers[layer] = q, dtype, keywords
        return self

    def compress(self, *specs, ignore=("lm_head",)):
        self.config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "naive-quantized",
            "config_groups": {f"group_{i}": spec for i, spec in enumerate(specs)},
            "ignore": list(ignore),
        }
        return self

    def save(self, folder, shards=1):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        if shards == 1:
            safetensors_numpy.save_file(
                self.tensors, folder / "model.safetensors", {"format": "pt"}
            )
            return folder
        # Dealt out in turn, so that a weight and its scale land in different shards.
        files = {name: f"{i % shards}.safetensors" for i, name in enumerate(sorted(self.tensors))}
        for file in set(files.values()):
            held = {name: self.tensors[name] for name in files if files[name] == file}
            safetensors_numpy.save_file(held, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return folder

    def linear(self, layer, x):
        bias = self.tensors.get(f"{layer}.bias", 0)
        if layer not in self.layers:
            return x @ self.tensors[f"{layer}.weight"].T + bias
        weight, dtype, keywords = self.layers[layer]
        return self.product(oracle.quantize(x.astype(np.float32), dtype, **keywords), weight) + bias

    def logits(self, tokens):
        """For a config with plain rotary positions."""
        size, length = self.config["head_dim"], tokens.shape[1]
        frequencies = self.config["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turn = np.exp(1j * np.outer(np.arange(length), frequencies))[:, None]

        def norm(name, x):
            return oracle.rms_norm(x.astype(np.float32), self.tensors[f"{name}.weight"], 1e-5)

        def heads(layer, x, rotate):
            x = self.linear(layer, x).reshape(*tokens.shape, -1, size)
            if rotate:
                pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
                x = np.concatenate([pairs.real, pairs.imag], -1)
            return x.repeat(self.config["num_attention_heads"] // x.shape[2], 2)

        x = self.tensors["model.embed_tokens.weight"][tokens]
        for index in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{index}."
            normed = norm(at + "input_layernorm", x)
            q, k, v = (heads(f"{at}self_attn.{p}_proj", normed, p != "v") for p in "qkv")
            scores = np.tril(np.exp(np.einsum("bthd,bshd->bhts", q, k) / size**0.5))
            mixed = np.einsum("bhts,bshd->bthd", scores / scores.sum(-1, keepdims=True), v)
            x = x + self.linear(at + "self_attn.o_proj", mixed.reshape(*tokens.shape, -1))
            normed = norm(at + "post_attention_layernorm", x)
            gate, up = (self.linear(f"{at}mlp.{p}_proj", normed) for p in ("gate", "up"))
            x = x + self.linear(at + "mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        head = "lm_head" if "lm_head.weight" in self.tensors else "model.embed_tokens"
        return self.linear(head, norm("model.norm", x))


def tiny_llama(dtype="float32", **changes):
    """K and V are half a block wide, and the MLP's last block is partial."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": True,
        "eos_token_id": 257,
        **changes,
    }
    random = np.random.default_rng(0)
    width, mlp = config["hidden_size"], config["intermediate_size"]
    q, kv = (config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value"))
    shapes = {"model.embed_tokens": (VOCABULARY, width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (VOCABULARY, width)
    for index in range(config["num_hidden_layers"]):
        block = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (q, width),
            "self_attn.k_proj": (kv, width),
            "self_attn.v_proj": (kv, width),
            "self_attn.o_proj": (width, q),
            "mlp.gate_proj": (mlp, width),
            "mlp.up_proj": (mlp, width),
            "mlp.down_proj": (width, mlp),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    tensors = {}
    for layer, shape in shapes.items():
        noise = random.normal(size=shape) / shape[-1] ** 0.5
        tensors[f"{layer}.weight"] = (noise + (len(shape) == 1)).astype(dtype)
        if layer.endswith("_proj") and config.get(
            "mlp_bias" if "mlp" in layer else "attention_bias"
        ):
            tensors[f"{layer}.bias"] = (random.normal(size=shape[0]) / 4).astype(dtype)
    return Tiny(config, tensors, {})


def _uniform(spec, **changes):
    return lambda: tiny_llama(**changes).quantize("_proj", spec).compress(spec)


def _mixed():
    """A name outranks a pattern, and a pattern outranks a class, whatever their order."""
    by_class = group("int", "channel", "token")
    by_name = group("float", "tensor", "static", ["model.layers.1.mlp.up_proj"])
    by_pattern = group("float", "channel", "token", ["re:.*mlp"])
    return (
        tiny_llama(tie_word_embeddings=False)
        .quantize(("q_proj", "v_proj", "o_proj", "lm_head"), by_class)
        .quantize("1.mlp.up_proj", by_name)
        .quantize(("0.mlp.up_proj", "gate_proj", "1.mlp.down_proj"), by_pattern)
        .compress(
            by_class, by_name, by_pattern, ignore=["re:.*k_proj", "model.layers.0.mlp.down_proj"]
        )
    )


def _fp8_method(spec, scale_name, **fields):
    config = {"quant_method": "fp8", **fields}
    return lambda: tiny_llama(quantization_config=config).quantize("_proj", spec, scale_name)


VARIANTS = {
    "float": tiny_llama,
    "int8": _uniform(group("int", "channel", "token"), attention_bias=True, mlp_bias=True),
    "int8-asymmetric": _uniform(group("int", "tensor", "token", symmetric=False)),
    "int8-static-asymmetric": _uniform(group("int", "channel", "static", symmetric=False)),
    "fp8-static": _uniform(group("float", "tensor", "static")),
    "fp8-per-tensor": _uniform(group("float", "channel", "tensor")),
    "fp8-block": _uniform(group("float", "block", "group")),
    "mixed": _mixed,
    "method-fp8-block": _fp8_method(
        group("float", "block", "group"),
        "weight_scale_inv",
        weight_block_size=[128, 128],
        fmt="e4m3",
    ),
    "method-fp8-static": _fp8_method(
        group("float", "tensor", "static"), "weight_scale", activation_scheme="static"
    ),
}


def add_tokenizer(folder, template=TEMPLATE):
    """One token for each byte; `<s>`, which starts plain text, is 256 and `</s>` is 257."""
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    symbols = {symbol: i for i, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(symbols, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    start = {"__type": "AddedToken", "content": "<s>"}
    settings = {"bos_token": start, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    return tokenizer


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(exact, found):
    exact, found = log_softmax(np.asarray(exact)), log_softmax(np.asarray(found))
    return (np.exp(exact) * (exact - found)).sum(-1).mean()
