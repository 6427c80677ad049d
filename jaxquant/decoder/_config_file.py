"""Reads `config.json` as transformers does. A field that changes the logits is used or refused."""

from jaxquant.checkpoint._source import Source
from jaxquant.decoder._architectures import ARCHITECTURES, Architecture
from jaxquant.decoder._config import Config, Routing
from jaxquant.decoder._fields import Fields
from jaxquant.decoder._rope import read_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_NULL_IS_NOT_THE_DEFAULT = "sliding_window", "num_key_value_heads"


def _read_cache_window(fields: Fields) -> int | None:
    """In transformers a Llama's cache keeps to a window, though a whole pass does not."""
    keys = {_SLIDING: "sliding_window", "chunked_attention": "attention_chunk_size"}
    implied = next((kind for kind, key in keys.items() if key in fields.given), _FULL)
    kinds = fields.given.get("layer_types") or [implied]
    for kind in (_FULL, *keys):
        if isinstance(kinds, list) and all(each == kind for each in kinds):
            return fields.number(keys[kind]) if kind in keys else None
    raise fields.refuse("layer_types", kinds, "one kind of attention for all layers")


def _read_windows(fields: Fields, sliding: str, layers: int, is_on: bool) -> tuple[int | None, ...]:
    fields.choice("attention_chunk_size", (None,), None)
    window = fields.number("sliding_window") if is_on and "sliding_window" in fields.given else None
    first = fields.given.get("max_window_layers") if window and sliding == "later" else 0
    if type(first) is not int:
        raise fields.refuse("max_window_layers", first, "an integer")
    implied = [_SLIDING if window and index >= first else _FULL for index in range(layers)]
    kinds = fields.given.get("layer_types", implied)
    allowed = implied[:1] if sliding == "all" or not window else [_FULL, _SLIDING]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in allowed for k in kinds):
        wanted = f"{' or '.join(allowed)} for each of the {layers} layers"
        raise fields.refuse("layer_types", kinds, wanted)
    if _SLIDING not in kinds:
        return ()
    if not fields.flag("is_causal", True):
        raise fields.refuse("is_causal", False, "true with a sliding window")
    return tuple(window if kind == _SLIDING else None for kind in kinds)


def _read_routing(fields: Fields, sparse: str, layers: int) -> Routing:
    counts = [key for key in ("num_experts", "num_local_experts") if key in fields.given]
    experts = fields.number(counts[0] if counts else "num_local_experts")
    fields.choice("num_local_experts", (experts,), experts)
    if (top_k := fields.number("num_experts_per_tok")) > experts:
        raise fields.refuse("num_experts_per_tok", top_k, f"at most the {experts} experts")
    if sparse == "all":
        return Routing(experts, top_k, fields.number("intermediate_size"), normalised=True)
    listed, step = fields.given.get("mlp_only_layers", []), fields.number("decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(index) is not int for index in listed):
        raise fields.refuse("mlp_only_layers", listed, "a list of integers")
    dense = tuple(index for index in range(layers) if index in listed or (index + 1) % step)
    width = fields.number("moe_intermediate_size")
    return Routing(experts, top_k, width, fields.flag("norm_topk_prob"), dense)


def _fields_with_defaults(source: Source) -> tuple[Fields, Architecture]:
    stored = Fields(source.config_path, source.config)
    architecture = ARCHITECTURES[stored.choice("model_type", tuple(ARCHITECTURES), None)]
    nulls = {key: None for key in _NULL_IS_NOT_THE_DEFAULT if key in source.config}
    return Fields(stored.path, architecture.defaults | nulls | stored.given), architecture


def read_config(source: Source) -> Config:
    fields, architecture = _fields_with_defaults(source)
    choice, number = fields.choice, fields.number
    classes = [f"{architecture.name}ForCausalLM"]
    choice("architectures", (classes,), classes)
    choice("hidden_act", ("silu",), "silu")
    choice("rope_interleaved", (False,), False)
    choice("per_layer_config", (None, {}), None)
    choice("num_kv_shared_layers", (0,), 0)
    choice("dual_chunk_attention_config", (None,), None)  # of Qwen's 1M models, in vLLM

    width, heads = number("hidden_size"), number("num_attention_heads")
    kv_heads, head_dim = number("num_key_value_heads", heads), number("head_dim", width // heads)
    if heads % kv_heads:
        wanted = f"a divisor of the {heads} attention heads"
        raise fields.refuse("num_key_value_heads", kv_heads, wanted)
    if head_dim % 2:
        raise fields.refuse("head_dim", head_dim, "even")
    rope_theta, rope_scaling, context = read_rope(fields)
    layers, sliding, sparse = number("num_hidden_layers"), architecture.sliding, architecture.sparse
    slides = "use_sliding_window" not in architecture.defaults or fields.flag("use_sliding_window")
    biases = {key: fields.flag(key) for key in architecture.bias_fields}
    return Config(
        vocabulary=number("vocab_size"),
        width=width,
        mlp_width=number("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        eps=number("rms_norm_eps", 1e-6, whole=False),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied=fields.flag("tie_word_embeddings"),
        attention_bias=biases.get("attention_bias", False),
        mlp_bias=biases.get("mlp_bias", False),
        causal=fields.flag("is_causal", True),
        cache_window=_read_cache_window(fields) if sliding == "caches" else None,
        model_type=fields.given["model_type"],
        windows=() if sliding == "caches" else _read_windows(fields, sliding, layers, slides),
        routing=None if sparse == "none" else _read_routing(fields, sparse, layers),
    )
