"""`jaxquant generate`, `convert` and `compare`, on tiny checkpoints."""

import contextlib
import http.server
import io
import json
import os
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from jaxquant import _cli, checkpoint
from jaxquant._cli import compare, convert
from jaxquant._cli.tokenizer import Tokenizer
from jaxquant.checkpoint import _writer
from jaxquant.checkpoint._source import Source
from jaxquant.decoder._generation import Sampling, choose

from support import checkpoints
from support.checkpoints import CONTEXT, QUERY, TOKENS, group, log_softmax, mean_kl, tiny_llama
from support.checks import assert_same_bits

GROUPS = {
    "int8": group("int", "channel", "token"),
    "fp8": group("float", "channel", "token"),
    "fp8-block": group("float", "block", "group"),
}


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    """Works in a folder that holds a float `model`."""
    monkeypatch.chdir(tmp_path)
    return checkpoints.add_tokenizer(tiny_llama().save(tmp_path / "model", 2))


@pytest.fixture
def run(tokenizer, capsys):
    def run(command, status=0):
        capsys.readouterr()
        assert _cli.main(command.split()) == status
        return capsys.readouterr()

    return run


def test_generate_is_greedy_under_the_chat_template(run, tokenizer):
    command = "generate model --prompt hi --max-tokens 20"
    result = json.loads(run(f"{command} --logprobs 3 --json").out)
    assert tokenizer.decode(result["prompt_ids"], skip_special_tokens=False) == "<s>[hi]\n>"
    ids = [token["id"] for token in result["tokens"]]
    expected = log_softmax(tiny_llama().logits(np.array([result["prompt_ids"] + ids]))[0, -21:-1])
    assert ids == expected.argmax(-1).tolist()
    for token, row in zip(result["tokens"], expected, strict=True):
        found = [each["logprob"] for each in token["top"]]
        np.testing.assert_allclose(found, np.sort(row)[:-4:-1], atol=0.02)
    assert result["finish"] == "max-tokens"
    assert result["tokens_per_second"] > 0

    out, err = run(command)
    assert out == result["text"] + "\n"
    assert "tokens a second" in err
    assert len(run(f"{command} --logprobs 3").out.removeprefix(out).splitlines()) == 1 + 20

    with open("model/generation_config.json", "w") as file:
        json.dump({"eos_token_id": [ids[0]]}, file)
    stopped = json.loads(run(f"{command} --json").out)
    assert (stopped["finish"], stopped["text"], len(stopped["tokens"])) == ("stop", "", 1)


def test_sampling_repeats_with_its_seed(run):
    def draw(options):
        result = json.loads(run(f"generate model --prompt hi --max-tokens 6 --json {options}").out)
        return result["seed"], [token["id"] for token in result["tokens"]]

    seed, ids = draw("--temperature 2")
    assert draw(f"--temperature 2 --seed {seed}") == (seed, ids)
    assert draw("--temperature 2 --seed 1")[1] != draw("--temperature 2 --seed 2")[1]
    assert draw("--temperature 0 --seed 1") == draw("")
    assert draw("--top-p 1e-6")[1] == draw("--temperature 1e-30")[1] == draw("")[1]


@pytest.mark.parametrize(
    ("temperature", "top_p", "chances"),
    [(1, None, [1, 4, 2, 3]), (0.5, None, [1, 16, 4, 9]), (1, 0.65, [0, 4, 0, 3])],
)
def test_tokens_are_drawn_by_their_chances(temperature, top_p, chances):
    logits = np.log(np.tile([0.1, 0.4, 0.2, 0.3], (10**4, 1)))
    choices = choose(logits, 0, Sampling(jax.random.key(0), temperature, top_p), 0)
    shares = np.bincount(choices.tokens[:, 0], minlength=4) / len(logits)
    np.testing.assert_allclose(shares, np.divide(chances, sum(chances)), rtol=0.15)
    np.testing.assert_allclose(choices.logprobs, logits[0][choices.tokens], rtol=1e-5)


def test_generate_stops_at_the_end_of_the_context(run):
    result = json.loads(run(f"generate model --raw --json --scheme int8 --prompt {'a' * 94}").out)
    assert result["prompt_ids"][0] == 256
    assert result["finish"] == "context"
    assert len(result["prompt_ids"] + result["tokens"]) == CONTEXT


def test_text_streams_in_whole_characters_and_a_template_may_have_crlf(tokenizer, tmp_path):
    (tmp_path / "model/chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ eos_token }}")
    ours = Tokenizer(Source("model"), 258)
    assert tokenizer.decode(ours.encode_chat(""), skip_special_tokens=False) == "a\n</s>"
    tokens = ours.encode("né", add_special_tokens=False)
    assert list(map(ours.stream(ours.encode("a")), tokens)) == ["n", "", "é"]


