"""The benchmark's logic. Nothing here depends on how long anything takes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant._cli.benchmark import clock, command, record, reference, report
from jaxquant._cli.benchmark.cases import COPY, Case, Contestant, Problem, Setting, WrongResult
from jaxquant._cli.benchmark.clock import Activity, Batch, Timing, TraceError, Tracer
from jaxquant._cli.benchmark.jax_batches import one_after_another
from jaxquant._cli.benchmark.operands import Floats
from jaxquant._cli.benchmark.quantizers import Quantizer
from jaxquant._cli.benchmark.results import Failure, Row, Size, make_row
from jaxquant._cli.benchmark.runner import Runner
from jaxquant._cli.benchmark.suites import SUITES, cases_of

SEED = np.arange(4, dtype=np.uint32)


@pytest.mark.parametrize(
    ("spans", "busy"),
    [
        ([], 0),
        ([(10, 20), (50, 55)], 15),
        ([(15, 30), (10, 20)], 20),
        ([(10, 100), (20, 30), (40, 110)], 100),
    ],
)
def test_overlaps_count_once_and_gaps_not_at_all(spans, busy):
    assert clock.busy_ns(Activity(*span, "kernel") for span in spans) == busy


@pytest.mark.parametrize(("size", "calls"), [(8192, 32), (2**24, 12), (2**30, 2)])
def test_a_batch_rotates_through_more_than_the_cache(size, calls):
    assert clock.calls_per_batch(size) == calls


class FakeDevice:
    """Records kernels of given lengths, and loses the ends of its first `bad_traces` traces."""

    def __init__(self, bad_traces=0):
        self.now, self.trace, self.bad_traces = 0, [], bad_traces
        self.tracer = Tracer(self.record, lambda: self.launch("separator", 7))

    def launch(self, name, *lengths):
        for length in lengths:
            self.trace.append(Activity(self.now, self.now + length, name))
            self.now += length + 500

    def record(self, work):
        self.trace = []
        work()
        self.bad_traces -= 1
        return self.trace[::-1] if self.bad_traces < 0 else self.trace[:-3]


@pytest.mark.parametrize("bad_traces", [0, 1])
def test_each_batch_gets_the_median_of_its_own_activities(bad_traces):
    device = FakeDevice(bad_traces)
    lengths = iter([9000, 1000, 50000, 2000] * 2)
    batches = [
        Batch(lambda: device.launch("a", next(lengths)), calls=1),
        Batch(lambda: device.launch("b", 3000, 1000, 3000, 1000), calls=2),
        Batch(lambda: None, calls=2),
    ]
    assert clock.device_times(batches, device.tracer, rounds=3) == [
        Timing(2.0, 1, ("a",)),
        Timing(4.0, 2, ("b",)),
        Timing(0.0, 0, ()),
    ]


def test_a_trace_that_lost_activities_is_an_error():
    device = FakeDevice(bad_traces=2)
    with pytest.raises(TraceError, match="of 4 separators"):
        clock.device_times([Batch(lambda: device.launch("a", 5), 1)], device.tracer, rounds=3)
    with pytest.raises(TraceError, match="0 of 2"):
        clock.split_at_separators([], 1)


def test_a_jax_batch_returns_every_result():
    results = jax.jit(one_after_another(jnp.subtract))([(5, 1), (7, 2), (9, 3)])
    assert jax.device_get(results) == [4, 5, 6]


def case_of(size, peers=(), traffic=1.0):
    return Case("suite", (size,), "kind", Contestant("ours", None, None), peers, traffic)


def test_the_fastest_copy_counts_by_the_bytes_moved():
    copies = tuple(Contestant(COPY, None, None) for _ in range(3))
    case = case_of(1, peers=copies, traffic=0.75)
    outcomes = [Timing(10), Failure("refused", "no"), Timing(14), Timing(12)]
    row = make_row(case, dict(zip(case.contestants, outcomes, strict=True)))
    assert row.ratio(COPY) == pytest.approx(0.9)
    assert "90.0%" in next(report.row_lines(row))


def test_a_mean_is_geometric_and_counts_the_cases_that_it_lacks():
    outcomes = [Timing(4), Timing(1), Failure("wrong", "far off")]
    entries = [
        record.Entry.of(Row(case_of(size)._replace(suite="matmul"), Timing(1), {"peer": outcome}))
        for size, outcome in enumerate(outcomes)
    ]
    assert list(report.mean_lines(entries)) == [
        "matmul kind, against peer: mean 2.00x, worst 1.00x at matmul 1 kind; 2 of 3 cases"
    ]


def test_a_record_reads_back_as_it_was_written(tmp_path):
    cases = [case_of(size) for size in range(3)]
    outcomes = [
        (Timing(2.0, 1.0, ("kernel",)), Timing(3.0)),
        (Size(1.0), Size(2.0)),
        (Timing(1.0), Failure("refused", "no")),
    ]
    rows = [
        Row(case, a, {"peer": b}, (("used", 8.0),))
        for case, (a, b) in zip(cases, outcomes, strict=True)
    ]
    record.write(tmp_path / "run.json", {"finished": True}, rows)
    entries = [
        ("suite", (size,), "kind", row.ours, row.peers, {"peer": ratio}, {"used": 8.0})
        for size, (row, ratio) in enumerate(zip(rows, (1.5, 2.0, None), strict=True))
    ]
    assert record.read(tmp_path / "run.json") == ({"finished": True}, entries)


@pytest.mark.parametrize("suite", ["matmul", "cpu", "decoder"])
@pytest.mark.parametrize("stop", [RuntimeError, KeyboardInterrupt])
def test_a_runner_that_stops_loses_no_other_shape(suite, stop, monkeypatch, tmp_path):
    def rows(runner):
        for case in runner._cases:
            if case.shape == (1,):
                raise stop("out of memory")
            yield [Row(case, Timing(1.0), {})]

    monkeypatch.setattr("jaxquant._cli.benchmark.runner.Programs", lambda *_: None)
    monkeypatch.setattr(command._OWN_RUNNERS.get(suite, Runner), "rows", rows)
    cases = [case_of(size)._replace(suite=suite) for size in range(3)]
    with contextlib.suppress(KeyboardInterrupt):
        assert not command.run(Setting(False, False), cases, tmp_path / "run.json", "")
    header, entries = record.read(tmp_path / "run.json")
    rest = [Failure("failed", "RuntimeError: out of memory"), Timing(1.0)]
    assert [entry.ours for entry in entries] == [Timing(1.0), *(rest if header["finished"] else [])]
    assert header["finished"] == (stop is RuntimeError)


def test_a_peer_that_fails_is_shown_and_the_rest_are_timed():
    def refuse(x):
        raise ValueError("not\nthis shape")

    def error(out, x):
        return reference.floats_error(out, -x)

    problem = Problem((Floats((4, 8)),), jax.ShapeDtypeStruct((4, 8), "bfloat16"), error, 1.0)
    functions = {"ours": jnp.negative, "refuses": refuse, "off": jnp.abs, "nan": jnp.sqrt}
    ours, *peers = (Contestant(name, problem, function) for name, function in functions.items())
    case = Case("suite", (4, 8), "kind", ours, tuple(peers))
    ((row,),) = Runner(Setting(gpu=False, torch=False), [case]).rows()
    assert isinstance(row.ours, Timing)
    assert [outcome.status for outcome in row.peers.values()] == ["refused", "wrong", "wrong"]
    assert "    refuses: ValueError: not this shape" in report.row_lines(row)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_the_check_of_a_quantiser_sees_one_bad_code(dtype):
    quantizer = Quantizer("add-rms", "1x128", dtype)

    @jax.jit
    def errors(seed):
        recipes = quantizer.problem((4, 256)).operands
        operands = [recipe.make(seed + i) for i, recipe in enumerate(recipes)]
        codes, *rest = quantizer.xla(*operands)
        spoiled = codes.at[3, jnp.abs(codes[3].astype("float32")).argmax()].set(0)
        return [quantizer.error((each, *rest), *operands) for each in (codes, spoiled)]

    right, wrong = errors(SEED)
    assert right <= 1 < wrong


def test_the_gpu_suites_have_a_peer_and_a_name_for_every_case():
    pytest.importorskip("torch")
    cases = cases_of(SUITES, Setting(gpu=True, torch=True))
    assert len({case.name for case in cases}) == len(cases)
    assert all(case.peers or case.bounds for case in cases)


def test_one_run_has_every_gpu_suite_with_the_wall_clock_first(monkeypatch):
    monkeypatch.setattr(command, "_rows", lambda setting, suite, cases: cases)
    setting = Setting(gpu=True, torch=False)
    cases = cases_of(SUITES, setting)
    measured = list(command._measure(setting, cases))
    assert sorted(case.name for case in measured) == sorted(case.name for case in cases)
    order = list(dict.fromkeys(case.suite for case in measured))
    assert order == [
        "overhead",
        "transform",
        "decoder",
        "moe-decoder",
        "quantize",
        "matmul",
        "linear",
        "training",
    ]


def test_the_eager_cases_run_and_see_a_wrong_model(monkeypatch):
    pytest.importorskip("transformers")
    from jaxquant._cli.benchmark import eager_cases

    with jax.default_device(jax.devices("cpu")[0]):
        product, *models = eager_cases.cases(gpu=False)
        for case in (product, *models):
            assert case.ours.prepare().run() == []
    assert [case.variant for case in models] == ["fp8 layer", "fp8 llama"]

    def spoil(model, scheme):
        for parameter in model.parameters():
            parameter.zero_()

    monkeypatch.setattr("jaxquant.torch.quantize_model", spoil)
    for case in models:
        with pytest.raises(WrongResult):
            case.ours.prepare()
