"""Tells from a checkpoint's names and shapes which of its tensors are linear layers to quantise.

A file does not say what kind of module a matrix belongs to. These names were checked against the
modules of transformers 5's text models, and a name that is not among them is never guessed at.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxquant._basics.types import FLOATS
from jaxquant._cli.arguments import UsageError
from jaxquant._models.conversion import skipped_paths
from jaxquant.checkpoint._other_readers import OF_IMAGES_OR_SOUND
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._shards import Entry
from jaxquant.checkpoint._source import CheckpointError

_IN_A_BLOCK = re.compile(r"\b\d+(\..+)")
_STAYS_FLOAT = re.compile(
    r"""\.(
        gate | \w*router | shared_expert_gate
        | shared_head | eh_proj  # the head that predicts a second token
        | \w*emb(ed)?(ding)?s?(_\w+)? | relative_attention_bias | \w*norm
    )(\.|$)""",
    re.VERBOSE,
)
_LINEAR = re.compile(
    r"""(^|\.)(
        \w+_proj(_\w+)? | proj(_\w+)? | project_[qkv] | linear(_?\w+)? | \w+_linear
        | [qkvo] | \w+_lin | lin\d | [qkv]_head | qkv | to_(q|k|v|kv|out)
        | (query|key|value)(_global|_key|_key_value)? | \w2\w_query | receptance
        | W(qkv|[qkvio]) | w(qkv|[qkvio]) | wi_\d | w[qo]_[ab] | w_?\d | w_out
        | dense(\d|_h_to_4h|_4h_to_h)? | fc(\d+|_in|_out) | layer_\d | c_attn | c_fc
        | ffn(\.\d|_output)? | intermediate | output | attention_out | output_gate
        | conv_(kernel|out)_layer | [fio]gate_preact | per_layer_(input_gate|projection)
        | (correction|prediction)_coefs
    )$""",
    re.VERBOSE,
)
_OF_EXPERTS = re.compile(r"experts|moe\.|(input|output)_linear")

# GPT-2's names. Its own layers are `Conv1D`s, which hold `[in, out]`; in these models they are not.
_GPT2_NAMES = ("c_attn", "c_fc", "c_proj")
_LINEAR_UNDER_GPT2_NAMES = ("gpt_bigcode", "gpt_neo", "starcoder2")
# transformers renames, splits or shares these models' layers as it loads them.
_UNLIKE_THEIR_FILES = (
    "axk2", "deepseek_v4", "gte", "hrm_text", "ibert", "jina_embeddings_v3", "minimax_m3_vl",
    "molmo2", "nomic_bert", "qianfan_ocr", "zamba", "zamba2",
)  # fmt: skip


class Choice(NamedTuple):
    """Names of tensors."""

    quantized: list[str]  # matrices, and stacks of fused experts
    floats: list[str]  # the other tensors that may be linear layers or experts


def path_of(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight")


def _is_wanted(path: str) -> bool:
    block = _IN_A_BLOCK.search(path)
    return bool(block and not _STAYS_FLOAT.search(block[1])) and not re.search(
        OF_IMAGES_OR_SOUND, path
    )


def _check_is_linear(entry: Entry, model_type: object) -> None:
    path = path_of(entry.name)
    pattern = re.sub(r"\b\d+\b", "*", path)
    remedy = f"--skip '{pattern}' leaves it in float"
    if len(entry.shape) != 2 or path == entry.name:
        raise entry.error(f"holds experts in a layout that cannot be converted; {remedy}")
    if path.endswith(_GPT2_NAMES) and model_type not in _LINEAR_UNDER_GPT2_NAMES:
        raise entry.error("may belong to a Conv1D, as in GPT-2, which compressed-tensors lacks")
    if not _LINEAR.search(path):
        raise entry.error(f"cannot be told for certain to be a linear layer's; {remedy}")


def choose_layers(reader: Reader, skip: Sequence[str]) -> Choice:
    if (model_type := reader.config.get("model_type")) in _UNLIKE_THEIR_FILES:
        cause = f"the linear layers of {model_type} models cannot be told from their files"
        raise CheckpointError(reader.source_name, cause)
    try:
        # A tied head is in no file, but naming it is no mistake.
        skipped = skipped_paths(skip, ["lm_head", *map(path_of, reader.entries)])
    except ValueError as error:
        raise UsageError(f"--{error}") from error
    of_experts = set()
    for experts in reader.experts.values():
        of_experts.update(experts.names)
        if not skipped.isdisjoint(paths := [*map(path_of, experts.names)]):
            skipped.update(paths)  # no reader runs a layer whose experts are only partly in 8 bits
    choice = Choice([], [])
    for name, entry in reader.entries.items():
        path = path_of(name)
        is_matrix = len(entry.shape) == 2 and path != name
        may_be_experts = len(entry.shape) >= 2 and _OF_EXPERTS.search(path) and "bias" not in path
        if entry.dtype not in FLOATS or not (is_matrix or may_be_experts):
            continue
        if path in skipped or not _is_wanted(path):
            choice.floats.append(name)
            continue
        if name not in of_experts:
            _check_is_linear(entry, model_type)
        choice.quantized.append(name)
    if not choice.quantized:
        raise CheckpointError(reader.source_name, "has no linear layers that are left to quantise")
    return choice