def test_text_streams_past_a_stray_byte(tmp_path):
    """With byte fallback, one stray byte turns the whole run of bytes before it to U+FFFD."""
    library = pytest.importorskip("tokenizers")
    vocabulary = {"<0x0A>": 0, "<0xC3>": 1, "<0xA9>": 2, "a": 3}
    bytewise = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
    bytewise.decoder = library.decoders.ByteFallback()
    bytewise.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    step = Tokenizer(Source(tmp_path), 4).stream([1, 2] * 8 + [0])
    assert list(map(step, [0, 1, 3, 1, 2])) == ["\n", "", "\ufffda", "", "é"]


def test_a_stored_truncation_is_ignored(tokenizer, tmp_path):
    description = json.loads((tmp_path / "model/tokenizer.json").read_text())
    description["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(description))
    assert len(Tokenizer(Source("model"), 258).encode("abcd")) == 5


@pytest.mark.parametrize("scheme", GROUPS)
def test_convert_writes_the_layout_that_it_always_has(scheme, run, monkeypatch, tmp_path):
    monkeypatch.setattr(_writer, "SHARD_BYTES", 150_000)
    run(f"convert model new/out --scheme {scheme}")
    out = tmp_path / "new/out"
    expected = tiny_llama().quantize("_proj", GROUPS[scheme])
    spec = {
        role: {key: value for key, value in GROUPS[scheme][role].items() if value is not None}
        for role in ("weights", "input_activations")
    }
    spec["weights"]["dynamic"] = False
    assert json.loads((out / "config.json").read_text()) == expected.config | {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "int-quantized" if scheme == "int8" else "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **spec}},
            "ignore": ["lm_head"],
        }
    }
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == expected.tensors.keys()
    assert len(set(index["weight_map"].values())) > 1
    loaded = checkpoint.load(out).tensors
    for layer, (weight, _, _) in expected.layers.items():
        assert_same_bits(np.asarray(loaded[f"{layer}.weight"].values), weight.values)
        assert_same_bits(np.asarray(loaded[f"{layer}.weight"].scale), weight.scale)
    assert (out / "tokenizer.json").read_bytes() == (tmp_path / "model/tokenizer.json").read_bytes()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("scheme", GROUPS)
def test_transformers_runs_what_convert_writes(scheme, run, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    torch = pytest.importorskip("torch")
    tiny = tiny_llama(head_dim=64, intermediate_size=256)
    tiny.save(tmp_path / "even")
    run(f"convert even out --scheme {scheme}")
    model, notes = transformers.LlamaForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(notes.values())
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)).logits
    exact = tiny.logits(TOKENS)
    ours = tiny.quantize("_proj", GROUPS[scheme]).logits(TOKENS)
    assert mean_kl(exact, logits) == pytest.approx(mean_kl(exact, ours), rel=0.25)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_convert_leaves_nothing(number, status, tokenizer, monkeypatch, tmp_path):
    def layers(reader, choice, scheme):
        yield from ((name, np.zeros(9)) for name in "abc")
        (draft,) = tmp_path.glob("new/.out.partial-*")
        assert (draft / ".shard-1").exists()
        assert not (draft / "config.json").exists()
        signal.raise_signal(number)

    monkeypatch.setattr(_writer, "SHARD_BYTES", 1)
    monkeypatch.setattr(convert, "_layers", layers)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit) as caught:
            sys.exit(_cli.main(["convert", "model", "new/out", "--scheme", "int8"]))
    finally:
        signal.signal(signal.SIGINT, before)
    assert caught.value.code == status
    assert os.listdir() == ["model"]


def test_convert_refuses_a_weight_that_is_not_finite(run, tmp_path):
    tiny = tiny_llama()
    tiny.tensors[f"{QUERY}.weight"][3, 3] = np.nan
    tiny.save(tmp_path / "bad")
    assert f"{QUERY}.weight holds a NaN" in run("convert bad new/deep/out --scheme int8", 2).err
    assert sorted(os.listdir()) == ["bad", "model"]


