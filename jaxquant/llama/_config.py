"""A Llama's dimensions, and the tensors that they call for."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._basics.types import Shape
from jaxquant.checkpoint._source import CheckpointError, Source

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
NORMS = ("input_layernorm", "post_attention_layernorm")
# The linear layers of each block. Those that share an input are together.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
PROJECTIONS = (QKV, OUT, GATE_UP, DOWN)


class RopeScaling(NamedTuple):
    """Llama 3's: slow frequencies are divided by `factor`, and fast ones are kept."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


class Config(NamedTuple):
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tied: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    causal: bool = True
    window: int | None = None  # how many tokens a cached step sees, its own included

    def linear_shapes(self) -> dict[str, Shape]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            **{name: (n, self.width) for name, n in zip(QKV, (q, kv, kv), strict=True)},
            **dict.fromkeys(OUT, (self.width, q)),
            **dict.fromkeys(GATE_UP, (self.mlp_width, self.width)),
            **dict.fromkeys(DOWN, (self.width, self.mlp_width)),
        }

    def block_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {f"{name}.weight": (self.width,) for name in NORMS}
        for name, shape in self.linear_shapes().items():
            shapes[f"{name}.weight"] = shape
            if self.mlp_bias if name.startswith("mlp") else self.attention_bias:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes


def block_prefix(index: int) -> str:
    return f"model.layers.{index}."


class _Fields:
    """An object in `config.json`. A field that is null counts as absent."""

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.path = path
        self.given = {key: value for key, value in fields.items() if value is not None}

    def refuse(self, key: str, value: Any, wanted: str) -> CheckpointError:
        found = "is missing" if value is None else f"is {json.dumps(value)}"
        return CheckpointError(self.path, f"{key} {found}, but must be {wanted}")

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any) -> Any:
        if (value := self.given.get(key, default)) not in allowed:
            raise self.refuse(key, value, " or ".join(map(json.dumps, allowed)))
        return value

    def number(self, key: str, default: Any = None, *, whole: bool = True) -> Any:
        value = self.given.get(key, default)
        if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
            raise self.refuse(key, value, f"a positive {'integer' if whole else 'number'}")
        return value


def _read_rope(fields: _Fields, context: int) -> tuple[float, RopeScaling | None]:
    key = "rope_scaling" if fields.given.get("rope_scaling") else "rope_parameters"
    section = fields.given.get(key) or {}
    if not isinstance(section, dict) or any(isinstance(each, dict) for each in section.values()):
        raise fields.refuse(key, section, "an object, the same for all layers")
    rope = _Fields(fields.path, section)
    rope.choice("partial_rotary_factor", (1,), fields.given.get("partial_rotary_factor", 1))
    theta = rope.number("rope_theta", fields.given.get("rope_theta", 10000), whole=False)
    if rope.choice("rope_type", ("default", "llama3"), section.get("type", "default")) == "default":
        return theta, None
    # In transformers this field, unlike the others, is overruled from the top level.
    *factors, trained = RopeScaling._fields
    scaling = RopeScaling._make(
        [
            *(rope.number(factor, whole=False) for factor in factors),
            fields.number(trained, rope.given.get(trained, context), whole=False),
        ]
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise rope.refuse("high_freq_factor", scaling.high_freq_factor, "above low_freq_factor")
    return theta, scaling


def _read_window(fields: _Fields) -> int | None:
    """In transformers a Llama's cache keeps to a window, though a whole pass does not."""
    keys = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    implied = next((kind for kind, key in keys.items() if key in fields.given), "full_attention")
    kinds = fields.given.get("layer_types") or [implied]
    for kind in ("full_attention", *keys):
        if isinstance(kinds, list) and all(each == kind for each in kinds):
            return fields.number(keys[kind]) if kind in keys else None
    raise fields.refuse("layer_types", kinds, "one kind of attention for all layers")


def read_config(source: Source) -> Config:
    fields = _Fields(source.config_path, source.config)
    choice, number = fields.choice, fields.number
    if (model_type := fields.given.get("model_type")) != "llama":
        raise fields.refuse("model_type", model_type, '"llama", the only architecture here')
    choice("architectures", (["LlamaForCausalLM"],), ["LlamaForCausalLM"])
    choice("hidden_act", ("silu",), "silu")
    choice("rope_interleaved", (False,), False)
    choice("per_layer_config", (None, {}), None)
    choice("num_kv_shared_layers", (0,), 0)

    width, heads = number("hidden_size"), number("num_attention_heads")
    kv_heads, head_dim = number("num_key_value_heads", heads), number("head_dim", width // heads)
    if heads % kv_heads:
        wanted = f"a divisor of the {heads} attention heads"
        raise fields.refuse("num_key_value_heads", kv_heads, wanted)
    if head_dim % 2:
        raise fields.refuse("head_dim", head_dim, "even")
    context = number("max_position_embeddings", 2048)
    rope_theta, rope_scaling = _read_rope(fields, context)
    return Config(
        vocabulary=number("vocab_size"),
        width=width,
        mlp_width=number("intermediate_size"),
        layers=number("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        eps=number("rms_norm_eps", 1e-6, whole=False),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied=choice("tie_word_embeddings", (True, False), False),
        attention_bias=choice("attention_bias", (True, False), False),
        mlp_bias=choice("mlp_bias", (True, False), False),
        causal=bool(choice("is_causal", (True, False), True)),
        window=_read_window(fields),
    )
