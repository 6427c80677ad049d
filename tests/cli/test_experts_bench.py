"""The experts suite's routings, limit and checks. Nothing here depends on a time."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from jaxquant import _cli
from jaxquant._cli.benchmark import command, experts_stream, experts_suite, machine
from jaxquant._cli.benchmark.cases import COPY, LIMIT, Setting
from jaxquant._cli.benchmark.clock import Timing
from jaxquant._cli.benchmark.experts_shapes import QWEN3, TOY, route
from jaxquant._cli.benchmark.operands import SEED
from jaxquant._cli.benchmark.results import Failure, make_row
from jaxquant._cli.benchmark.runner import Runner

torch = pytest.importorskip("torch")

CPU = Setting(gpu=False, torch=True)


@pytest.fixture(scope="module")
def gpu_cases():
    return {case.name: case for case in experts_suite.cases(Setting(gpu=True, torch=True))}


def test_a_token_takes_different_experts_unless_one_gets_a_third():
    uniform, skewed = (route(QWEN3, 300, seed=1, skewed=each) for each in (False, True))
    assert {len(set(ids)) for ids in uniform} == {QWEN3.top_k}
    assert set(uniform.flat) == set(skewed.flat) == set(range(QWEN3.experts))
    assert np.sum(skewed == 0) == 800
    assert (uniform == route(QWEN3, 300, seed=1)).all()
    assert (uniform != route(QWEN3, 300, seed=2)).any()


@pytest.mark.parametrize(
    ("name", "microseconds"),
    [
        ("1x768x2048 Qwen3-30B-A3B layer fp8", 8.9),
        ("1024x768x2048 Qwen3-30B-A3B layer fp8-block", 142),
        ("8192x768x2048 Qwen3-30B-A3B jit fp8", 421),
        ("128x14336x4096 Mixtral-8x7B layer fp8", 331),
        ("16384x4096x14336 Mixtral-8x7B ragged fp8", 3929 / 3),
    ],
)
def test_the_limit_is_that_of_memory_or_of_the_tensor_cores(name, microseconds, gpu_cases):
    """At 4.26 TB/s and 1,469 TOP/s."""
    case = gpu_cases[f"experts {name}"]
    copy, cube = Timing(2**29 / 4.26e6), Timing(2 * 8192**3 / 1469e6)
    outcomes = {each: copy if each.name == COPY else cube for each in case.contestants}
    row = make_row(case, outcomes | {case.ours: Timing(2 * microseconds)})
    assert row.ratio(LIMIT) == pytest.approx(0.5, rel=0.01)
    refused = make_row(case, outcomes | {case.yardsticks[-1]: Failure("refused", "no")})
    assert refused.ratio(LIMIT) is None


def test_torch_takes_the_operands_of_its_grouped_products(gpu_cases):
    """Their shapes and strides, that is. One of the two has no CPU kernel."""

    def empty(spec):
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype.name), device="meta")

    for peer in gpu_cases["experts 8x1536x2048 Qwen3-30B-A3B ragged fp8"].peers:
        specs = [jax.eval_shape(operand.make, SEED) for operand in peer.problem.operands]
        out = peer.function(*peer.arrange(*jax.tree.map(empty, specs)))
        assert (out.shape, out.dtype) == ((8, 1536), torch.bfloat16)


@pytest.mark.usefixtures("jax_on_the_cpu")
def test_the_command_times_every_part(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(command, "find_setting", lambda: CPU)
    monkeypatch.setattr(experts_stream, "QWEN3", TOY)
    monkeypatch.setattr(experts_stream, "SCHEMES", {"int8": experts_stream.SCHEMES["int8"]})
    monkeypatch.setattr(experts_stream, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(machine, "bytes_past_caches", lambda: 2**20)
    assert _cli.main(["bench", "experts", "--json", str(tmp_path / "out.json")]) == 0
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    timed = {peer for case in cases for peer, time in case["peers"].items() if time["ratio"]}
    assert timed == {"read", LIMIT, "_grouped_mm", "ragged_dot"}
    assert "experts skewed fp8-block, against limit: mean" in capsys.readouterr().out


@pytest.mark.parametrize("part", ["layer", "ragged"])
@pytest.mark.usefixtures("jax_on_the_cpu")
def test_a_result_with_one_bad_row_is_not_timed(part):
    case = next(case for case in experts_suite.cases(CPU) if part in case.variant)

    def spoilt(*operands):
        out = case.ours.function(*operands)
        out[-1] *= 0.8
        return out

    bad = case._replace(ours=dataclasses.replace(case.ours, function=spoilt), peers=(), bounds=())
    ((row,),) = Runner(CPU, [bad]).rows()
    assert row.ours.status == "wrong"
