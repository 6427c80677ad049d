"""The `jaxquant` command."""

import json
import os
import subprocess
import sys

import jax
import pytest

from jaxquant import _cli, _core
from jaxquant._cli.benchmark import command
from jaxquant._cli.benchmark.cases import Setting


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def test_info_runs_as_a_module_without_importing_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxquant", "info"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert _core.cpu_kernels() in run.stdout
    assert ("CPU-only" in run.stdout) == (_core.cuda_version is None)
    assert not any(line.endswith(" torch") for line in run.stderr.splitlines())


def test_info_shows_each_gpu_and_a_missing_plugin(monkeypatch, capsys):
    def plan(device, m, n, k, fp8, block_scaled):
        if block_scaled:
            raise ValueError("no such kernel")
        return f"plan for {m} rows"

    monkeypatch.setattr(_core, "cuda_version", "13.0")
    monkeypatch.setattr(_core, "cuda_devices", lambda: [("A GPU", 90, 132, "its kernels")])
    monkeypatch.setattr(_core, "cuda_matmul_plan", plan, raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert _cli.main(["info"]) == 0
    out = capsys.readouterr().out
    for text in ("CUDA 13.0", "A GPU, sm_90", "plan for 128 rows", "no such kernel", "jax[cuda13]"):
        assert text in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["inform"], "invalid choice"),
        (["info", "--json"], "unrecognized"),
        (["bench", "matmuls"], "choose from quantize, matmul, linear"),
        (["bench", "sweep"], "the sweep needs torch"),
        (["bench", "--seed", "first"], "invalid int value"),
        (["bench", "--json"], "expected one argument"),
        (["bench", "--json", "missing/out.json"], "cannot write missing/out.json"),
        (["bench", "--json", "."], "not a file"),
        (["bench", "linear", "--match", "int4"], "no case matches 'int4'"),
    ],
)
def test_bad_input_gets_one_line_and_no_work(arguments, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "find_setting", lambda: Setting(gpu=False, torch=False))
    assert _cli.main(arguments) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err
    assert err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_bench_refuses_a_gpu_that_the_build_cannot_use(monkeypatch, capsys):
    monkeypatch.setattr(_core, "cuda_version", None)
    monkeypatch.setattr(command, "find_setting", lambda: Setting(gpu=True, torch=False))
    assert _cli.main(["bench"]) == 2
    assert "CPU-only" in capsys.readouterr().err


def test_bench_prints_and_writes_the_chosen_cases(tmp_path, capsys):
    os.environ["OMP_WAIT_POLICY"] = "active"
    path = tmp_path / "out.json"
    name = "quantize 16x4096 plain 1x128 int8"
    assert _cli.main(["bench", "quantize", "--match", name, "--json", str(path)]) == 0
    assert name in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [path]

    document = json.loads(path.read_text())
    (case,) = document["cases"]
    ours, xla = case["jaxquant"], case["peers"]["XLA"]
    assert case["name"] == name
    assert xla["ratio"] == pytest.approx(xla["microseconds"] / ours["microseconds"])
    assert document["finished"]
    assert document["command"].endswith(f"jaxquant bench quantize --match '{name}' --json out.json")
    assert "OMP_WAIT_POLICY=active " in document["command"]
    assert document["device"]
    assert "jax" in document["versions"]