def test_compare_measures_each_scheme(run, tokenizer, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(compare, "WINDOW", 16)
    tiny = tiny_llama()
    tiny.tensors["model.layers.1.mlp.up_proj.weight"][:, 0] = 30  # crushes the other columns
    tiny.tensors["model.layers.1.post_attention_layernorm.weight"][0] = 0
    tiny.save(tmp_path / "model", 2)
    text = "One line,\nand a second one."
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    lines = run("compare model --text text --plot plot.png").out.splitlines()

    ids = np.array([tokenizer.encode(text).ids])
    assert f"on {ids.size} tokens" in lines[0]

    def logits():
        return np.concatenate([tiny.logits(ids[:, :16]), tiny.logits(ids[:, 16:-1])], 1)[0]

    exact = logits()
    found = tiny.quantize("_proj", GROUPS["int8"]) and logits()
    rows = {line.split()[0]: line.replace("MB", "").split()[1:] for line in lines[3:7]}
    assert list(rows) == ["float32", *GROUPS]
    for name, each in (("float32", exact), ("int8", found)):
        _, perplexity, kl = map(float, rows[name])
        surprise = -log_softmax(each)[np.arange(len(each)), ids[0, 1:]].mean()
        assert perplexity == pytest.approx(np.exp(surprise), rel=0.02)
        assert kl == pytest.approx(mean_kl(exact, each), rel=0.1)
    size = sum(array.nbytes for array in tiny.tensors.values()) / 1e6
    assert rows["int8"][0] == f"{size:.1f}"
    assert lines[lines.index("int8") + 1].split()[0] == "model.layers.1.mlp.up_proj"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("architecture", "skipped", "kept"),
    [
        ("qwen3", "*.down_proj", "0.mlp.up_proj"),
        ("mixtral", "*.0.*.w2", "1.block_sparse_moe.experts"),
    ],
)
def test_compare_skips_what_convert_does(
    architecture, skipped, kept, run, tiny_models, monkeypatch
):
    monkeypatch.setattr(compare, "_WORST_LAYERS", 99)
    source, options = tiny_models(architecture), f"--scheme int8 --skip {skipped}"
    run(f"convert {source} out {options}")
    command = f"compare {source} --text model/config.json --max-tokens 16 {options} --against out"
    lines = [line.split() for line in run(command).out.splitlines() if line]
    rows = {name: figures for name, *figures in lines if figures}
    assert rows["out"] == rows["int8"] != rows["float32"]
    assert f"model.layers.{kept}" in rows
    assert not [name for name in rows if name.endswith(("down_proj", "0.block_sparse_moe.experts"))]


def test_compare_refuses_a_checkpoint_of_another_model(run, tmp_path):
    tiny_llama(num_hidden_layers=1).save(tmp_path / "other")
    err = run("compare model --text model/config.json --against other", 2).err
    assert "other: is of another model: its layers is 1, not 2" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate model", "required: --prompt"),
        ("generate ./absent --prompt a", "./absent: no such folder"),
        ("generate model --prompt a --max-tokens 0", "whole number from 1"),
        ("generate model --prompt a --logprobs 259", "only 258 tokens"),
        ("generate model --prompt a --scheme int4", "invalid choice"),
        ("generate model --prompt a --temperature -1", "--temperature: must be"),
        ("generate model --prompt a --top-p 0", "--top-p: must be"),
        ("generate model --prompt a --seed -1", "--seed: must be"),
        ("compare model --text model/config.json --skip absent", "matches no path"),
        ("compare model --text model/config.json --against ./absent", "no such folder"),
        ("generate model --prompt \udcff", "not UTF-8"),
        (f"generate model --prompt {'a' * 99}", "config.json: the context is 96 tokens"),
        ("convert model model --scheme int8", "model: already exists"),
        ("convert model model/config.json --scheme int8", "already exists"),
        ("convert model model/config.json/out --scheme int8", "cannot be written"),
        ("compare model --text model/config.json --max-tokens 1", "--max-tokens: must be at"),
        ("convert model/0.safetensors new/deep/out --scheme int8", "is a file"),
        (f"convert model new/{'a' * 300}/out --scheme int8", "cannot be written"),
        ("compare model --text absent", "absent: No such file"),
        ("compare model --text model/0.safetensors", "0.safetensors: not UTF-8"),
        (f"compare model --text {os.devnull}", "it takes at least 2"),
        ("compare model --text model/config.json --plot out.txt", "must end in .png"),
        ("compare model --text model/config.json --plot absent/out.png", "cannot write"),
    ],
    ids=lambda text: ascii(text[:48]),
)
def test_bad_input_gets_one_line_and_changes_nothing(command, message, run, tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    out, err = run(command, status=2)
    assert out == ""
    assert message in err
    assert err.count("\n") == 1
    assert contents() == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "command",
    [
        "generate model --prompt a --max-tokens 1",
        "generate model --prompt a --max-tokens 1 --json",
        "convert model out --scheme int8",
        "compare model --text model/config.json",
        "info",
        "--help",
    ],
)
def test_a_full_disk_gets_one_line(command, run):
    # Closing the file is Python's last flush, which must not fail either.
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        err = run(command, status=2).err
    assert err == "jaxquant: cannot write the output: No space left on device\n"


