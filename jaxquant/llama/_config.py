"""A Llama's dimensions, and the tensors that they call for."""

import json
import math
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


def read_config(source: Source) -> Config:
    fields = source.config

    def refuse(key: str, value: Any, wanted: str) -> CheckpointError:
        found = "is missing" if value is None else f"is {json.dumps(value)}"
        return CheckpointError(source.config_path, f"{key} {found}, but must be {wanted}")

    def choice(key: str, allowed: tuple[Any, ...], default: Any, within: Any = fields) -> Any:
        value = default if within.get(key) is None else within[key]
        if value not in allowed:
            raise refuse(key, value, " or ".join(map(json.dumps, allowed)))
        return value

    def number(key: str, default: Any = None, within: Any = fields, whole: bool = True) -> Any:
        value = default if within.get(key) is None else within[key]
        if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
            raise refuse(key, value, f"a positive {'integer' if whole else 'number'}")
        return value

    if fields.get("model_type") != "llama":
        raise refuse("model_type", fields.get("model_type"), '"llama", the only architecture here')
    choice("architectures", (["LlamaForCausalLM"],), ["LlamaForCausalLM"])
    choice("hidden_act", ("silu",), "silu")
    choice("rope_interleaved", (False,), False)

    rope_key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.get(rope_key) or {}
    if not isinstance(rope, dict):
        raise refuse(rope_key, rope, "an object")
    choice("partial_rotary_factor", (1,), fields.get("partial_rotary_factor") or 1, rope)
    scaling = None
    if choice("rope_type", ("default", "llama3"), rope.get("type", "default"), rope) == "llama3":
        scaling = RopeScaling(*(number(key, None, rope, False) for key in RopeScaling._fields))
        if scaling.high_freq_factor <= scaling.low_freq_factor:
            raise refuse("high_freq_factor", scaling.high_freq_factor, "above low_freq_factor")

    width, heads = number("hidden_size"), number("num_attention_heads")
    kv_heads, head_dim = number("num_key_value_heads", heads), number("head_dim", width // heads)
    if heads % kv_heads:
        raise refuse("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
    if head_dim % 2:
        raise refuse("head_dim", head_dim, "even")
    theta = 10000 if fields.get("rope_theta") is None else fields["rope_theta"]
    return Config(
        vocabulary=number("vocab_size"),
        width=width,
        mlp_width=number("intermediate_size"),
        layers=number("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=number("max_position_embeddings", 2048),
        eps=number("rms_norm_eps", 1e-6, whole=False),
        rope_theta=number("rope_theta", theta, rope, whole=False),
        rope_scaling=scaling,
        tied=choice("tie_word_embeddings", (True, False), False),
        attention_bias=choice("attention_bias", (True, False), False),
        mlp_bias=choice("mlp_bias", (True, False), False),
    )
