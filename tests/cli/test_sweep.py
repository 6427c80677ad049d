"""The sweep's shapes, checks and means. Nothing here depends on how long anything takes."""

import dataclasses
import json
import random
import statistics

import pytest

from jaxquant import _cli
from jaxquant._cli.benchmark import command, means, sweep_suite
from jaxquant._cli.benchmark.cases import Setting
from jaxquant._cli.benchmark.record import Entry
from jaxquant._cli.benchmark.runner import Runner
from jaxquant._cli.benchmark.sweep_shapes import BANDS, MODELS, TOY, Band

pytest.importorskip("torch")

CPU = Setting(gpu=False, torch=True)


def gpu_cases(**options):
    return list(sweep_suite.cases(Setting(gpu=True, torch=True, **options)))


def test_a_shard_has_its_share_of_each_layer():
    (llama,) = (model for model in MODELS if model.name == "Llama-3.1-70B")
    assert list(llama.layers().values()) == [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
    for model in MODELS:
        assert model.kv_heads % model.shards == 0
        assert not any(size % 128 for layer in model.layers().values() for size in layer)  # blocks


def test_every_layer_meets_every_band_at_an_m_that_the_seed_draws():
    cases, rows = gpu_cases(seed=1), {}
    for case in cases:
        rows.setdefault(case.variant, []).append(case.shape[0])
    assert len(rows) == len(MODELS) * (4 * 4 + 1)
    for drawn in rows.values():
        assert all(band.first <= m <= band.last for band, m in zip(BANDS, drawn, strict=True))
    names = [case.name for case in cases]
    assert names == [case.name for case in gpu_cases(seed=1)]
    assert names != [case.name for case in gpu_cases(seed=2)]


def test_m_is_log_uniform_and_reaches_both_ends():
    generator = random.Random(0)
    drawn = [Band(1, 15).draw(generator) for _ in range(4000)]
    assert set(drawn) == set(range(1, 16))
    assert sum(m < 4 for m in drawn) == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize("autotune", [False, True])
def test_only_the_mlps_run_under_jit(autotune):
    for case in gpu_cases(autotune=autotune):
        is_mlp = case.variant.endswith("gated")
        assert {each.route for each in case.contestants} == {"jax" if is_mlp else "torch"}
        assert not is_mlp or case.peers[0].tuned == autotune


def test_each_band_has_its_own_mean_and_worst_case():
    entries = [
        Entry("sweep", (m, 1, 1), f"model down {kind}", None, {}, {"bfloat16": ratio}, {})
        for kind in ("linear", "gated")
        for m, ratio in ((1, 4.0), (32, 1.0), (33, 0.5), (8192, None))
    ]
    found = means.sweep_means(entries, "linear")
    assert {label: (*mean[:2], mean.worst_case.shape[0]) for label, mean in found.items()} == {
        "1 to 32": (2.0, 1.0, 32),
        "33 to 128": (0.5, 0.5, 33),
        "all": (pytest.approx(2 ** (1 / 3)), 0.5, 33),
    }
    assert (found["all"].measured, found["all"].cases) == (3, 4)


@pytest.mark.slow
@pytest.mark.usefixtures("jax_on_the_cpu")
def test_the_command_times_every_kind_and_prints_its_means(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(command, "find_setting", lambda: CPU)
    monkeypatch.setattr(sweep_suite, "TOY", TOY._replace(activation="gelu_tanh"))
    path = tmp_path / "out.json"
    assert _cli.main(["bench", "sweep", "--seed", "7", "--autotune", "--json", str(path)]) == 0
    document, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert document["command"].endswith("bench sweep --seed 7 --autotune --json out.json")
    names = [case.name for case in sweep_suite.cases(CPU._replace(seed=7))]
    assert [case["name"] for case in document["cases"]] == names
    for kind, peer in sweep_suite.PEERS.items():
        cases = [case for case in document["cases"] if case["name"].endswith(kind)]
        ratios = [case["peers"][peer]["ratio"] for case in cases]
        assert f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" in printed


@pytest.mark.parametrize("kind", sweep_suite.PEERS)
@pytest.mark.parametrize("factor", [0.8, float("nan")])
@pytest.mark.usefixtures("jax_on_the_cpu")
def test_a_result_with_one_bad_row_is_not_timed(kind, factor):
    *_, case = (case for case in sweep_suite.cases(CPU) if case.variant.endswith(kind))

    def spoilt(*operands):
        out = case.ours.function(*operands)
        if kind == "gated":
            return out.at[-1].multiply(factor)
        out[-1] *= factor
        return out

    bad = case._replace(ours=dataclasses.replace(case.ours, function=spoilt), peers=())
    ((row,),) = Runner(CPU, [bad]).rows()
    assert row.ours.status == "wrong"