def test_compare_reads_only_the_start_of_a_long_text(run, tmp_path):
    (tmp_path / "long").write_bytes(b"some words " * 10**4 + b"\xff")
    out = run("compare model --text long --max-tokens 8 --scheme int8").out
    assert out.startswith("model, on the first 8 tokens of long")


def test_a_model_that_sees_ahead_is_converted_but_not_compared(run, tmp_path):
    tiny_llama(is_causal=False).save(tmp_path / "model", 2)
    run("convert model out --scheme int8")
    assert "is_causal is false" in run("compare model --text model/config.json", 2).err


def test_a_broken_chat_template_is_named(run, tmp_path):
    checkpoints.add_tokenizer(tmp_path / "model", "{{ raise_exception('no users') }}")
    err = run("generate model --prompt a", status=2).err
    assert "tokenizer_config.json: the chat template failed (no users)" in err


def test_a_hub_that_does_not_answer_has_its_own_status(tmp_path):
    """`scripts/demo` goes by it."""
    pytest.importorskip("huggingface_hub")

    class HangsUp(http.server.BaseHTTPRequestHandler):
        def handle(self):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), HangsUp) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, "-m", "jaxquant", "generate", "owner/model", "--prompt", "a"],
            env={**os.environ, **hub, "no_proxy": "*"},
            capture_output=True,
            text=True,
            check=False,
        )
        server.shutdown()
    assert result.returncode == 3
    assert result.stderr.splitlines()[-1].startswith("jaxquant: owner/model: is not a folder, and")
    assert "Traceback" not in result.stderr


def test_a_nan_outside_the_projections_is_refused(run, tmp_path):
    tiny = tiny_llama()
    tiny.tensors["model.norm.weight"][3] = np.nan
    tiny.save(tmp_path / "model", 2)
    assert "model.norm.weight holds a NaN" in run("convert model out --scheme int8", 2).err
    out, err = run("compare model --text model/config.json --max-tokens 8 --scheme int8", 2)
    assert "nan" not in out
    assert "model: the model's logits are not finite" in err


def test_convert_keeps_the_mode_of_an_empty_folder(run, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    run("convert model out --scheme int8")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_convert_drops_byte_order_marks(encoding, run, tmp_path):
    texts = {"chat_template.jinja": "é", "tokenizer_config.json": "{}"}
    for name, text in texts.items():
        (tmp_path / "model" / name).write_bytes(text.encode(encoding))
    run("convert model out --scheme int8")
    assert {name: (tmp_path / "out" / name).read_bytes().decode() for name in texts} == texts


def test_special_tokens_may_be_in_their_own_file(tokenizer, tmp_path):
    settings = {"chat_template": "{{ bos_token }}a", "bos_token": None}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "model/special_tokens_map.json").write_text('{"bos_token": {"content": "<s>"}}')
    ids = Tokenizer(Source("model"), 258).encode_chat("")
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<s>a"


def test_a_list_of_templates_needs_a_default(run, tmp_path):
    settings = {"chat_template": [{"name": "rag", "template": "a"}]}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    assert 'no chat template is named "default"' in run("generate model --prompt a", 2).err


def test_generate_escapes_what_the_output_cannot_encode(tokenizer, monkeypatch):
    monkeypatch.setattr(Tokenizer, "stream", lambda self, prompt: lambda token: "é")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert _cli.main(["generate", "model", "--prompt", "hi", "--max-tokens", "1"]) == 0
    assert written.getvalue() == b"\\xe9\n"


def test_a_template_may_mark_the_assistants_text(tokenizer, tmp_path):
    template = "a{% generation %}\n{{ messages[0].content }}{% endgeneration %}c"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    assert tokenizer.decode(Tokenizer(Source("model"), 258).encode_chat("b")) == "abc"


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "config.json", "1.safetensors", "model.safetensors.index.json"]
)
def test_convert_names_a_dangling_link_in_the_source(name, run, tmp_path):
    (tmp_path / "model" / name).unlink()
    (tmp_path / "model" / name).symlink_to("absent")
    assert run("convert model out --scheme int8", 2).err.startswith(f"jaxquant: model/{name}: ")
    assert os.listdir() == ["model"]
