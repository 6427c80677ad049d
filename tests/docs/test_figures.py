"""The docs' figures agree with the benchmark's files, and the tool that writes them works."""
# ruff: noqa: RUF001

import importlib
import random
import re
import sys
from pathlib import Path

import pytest

from jaxquant._cli.benchmark import machine, record
from jaxquant._cli.benchmark.cases import Setting
from jaxquant._cli.benchmark.clock import Timing
from jaxquant._cli.benchmark.results import Failure, Size, make_row
from jaxquant._cli.benchmark.suites import SUITES, cases_of

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "docs/results", ROOT / "docs/performance.md"

sys.path.append(str(ROOT / "scripts"))
from figures import pages  # noqa: E402


def test_the_docs_show_the_stored_results():
    """`python -m scripts.figures` brings them up to date."""
    records = pages.read_results(RESULTS)
    assert tuple(records) == pages.MACHINES
    for path in (PAGE, ROOT / "README.md"):
        text = path.read_text("utf-8")
        assert text == pages.filled(text, records)
    assert pages.chart_source(RESULTS).encode() in (ROOT / "docs/speed.png").read_bytes()


SUITES_OF = {
    "h200": SUITES,
    "h100": ["sweep"],
    "amx": ["cpu", "decoder"],
    "avx2": ["cpu", "decoder", "experts"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The suites' real cases, with random times. jaxquant takes 10 µs at 4096^3, and peers 15."""
    pytest.importorskip("torch")
    folder, uniform = tmp_path_factory.mktemp("results"), random.Random(0).uniform

    def outcome(case, contestant):
        ours = contestant is case.ours
        if case.shape == (4096, 4096, 4096):
            return Timing(10.0 if ours else 15.0)
        if case.suite == "sweep":
            return Timing(1.0 if ours else 0.5 if case.shape[1:] == (1280, 8192) else 2.0)
        return Timing(uniform(10, 15)) if case.shape else Size(7e3 if ours else 14e3)

    for name in pages.MACHINES:
        gpu = name.startswith("h")
        cases = cases_of(SUITES_OF[name], Setting(gpu, torch=True))
        rows = [make_row(c, {each: outcome(c, each) for each in c.contestants}) for c in cases]
        device = "NVIDIA H200" if gpu else machine.processor()
        header = {"command": "jaxquant bench", **machine.describe(device), "finished": True}
        record.write(folder / f"{name}.json", header, rows)
    return folder


def run_tool(monkeypatch, *arguments):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["figures", *map(str, arguments)])
    importlib.import_module("figures.__main__").main()


def test_the_tool_writes_the_tables_and_the_chart(results, tmp_path, monkeypatch):
    page, chart = tmp_path / "page.md", tmp_path / "chart.png"
    page.write_text(
        PAGE.read_text("utf-8") + "<!-- h200 headline -->\n<!-- end -->\nAfter.", "utf-8"
    )
    run_tool(monkeypatch, page, "--results", results, "--chart", chart)
    text = page.read_text("utf-8")
    assert f"| 4096×4096×4096 | 15.0 | {'1.50× | ' * 5}15.0 | 1.50× | 1.50× |" in text
    mean = f"{2 ** (38 / 40):.2f}×"  # of 39 layers at 2, and one at a half
    assert f"| all | {f'{mean} (0.50×) | ' * 4}2.00× (2.00×) |" in text
    assert f"| cases lost | {'5 of 200 | ' * 4}0 of 50 |" in text
    assert re.search(rf"included, against bfloat16 \| {mean} \| 0.50× at \d+×1280×8192 \|", text)
    assert "| memory of the linear layers | 14.0 GB | 7.00 GB (2.00×) | 7.00 GB (2.00×) |" in text
    assert text.endswith("|\n\n<!-- end -->\nAfter.")
    assert text == pages.filled(text, pages.read_results(results))
    assert pages.chart_source(results).encode() in chart.read_bytes()


@pytest.mark.parametrize("name", ["h200", "avx2"])
def test_every_case_is_on_the_page_and_so_is_its_failure(name, results):
    whole = pages.read_results(results)[name]
    sections = [
        pages.SECTIONS[s] for s in re.findall(rf"<!-- {name} (\S+)", PAGE.read_text("utf-8"))
    ]
    assert not any("wrong" in section(whole) for section in sections)
    for index, entry in enumerate(whole.entries):
        if (entry.suite == "sweep" and index % 31) or entry.variant.startswith("toy"):
            continue
        entries = list(whole.entries)
        entries[index] = entry._replace(
            ours=Failure("wrong", ""), ratios=dict.fromkeys(entry.peers)
        )
        spoilt = whole._replace(entries=entries)
        found = next((section for section in sections if "wrong" in section(spoilt)), None)
        assert found, entry
        sections.sort(key=lambda section: section is not found)  # it likely has the next one too


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        ("<!-- h200 run -->\nText.\n<!-- amx run -->\n<!-- end -->", ("", ""), "has no <!-- end"),
        ("<!-- h200 run -->\nText.", ("", ""), "has no <!-- end"),
        ("<!-- h200 speed -->\n<!-- end -->", ("", ""), "must name one of run"),
        ("<!-- h200 cpu -->\n<!-- end -->", ("", ""), "did not run the cpu suite"),
        ("", ('"finished": true', '"finished": false'), "left cases out"),
        ("", ("jaxquant bench", "jaxquant bench --match 16"), "left cases out"),
        ("", ('"cases"', "cases"), "h200.json is not from"),
    ],
)
def test_bad_input_changes_nothing(text, change, message, results, tmp_path, monkeypatch, capsys):
    page, chart = tmp_path / "page.md", tmp_path / "chart.png"
    page.write_text(text)
    (tmp_path / "h200.json").write_text((results / "h200.json").read_text().replace(*change))
    with pytest.raises(SystemExit, match="2"):
        run_tool(monkeypatch, page, "--results", tmp_path, "--chart", chart)
    assert message in capsys.readouterr().err
    assert page.read_text() == text
    assert not chart.exists()
