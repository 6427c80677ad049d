"""What vLLM and transformers need of a checkpoint that we write: its `ignore`, and its shapes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Shape

OF_IMAGES_OR_SOUND = (
    "vision|visual|image|video|audio|speech|acoustic|semantic|codec|vqmodel|vit_|projector"
    "|connector|qformer|resampler|multi_?modal|sam_model"
)
_EMBEDDING = re.compile(
    r"(^|\.)(embed_(tokens|in|positions)|(word|position|token_type)_embeddings|w[tp]e|shared)$"
)
# A tied head is in no file, so its name cannot be read from one.
_HEADS = (
    r"re:(.*\.)?(\w*lm_head(\..*)?|\w*predictions\.decoder|embed_out|output_projection|lm_loss"
    r"|pred_layer\.proj|vocab_projector)$"
)
_IGNORED_IN = {
    "modernbert": "decoder",
    "modernbert-decoder": "decoder",
    "neomme": "unembedding_projection",
    "ultrabert": "head.decoder",
    "whisper": "proj_out",
    "phimoe": r"re:.*\.router$",
}

# vLLM multiplies by each of these sets as one matrix, in this order.
_MERGED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_READS_SEPARATE_EXPERTS = ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_5_moe")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")


class Conversion(NamedTuple):
    """What is written. Layers go by their names, with their shapes."""

    scheme: str
    model_type: str
    quantized: dict[str, Shape]
    floats: dict[str, Shape]
    splits_experts: bool


def _pattern_for(layer: str, quantized_tails: set[str]) -> str | None:
    """Matches the end of a float layer's name, and as little of it as no 8-bit layer shares."""
    if re.search(OF_IMAGES_OR_SOUND, layer):
        return f"re:.*({OF_IMAGES_OR_SOUND})"
    tail = next((tail for tail in _tails(layer) if tail not in quantized_tails), None)
    return tail and rf"re:(.*\.)?{re.escape(tail)}$"


def _tails(layer: str) -> list[str]:
    parts = layer.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def ignore_list(result: Conversion) -> list[str]:
    """Every linear layer that is not in `ignore` is taken to be in 8 bits.

    Readers match it against the names of their own modules. Unless the layers lie where Llama's
    do, those may have another prefix than the file's, so patterns go beside the names.
    """
    _, model_type, quantized, floats, _ = result
    layers = [layer for layer in floats if not _EMBEDDING.search(layer)]
    ignore: list[str | None] = ["lm_head", *layers, _IGNORED_IN.get(model_type)]
    stacks = [layer.rpartition(".")[0] for layer in layers if len(floats[layer]) > 2]
    ignore += [rf"re:(.*\.)?{re.escape(module.removeprefix('model.'))}(\.|$)" for module in stacks]
    is_like_llama = all(layer.startswith("model.layers.") for layer in quantized)
    if not is_like_llama or any(re.search(OF_IMAGES_OR_SOUND, layer) for layer in layers):
        tails = {tail for layer in quantized for tail in _tails(layer)}
        ignore += [_HEADS, *(_pattern_for(layer, tails) for layer in layers)]
    return [target for target in dict.fromkeys(ignore) if target]


def _odd_part_of_qkv(result: Conversion, layer: str) -> int | None:
    """The width of Q or K in a merged layer, if that is no multiple of a block."""
    out = layer.removesuffix("qkv_proj") + "o_proj"
    if not (shape := result.quantized.get(out) or result.floats.get(out)):
        return None
    q = shape[1]
    return next((n for n in (q, (result.quantized[layer][0] - q) // 2) if n % BLOCK), None)


def _vllm_objections(result: Conversion) -> Iterator[str]:
    in_blocks = result.scheme == "fp8-block"
    for layer, (width, _) in result.quantized.items():
        parent, _, kind = layer.rpartition(".")
        for kinds in (kinds for kinds in _MERGED if kind in kinds):
            if any(f"{parent}.{other}" in result.floats for other in kinds):
                yield f"it needs {', '.join(kinds)} of {parent} all in 8 bits, or none"
            if in_blocks and kind != kinds[-1] and width % BLOCK:
                yield f"{layer} is {width} wide, and blocks need a multiple of {BLOCK} there"
        if in_blocks and kind == "gate_up_proj" and (gate := width // 2) % BLOCK:
            yield f"the gate in {layer} is {gate} wide, and blocks need a multiple of {BLOCK} there"
        if in_blocks and kind == "qkv_proj" and (odd := _odd_part_of_qkv(result, layer)):
            yield f"Q or K in {layer} is {odd} wide, and blocks need a multiple of {BLOCK} there"


def _transformers_objections(result: Conversion) -> Iterator[str]:
    experts = [layer for layer in (*result.quantized, *result.floats) if _EXPERT.match(layer)]
    if experts and not result.model_type.startswith("llama4"):  # whose experts become `Linear`s
        if result.splits_experts and not result.model_type.startswith(_READS_SEPARATE_EXPERTS):
            yield "it may read this model's experts only fused, and leave these random"
        if result.scheme == "int8":
            yield "it cannot read the experts of an int8 checkpoint, and reads fp8 ones"
        sides = (max(result.quantized.get(layer, [0])) for layer in experts)
        if result.scheme == "fp8-block" and max(sides) > BLOCK:
            yield "it cannot read experts in blocks, and reads fp8 ones"
    for layer, (_, inputs) in result.quantized.items():
        if result.scheme == "fp8-block" and inputs % BLOCK:
            yield f"{layer} has {inputs} inputs, and blocks need a multiple of {BLOCK}"


def objections(result: Conversion) -> Iterator[str]:
    """The first of each reader that cannot run the checkpoint."""
    for reader, find in (("vLLM", _vllm_objections), ("transformers", _transformers_objections)):
        if reason := next(find(result), None):
            yield f"{reader} cannot run this checkpoint: {reason}"
