"""`jaxquant convert` on other architectures than Llama, against transformers' own modules."""

import re

import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _cli, checkpoint

from support.architectures import CONFIGS, random_model
from support.checkpoints import QUERY, TOKENS, Tiny, tiny_llama
from support.checks import assert_same_bits
from support.processes import run_python

SMALL = {"vocab_size": 258, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each with the float layers in which it differs from a Llama.
OTHERS = {
    "opt": {**SMALL, "ffn_dim": 64, "word_embed_proj_dim": 16},  # outside the blocks
    "bert": {**SMALL, "intermediate_size": 64, "is_decoder": True},  # a tied head of another name
    "gpt_bigcode": SMALL,  # none, but it has GPT-2's names
    "qwen2_moe": {  # a gate for the shared expert
        **CONFIGS["qwen3_moe"],
        "num_hidden_layers": 1,
        "shared_expert_intermediate_size": 32,
    },
}
STAYS_FLOAT = re.compile(r"lm_head|project|cls\.|shared_expert_gate|vision")


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(source, *options, scheme="fp8", status=0):
        capsys.readouterr()
        command = ["convert", str(source), str(tmp_path / "out"), "--scheme", scheme, *options]
        assert _cli.main(command) == status
        assert (tmp_path / "out").exists() == (status == 0)
        return capsys.readouterr().err

    return convert


def assert_transformers_runs(folder, model, stays_float=STAYS_FLOAT):
    """Just the right layers are in 8 bits, and every weight is the float model's, rounded."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("compressed_tensors")
    loaded, notes = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    linear = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    in_8_bits = [name for name in linear if loaded.get_submodule(name).weight.element_size() == 1]
    assert in_8_bits == [name for name in linear if not stays_float.search(name)]
    with torch.no_grad():
        exact, found = (each(torch.tensor(TOKENS % 256)).logits for each in (model, loaded))
        assert (found - exact).norm() < 0.25 * exact.norm()
        for name, weight in model.named_parameters():  # the first call has dequantised them
            assert (loaded.get_parameter(name) - weight).norm() <= 2**-4 * weight.norm(), name


@pytest.mark.parametrize("architecture", [*sorted(CONFIGS.keys() - {"llama"}), *OTHERS])
def test_transformers_runs_each_architecture(architecture, convert, tmp_path):
    model = random_model(architecture, **OTHERS.get(architecture, {}))
    model.save_pretrained(tmp_path / "float")
    assert convert(tmp_path / "float") == ""
    assert_transformers_runs(tmp_path / "out", model)


@pytest.mark.parametrize("architecture", ["qwen3", "llava"])
def test_skip(architecture, convert, tmp_path, tiny_models):
    convert(tiny_models(architecture), "--skip", "*.down_proj", "--skip", "*.1.self_attn")
    skipped = re.compile(rf"{STAYS_FLOAT.pattern}|down_proj|1\.self_attn")
    assert_transformers_runs(tmp_path / "out", random_model(architecture), skipped)


def test_skip_may_name_a_tied_head(convert, tiny_models):
    assert convert(tiny_models("qwen2"), "--skip", "lm_head") == ""


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral"])
def test_fused_experts_are_written_one_by_one(architecture, convert, tmp_path):
    model = random_model(architecture)
    model.save_pretrained(tmp_path / "float", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in checkpoint.load(tmp_path / "float").tensors
    assert convert(tmp_path / "float") == ""
    assert_transformers_runs(tmp_path / "out", model)


def test_experts_that_are_stored_transposed(convert, tmp_path):
    experts, random = "model.layers.0.mlp.experts", np.random.default_rng(0)
    gate_up, down = (random.random(shape, np.float32) for shape in [(2, 16, 48), (2, 24, 16)])
    tensors = {f"{experts}.gate_up_proj": gate_up, f"{experts}.down_proj": down}
    err = convert(Tiny({}, tensors, {}).save(tmp_path / "float"))
    assert "transformers cannot run this checkpoint: it may read this model's experts only" in err
    loaded = checkpoint.load(tmp_path / "out").tensors
    for kind, kernel in {
        "gate": gate_up[1, :, :24],
        "up": gate_up[1, :, 24:],
        "down": down[1],
    }.items():
        expected = jq.quantize_weight(kernel, "fp8", contract_axes=0).values
        found = loaded[f"{experts}.1.{kind}_proj.weight"].values
        assert_same_bits(np.asarray(found), np.asarray(expected))


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("mixer.table.weight", (8, 8), "cannot be told for certain"),
        ("moe.input_linear.weight", (2, 8, 8), "holds experts in a layout that cannot be"),
    ],
)
def test_a_doubtful_tensor_is_named_with_its_remedy(name, shape, cause, convert, tmp_path):
    tiny = tiny_llama()
    tiny.tensors[f"model.layers.1.{name}"] = np.ones(shape, np.float32)
    err = convert(tiny.save(tmp_path / "float"), status=2)
    assert f"model.layers.1.{name} {cause}" in err
    convert(tmp_path / "float", "--skip", re.search("--skip '(.*)'", err)[1])
    assert checkpoint.load(tmp_path / "out").tensors[f"model.layers.1.{name}"].dtype == np.float32


def test_what_cannot_be_converted_gets_one_line(convert, tmp_path, tiny_models):
    random_model("gpt2", **SMALL).save_pretrained(tmp_path / "gpt2")
    for source, options, cause in [
        (tmp_path / "gpt2", [], "may belong to a Conv1D"),
        (tiny_llama(model_type="zamba2").save(tmp_path / "zamba"), [], "cannot be told from their"),
        (tiny_models("llama"), ["--skip", "mlp"], "--skip has 'mlp', which matches no path such"),
        (tiny_models("llama"), ["--skip", "*"], "has no linear layers that are left"),
        (tiny_models("llama"), ["--revision", "v2"], "revision 'v2' is for a model on the Hub"),
    ]:
        (line,) = convert(source, *options, status=2).splitlines()
        assert cause in line


def merged_qkv():
    tiny = tiny_llama()
    parts = [tiny.tensors.pop(f"model.layers.0.self_attn.{p}_proj.weight") for p in "qkv"]
    tiny.tensors = {name: tensor for name, tensor in tiny.tensors.items() if ".1." not in name}
    tiny.tensors["model.layers.0.self_attn.qkv_proj.weight"] = np.concatenate(parts)
    return tiny


@pytest.mark.parametrize(
    ("tiny", "options", "cause"),
    [
        (lambda: tiny_llama(intermediate_size=256), [], "k_proj is 64 wide"),
        (lambda: tiny_llama(head_dim=64), [], "gate_proj is 160 wide"),
        (merged_qkv, ["--skip", "*.mlp"], "qkv_proj is 64 wide"),
        (lambda: tiny_llama(head_dim=64), ["--skip", "*.mlp", "--skip", "*.v_proj"], "or none"),
        (lambda: tiny_llama(head_dim=64), ["--skip", "*.mlp"], None),
    ],
)
def test_a_warning_says_why_vllm_would_refuse(tiny, options, cause, convert, tmp_path):
    err = convert(tiny().save(tmp_path / "float"), *options, scheme="fp8-block")
    if cause is None:
        assert err == ""
    else:
        assert err.startswith("jaxquant: warning: vLLM cannot run this checkpoint: ")
        assert cause in err.splitlines()[0]


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_a_warning_says_that_transformers_lacks_such_experts(scheme, convert, tiny_models):
    assert "warning: transformers cannot run" in convert(tiny_models("mixtral"), scheme=scheme)


def test_every_file_but_the_weights_is_carried(convert, tmp_path):
    source = tiny_llama().save(tmp_path / "float", 2)
    carried = ["LICENSE", "modeling_x.py", "templates/tools.jinja", ".gitattributes", "args.bin"]
    weights = ["pytorch_model.bin", "pytorch_model.bin.index.json", "original/a.pth", "b.gguf"]
    for name in [*carried, *weights, ".git/HEAD"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "templates/circle").symlink_to(source)
    convert(source)
    out = tmp_path / "out"
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert found == {*carried, "config.json", "model.safetensors"}
    assert [(out / name).read_text() for name in carried] == carried


def test_nothing_is_asked_of_the_config_nor_of_masks(convert, tmp_path):
    tiny = tiny_llama()
    tiny.config = {"model_type": "new", "rope_scaling": {"rope_type": "new"}, "hidden_act": 7}
    tiny.tensors["lm_head.weight"] = tiny.tensors.pop("model.embed_tokens.weight")
    tiny.tensors["model.layers.0.self_attn.masked_bias"] = np.array(-np.inf, np.float16)
    convert(tiny.save(tmp_path / "float"))
    loaded = checkpoint.load(tmp_path / "out")
    assert loaded.config.pop("quantization_config")["ignore"] == ["lm_head"]
    assert loaded.config == tiny.config
    assert loaded.tensors["model.layers.0.self_attn.masked_bias"].shape == ()
    assert len(loaded.activations) == 14


def test_neither_torch_nor_transformers_is_needed(tmp_path):
    arguments = ["convert", str(tiny_llama().save(tmp_path / "a")), str(tmp_path / "b")]
    run_python(
        "import sys; sys.modules.update(torch=None, transformers=None, compressed_tensors=None)\n"
        f"from jaxquant import _cli; sys.exit(_cli.main({[*arguments, '--scheme=int8']}))"
    )
    assert isinstance(checkpoint.load(tmp_path / "b").tensors[f"{QUERY}.weight"], jq.Quantized)
