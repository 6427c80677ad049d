"""How each architecture differs from Llama, by its `model_type`."""

from typing import Any, Literal, NamedTuple


class Architecture(NamedTuple):
    name: str
    defaults: dict[str, Any]  # what transformers assumes for a field that `config.json` lacks
    bias_fields: tuple[str, ...] = ()  # those of `attention_bias` and `mlp_bias` that it reads
    qkv_bias: bool = False
    head_norms: bool = False  # an RMS norm of each query and key
    # Which blocks keep to `sliding_window`: only their caches, all of them, those that
    # `layer_types` lists (or else all), or those that it lists (or else the later ones).
    sliding: Literal["caches", "all", "listed", "later"] = "caches"
    # Whether there are experts: in all blocks, or in those that the config chooses.
    sparse: Literal["none", "all", "chosen"] = "none"


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

ARCHITECTURES = {
    "llama": Architecture("Llama", {}, ("attention_bias", "mlp_bias")),
    "mistral": Architecture("Mistral", _MISTRAL | {"sliding_window": 4096}, sliding="listed"),
    "mixtral": Architecture(
        "Mixtral",
        _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        sliding="all",
        sparse="all",
    ),
    "qwen2": Architecture("Qwen2", _QWEN, qkv_bias=True, sliding="later"),
    "qwen3": Architecture(
        "Qwen3", _QWEN | {"head_dim": 128}, ("attention_bias",), head_norms=True, sliding="later"
    ),
    "qwen3_moe": Architecture(
        "Qwen3Moe",
        _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
        ("attention_bias",),
        head_norms=True,
        sliding="all",
        sparse="chosen",
    ),
}
