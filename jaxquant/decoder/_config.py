"""A decoder's dimensions, and the tensors that they call for."""

from typing import NamedTuple

from jaxquant._basics.types import Array, Shape
from jaxquant.decoder import _rope
from jaxquant.decoder._architectures import ARCHITECTURES, Architecture

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
NORMS = ("input_layernorm", "post_attention_layernorm")
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
# The linear layers of each block. Those that share an input are together.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
PROJECTIONS = (QKV, OUT, GATE_UP, DOWN)

RopeScaling = _rope.Llama3Scaling  # its name in pickles


class Routing(NamedTuple):
    experts: int
    top_k: int
    expert_width: int
    normalised: bool  # the weights of a token's experts sum to 1
    dense_blocks: tuple[int, ...] = ()  # these have a plain MLP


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
    rope_scaling: _rope.Scaling | None = None
    tied: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    causal: bool = True
    cache_window: int | None = None  # how many tokens a cached step sees, its own included
    model_type: str = "llama"
    windows: tuple[int | None, ...] = ()  # the same for each block, if prompts keep to them too
    routing: Routing | None = None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.model_type]

    def is_sparse(self, block: int) -> bool:
        return self.routing is not None and block not in self.routing.dense_blocks

    def rotation_at(self, positions: Array) -> _rope.Rotation:
        return _rope.rotation(self.head_dim, self.rope_theta, self.rope_scaling, positions)

    def linear_shapes(self) -> dict[str, Shape]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            **{name: (n, self.width) for name, n in zip(QKV, (q, kv, kv), strict=True)},
            **dict.fromkeys(OUT, (self.width, q)),
            **dict.fromkeys(GATE_UP, (self.mlp_width, self.width)),
            **dict.fromkeys(DOWN, (self.width, self.mlp_width)),
        }

    def block_shapes(self, block: int) -> dict[str, Shape]:
        """Of all its tensors but the experts and their router."""
        shapes: dict[str, Shape] = {f"{name}.weight": (self.width,) for name in NORMS}
        if self.architecture.head_norms:
            shapes |= {f"{name}.weight": (self.head_dim,) for name in HEAD_NORMS}
        for name, shape in self.linear_shapes().items():
            if (in_mlp := name.startswith("mlp")) and self.is_sparse(block):
                continue
            shapes[f"{name}.weight"] = shape
            has_bias = self.mlp_bias if in_mlp else self.attention_bias
            if has_bias or (name in QKV and self.architecture.qkv_bias):
                shapes[f"{name}.bias"] = shape[:1]
        return shapes


def block_prefix(index: int) -> str:
    return f"model.layers.{index}."
