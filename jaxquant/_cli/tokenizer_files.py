"""Puts a tokenizer's files together as transformers does, since `tokenizer.json` is only a part."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant.checkpoint._source import CheckpointError, Source, read_json

DESCRIPTION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_DEFAULT_TOKENS = {
    "LlamaTokenizer": _LLAMA_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS
    | {"prefix_token": f"{_SPACE}<PRE>", "middle_token": f"{_SPACE}<MID>"}
    | {"suffix_token": f"{_SPACE}<SUF>", "eot_token": f"{_SPACE}<EOT>"},
    "GPT2Tokenizer": dict.fromkeys(_LLAMA_TOKENS, "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_BYTE_LEVEL_CLASSES = "GPT2Tokenizer", "Qwen2Tokenizer"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# New special tokens are numbered in this order, and those with other names come after.
_STANDARD_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class TokenizerFiles(NamedTuple):
    description: dict[str, Any]  # in the format of `tokenizer.json`
    settings: dict[str, Any]
    special_tokens: dict[str, str]  # by name, as a chat template sees them


def _read_description(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    model = stored.get("model")
    if not (isinstance(model, dict) and isinstance(model.get("vocab"), dict | list)):
        raise CheckpointError(path, "not a tokenizer (it has no model with a vocab)")
    return {"added_tokens": []} | stored | {"truncation": None, "padding": None}


def _added_token(token: Any, *, special: bool) -> dict[str, Any]:
    """All the fields of a token, which a file gives as its text or as some of them."""
    given = token if isinstance(token, dict) else {"content": token}
    if not isinstance(given.get("content"), str):
        raise TypeError(f"{json.dumps(token)} is not a token")
    special = special or bool(given.get("special"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {flag: bool(given.get(flag, default)) for flag, default in flags.items()}
    return {"content": given["content"], **flags, "special": special}


def _named_tokens(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(_STANDARD_TOKENS)
    named |= {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {
        name: _added_token(token, special=True)
        for name, token in named.items()
        if isinstance(token, str | dict)
    }


def _special_tokens(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield from _named_tokens(settings).values()
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    if isinstance(listed, list):
        yield from (_added_token(token, special=True) for token in listed)


def _numbered_tokens(source: Source, settings: dict[str, Any], stored: list[Any]) -> list[Any]:
    """The added tokens that the files give an id, in its order."""
    if "added_tokens_decoder" in settings:
        by_id = {int(index): token for index, token in settings["added_tokens_decoder"].items()}
    else:
        special = {token["content"] for token in _special_tokens(settings)}
        older = source.optional_json("added_tokens.json")
        by_id = {i: {"content": text, "special": text in special} for text, i in older.items()}
        by_id |= {token["id"]: token for token in stored}
    return [_added_token(by_id[index], special=False) for index in sorted(by_id)]


def _add_tokens(description: dict[str, Any], numbered: list[Any], special: Iterator[Any]) -> None:
    """A token that the vocabulary lacks takes the next free id, whatever its file says."""
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pieces, each with its score
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token for token in description["added_tokens"]}
    ids = vocabulary | {text: token["id"] for text, token in added.items()}
    free = max([len(vocabulary), *(token["id"] + 1 for token in added.values())])
    added |= {token["content"]: token for token in numbered}
    for token in special:
        added.setdefault(token["content"], token)
    added.pop("", None)
    new = (text for text in added if text not in ids)
    ids |= {text: index for index, text in enumerate(new, free)}
    description["added_tokens"] = [token | {"id": ids[text]} for text, token in added.items()]


def _sentencepiece_steps(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:  # "always" puts a space after each added token too
        scheme = "always" if settings.get("legacy") and kind == "LlamaTokenizer" else "first"
    decoders: list[Any] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return {
        "model": {"fuse_unk": True, "byte_fallback": True},
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _byte_level_steps(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": kind == "GPT2Tokenizer"}
    step["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    steps: dict[str, Any] = {"model": {}, "pre_tokenizer": step, "decoder": step}
    if kind == "Qwen2Tokenizer":
        words: dict[str, Any] = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}}
        words |= {"behavior": "Isolated", "invert": False}
        steps["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [words, step]}
        steps["normalizer"] = {"type": "NFC"}
    return steps


def _with_steps_of(kind: str, settings: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """These classes take only the vocabulary, the merges and the post-processor from the file."""
    byte_level = '"ByteLevel"' in json.dumps([stored.get("pre_tokenizer"), stored.get("decoder")])
    # A class that does not suit the vocabulary, as in DeepSeek's Llamas, would drop every space.
    suits = "merges" in stored["model"] and byte_level == (kind in _BYTE_LEVEL_CLASSES)
    if kind not in _DEFAULT_TOKENS or not suits:
        return stored
    steps = (_byte_level_steps if byte_level else _sentencepiece_steps)(kind, settings)
    steps["model"] |= {"type": "BPE", **{key: stored["model"][key] for key in ("vocab", "merges")}}
    return stored | {"normalizer": None, "added_tokens": []} | steps


def _starting_with(text: str, description: dict[str, Any]) -> dict[str, Any]:
    """A post-processor that puts this added token first."""
    ids = [token["id"] for token in description["added_tokens"] if token["content"] == text]
    start = {"SpecialToken": {"id": text, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {text: {"id": text, "ids": ids, "tokens": [text]}},
    }


def _tokenizer_class(source: Source, settings: dict[str, Any]) -> str:
    """For some architectures, transformers does not trust the class that the files name."""
    model_type = source.config.get("model_type")
    named = settings.get("tokenizer_class") or source.config.get("tokenizer_class")
    if model_type in ("mistral", "mixtral"):
        return "TokenizersBackend"
    if model_type == "qwen2" or (model_type in ("qwen3", "qwen3_moe") and not named):
        return "Qwen2Tokenizer"
    return str(named).removesuffix("Fast")


def read_tokenizer_files(source: Source) -> TokenizerFiles:
    stored = _read_description(source.file(DESCRIPTION))
    settings = source.optional_json(SETTINGS)
    if "added_tokens_decoder" not in settings:
        settings |= source.optional_json("special_tokens_map.json")
    kind = _tokenizer_class(source, settings)
    settings = _DEFAULT_TOKENS.get(kind, {}) | settings
    description = _with_steps_of(kind, settings, stored)
    try:
        numbered = _numbered_tokens(source, settings, stored["added_tokens"])
        _add_tokens(description, numbered, _special_tokens(settings))
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"the tokenizer's files list their added tokens in an unknown form ({error})"
        raise CheckpointError(source.name, cause) from error
    named = {name: token["content"] for name, token in _named_tokens(settings).items()}
    if kind == "CodeLlamaTokenizer" and named.get("bos_token"):
        description["post_processor"] = _starting_with(named["bos_token"], description)
    return TokenizerFiles(description, settings, named)
