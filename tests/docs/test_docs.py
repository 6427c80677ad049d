"""Runs what the docs show: every fenced block of every page, and the examples folder."""

import ast
import importlib.util
import inspect
import itertools
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import jaxquant as jq
from jaxquant import _cli, vllm_ops
from jaxquant._cli.benchmark import command as bench
from jaxquant._cli.benchmark.cases import Setting

from support.processes import run_python

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for p in ("*.md", "docs/**/*.md") for path in ROOT.glob(p)
)

SHELLS = ("sh", "console")
LANGUAGES = ("python", *SHELLS, "text", "", "cpp", "toml")
PUBLIC = {name: getattr(module, name) for module in (jq, vllm_ops) for name in module.__all__}
CALL = re.compile(r"\s*(\w+)\(((?:[^()]|\(\))*)\),?\s*")
MODELS = ("SOURCE", "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder goes before the Hub


class Block(NamedTuple):
    language: str
    text: str
    follows_a_block: bool  # with no prose between them


def blocks_of(page):
    text, blocks, end = (ROOT / page).read_text("utf-8"), [], 0
    for match in re.finditer(r"(?ms)^( *)(```+|~~~+)([^\n]*)\n(.*?)^ *\2$", text):
        indent, _, language, body = match.groups()
        adjacent = bool(blocks) and not text[end : match.start()].strip()
        blocks.append(Block(language.strip(), re.sub(f"(?m)^{indent}", "", body), adjacent))
        end = match.end()
    assert len(re.findall(r"(?m)^[ >]*(```|~~~)", text)) == 2 * len(blocks), f"a fence of {page}"
    return blocks


def signatures_in(block):
    """The names and parameters, if the block only lists public functions."""
    bare = re.sub(r"#.*", "", block.text)
    calls = CALL.findall(bare)
    is_listing = not CALL.sub("", bare) and all(name in PUBLIC for name, _ in calls)
    return calls if is_listing else []


def shell_lines(block):
    if block.language == "python":
        return []
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    elif block.language != "sh":
        lines = [line for line in lines if re.match(r"(\w+=\S+ )*jaxquant [a-z]", line)]
    return [shlex.split(line, comments=True) for line in lines]


def commands_in(blocks):
    """The arguments of each `jaxquant` command."""
    for words in itertools.chain.from_iterable(map(shell_lines, blocks)):
        program, *arguments = [*itertools.dropwhile(lambda word: "=" in word, words)] or [""]
        if Path(program).name == "jaxquant":
            yield arguments


def skip_unless_importable(program):
    for node in ast.walk(ast.parse(program)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", ""), *(alias.name for alias in node.names)):
                for package in {"torch", "flax", "orbax"} & set(name.split(".")):
                    if importlib.util.find_spec(package) is None:
                        pytest.skip(f"{package} is not installed")


def add_tiny_models(folder):
    from support import checkpoints

    pytest.importorskip("matplotlib")
    for name in MODELS:
        (folder / name).parent.mkdir(exist_ok=True)
        checkpoints.add_tokenizer(checkpoints.tiny_llama(num_hidden_layers=1).save(folder / name))
    shutil.copytree(ROOT / "tests/data", folder / "tests/data")
    shutil.copy(ROOT / "tests/data/prose.txt", folder / "FILE")


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tmp_path, monkeypatch):
    """Its commands, and then its Python as one program. A benchmark only chooses its cases."""
    blocks = blocks_of(page)
    commands = list(commands_in(blocks))
    program = "\n".join(b.text for b in blocks if b.language == "python" and not signatures_in(b))
    skip_unless_importable(program)
    if any("bench" in arguments for arguments in commands):
        pytest.importorskip("torch")
    if any(name in arguments for arguments in commands for name in MODELS):
        add_tiny_models(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(bench, "run", lambda setting, chosen, *_: bool(chosen))
    monkeypatch.setattr(bench, "find_setting", lambda: Setting(gpu=False, torch=True))
    (tmp_path / "docs/results").mkdir(parents=True)

    for arguments in commands:
        assert _cli.main(arguments) == 0, arguments
    printed = run_python(program, JAX_NUM_CPU_DEVICES="4") if program else ""
    for code, output in itertools.pairwise(blocks):
        if code.language == "python" and output.follows_a_block and output.language in ("text", ""):
            assert output.text.strip() in printed


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_in_a_block_that_is_not_run(page):
    for block in blocks_of(page):
        assert block.language in LANGUAGES
        if block.language not in ("python", *SHELLS):
            assert not re.search(r"(?m)^(import|from) \w|\bjq\.\w+\(", block.text)
        for word in itertools.chain.from_iterable(shell_lines(block)):
            if re.fullmatch(r"(scripts|examples|\.ci)/[\w./-]+", word):
                assert (ROOT / word).exists()


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


def test_listed_signatures_are_the_real_ones():
    listed = [call for page in PAGES for block in blocks_of(page) for call in signatures_in(block)]
    assert {"linear", "cutlass_scaled_mm"} <= dict(listed).keys()
    for name, parameters in listed:
        shown = eval(f"(lambda {parameters}: None)")
        assert plain_signature(shown) == plain_signature(PUBLIC[name]), name


def test_listed_torch_schemas_are_the_real_ones():
    torch = pytest.importorskip("torch")
    import jaxquant.torch  # noqa: F401

    text = "".join(block.text for page in PAGES for block in blocks_of(page))
    listed = re.findall(r"(?m)^(\w+)(\(Tensor.*\))$", text)
    assert listed
    for name, parameters in listed:
        schema = str(getattr(torch.ops.jaxquant, name).default._schema)
        assert re.sub(r"\(\w!\)", "!", schema) == f"jaxquant::{name}{parameters} -> ()"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^ *```.*?^ *```", "", (ROOT / page).read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def check_linear_layer(lines):
    errors = {line.split()[0]: float(line.split()[1].rstrip("%")) for line in lines[2:]}
    assert 0 < errors["bfloat16"] < errors["int8"] < errors["fp8"] < 5


def check_tensor_parallel_mlp(lines):
    devices, difference, *sent = lines
    assert devices == "8 x cpu"
    assert float(re.search(r"([\d.]+)%", difference)[1]) < 100 * 2**-7  # one step of bfloat16
    assert sent == ["all-reduce of s32[1,16,1]", "all-reduce of f32[16,512]"]


def check_expert_parallel_layer(lines):
    differences = [float(found) for found in re.findall(r"([\d.]+)%", "".join(lines))]
    assert lines[0] == "8 x cpu"
    assert len(differences) == 2
    assert max(differences) < 100 * 2**-7  # one step of bfloat16
    sent = [line.split() for line in lines if line.startswith(" ")]
    assert [name for name, *_ in sent] == ["all-reduce", "all-gather", "reduce-scatter"]
    assert all(array.endswith(("[32,256]", "[4,256]")) for *_, array in sent)  # only tokens


def check_rollout_refresh(lines):
    first, last = (float(line.split()[-1]) for line in lines[-2:])
    assert first < 0.1
    assert last > 0.9


def check_train_transformer(lines):
    losses = {line.split()[0]: float(line.split()[1]) for line in lines}
    exact = losses.pop("float")
    assert exact < 3.3  # chance is 5.5
    assert len(losses) == 3
    assert all(0 < abs(loss / exact - 1) < 0.01 for loss in losses.values())


ARGUMENTS = {"train_transformer": ["--steps", "70"]}
CHECKS = {
    "train_transformer": check_train_transformer,
    "rollout_refresh": check_rollout_refresh,
    "linear_layer": check_linear_layer,
    "tensor_parallel_mlp": check_tensor_parallel_mlp,
    "expert_parallel_layer": check_expert_parallel_layer,
}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_an_example_prints_what_it_should(name):
    script = f"import runpy, sys; sys.argv[1:] = {ARGUMENTS.get(name, [])}; "
    script += f"runpy.run_path({str(ROOT / 'examples' / f'{name}.py')!r}, run_name='__main__')"
    CHECKS[name](run_python(script, JAX_PLATFORMS="cpu").splitlines())
