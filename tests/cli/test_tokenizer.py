"""The commands' token ids are transformers', whichever files describe the tokenizer."""

import json
from pathlib import Path

import pytest

from jaxquant._cli.tokenizer import Tokenizer
from jaxquant.checkpoint import CheckpointError, _source

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

PROSE = (Path(__file__).parent.parent / "data/prose.txt").read_text()
TEMPLATE = "{{ bos_token }}<|user|>\n{{ messages[0].content }}{{ eos_token }}the {{ tool_token }}a"
TEXTS = [
    "the day",
    " the  day ",
    "<s>the</s>a <unk> é😀\n",
    "a <new> the<tool>a<old>",
    "a  12\n\n3",
]


def trained(pre_tokenizer, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, show_progress=False, **options)
    tokenizer.train_from_iterator([PROSE, "a   \n\n\n" * 9], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def sentencepiece():
    """As in Llama 2's file, a normaliser puts a space before each stretch of text."""
    special, steps = ["<unk>", "<s>", "</s>"], tokenizers.normalizers
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = trained(tokenizers.pre_tokenizers.Metaspace(), special_tokens=special + single_bytes)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(*pieces, byte_fallback=True))
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return tokenizer


def byte_level():
    """As in SmolLM2's file, digits are split off first."""
    steps = tokenizers.pre_tokenizers
    to_bytes = steps.ByteLevel(add_prefix_space=False)
    pieces = trained(to_bytes, initial_alphabet=to_bytes.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(*pieces))
    tokenizer.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), to_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def write(folder, make, settings, **other_files):
    make().save(str(folder / "tokenizer.json"))
    files = {"config": {"model_type": "llama"}, **other_files}
    files["tokenizer_config"] = {"chat_template": TEMPLATE, **settings}
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return Tokenizer(_source.Source(folder), 1000)


LLAMA, GPT2 = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "GPT2Tokenizer"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
ADDED = {
    "added_tokens_decoder": {
        "2": {"content": "</s>", "special": True, "rstrip": True},
        "700": {"content": "<new>", "lstrip": True},
        "600": {"content": "<|user|>", "special": True},
    }
}
OLDER = {
    "added_tokens": {"<old>": 501, "<new>": 500},
    "special_tokens_map": {
        "eos_token": {"content": "<tool>", "lstrip": True},
        "additional_special_tokens": ["<|user|>"],
    },
}
CASES = {
    "llama": (sentencepiece, LLAMA, {}),
    "not-legacy": (sentencepiece, LLAMA | {"legacy": False}, {}),
    "legacy": (sentencepiece, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, {}),
    "null": (sentencepiece, LLAMA | dict.fromkeys(["legacy", "add_prefix_space", "bos_token"]), {}),
    "no-prefix": (sentencepiece, LLAMA | {"legacy": True, "add_prefix_space": False}, {}),
    "bos-eos": (sentencepiece, LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}),
    "class-in-config": (sentencepiece, {}, {"config": {"model_type": "llama", **LLAMA}}),
    "no-class": (sentencepiece, {"legacy": False}, {}),
    "added": (sentencepiece, LLAMA | ADDED, OLDER),
    "added-plain": (sentencepiece, PLAIN | ADDED | {"legacy": False}, {}),
    "older-files": (sentencepiece, LLAMA, OLDER),
    "named": (sentencepiece, LLAMA | {"tool_token": "<tool>", "pad_token": "<new>"}, {}),
    "extra": (sentencepiece, LLAMA | {"extra_special_tokens": {"tool_token": "<tool>"}}, {}),
    "split": (sentencepiece, LLAMA | ADDED | {"split_special_tokens": True}, {}),
    "code-llama": (sentencepiece, {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True}, {}),
    "plain": (byte_level, PLAIN | {"add_bos_token": True, "add_prefix_space": True}, {}),
    "listed": (byte_level, PLAIN | {"additional_special_tokens": ["<tool>", "<new>"]}, {}),
    "qwen2": (byte_level, PLAIN, {"config": {"model_type": "qwen2"}}),
    "qwen3": (
        byte_level,
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"config": {"model_type": "qwen3"}},
    ),
    "qwen3-plain": (byte_level, PLAIN, {"config": {"model_type": "qwen3_moe"}}),
    "mistral": (sentencepiece, LLAMA | {"legacy": False}, {"config": {"model_type": "mistral"}}),
    "mixtral": (sentencepiece, LLAMA | {"legacy": False}, {"config": {"model_type": "mixtral"}}),
    "gpt2": (byte_level, GPT2, {}),
    "gpt2-prefix": (byte_level, GPT2 | {"add_prefix_space": True}, OLDER),
}


@pytest.mark.parametrize("name", CASES)
def test_ids_are_those_of_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    make, settings, other_files = CASES[name]
    ours = write(tmp_path, make, settings, **other_files)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), text
        chat = theirs.apply_chat_template([{"role": "user", "content": text}])
        assert ours.encode_chat(text) == chat["input_ids"], text
    assert ours.stop_tokens() == {theirs.eos_token_id} - {None}
    ids = ours.encode(TEXTS[1], add_special_tokens=False)
    assert "".join(map(ours.stream([]), ids)) == theirs.decode(ids)


def test_a_class_that_does_not_suit_the_vocabulary_is_passed_over(tmp_path):
    assert write(tmp_path, byte_level, LLAMA).encode(PROSE) == byte_level().encode(PROSE).ids


@pytest.mark.parametrize("added", [[], {"a": {"content": "a"}}, {"7": 7}, {"7": {}}], ids=str)
def test_bad_added_tokens_are_refused(added, tmp_path):
    with pytest.raises(CheckpointError, match="added tokens in an unknown form"):
        write(tmp_path, byte_level, {"added_tokens_decoder": added})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("make", [sentencepiece, byte_level])
def test_the_start_of_a_text_has_the_ids_of_the_whole(make, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(_source, "_FIRST_PREFIX_BYTES", 5)
    tokenizer, path = write(tmp_path, make, {}), tmp_path / "text"
    path.write_bytes((f"é😀\r\n{PROSE}" * 9).encode(encoding))
    whole = tokenizer.encode(_source.read_text(path))
    for count in (1, 64, 1000, len(whole), len(whole) + 1):
        assert tokenizer.encode_start(_source.read_prefixes(path), count) == whole[:count]
