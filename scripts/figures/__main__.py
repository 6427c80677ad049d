"""Run as `python -m scripts.figures`, in the source folder."""

import argparse
from pathlib import Path

from jaxquant._basics.files import replacing
from jaxquant._cli.benchmark.results import Failure

from . import chart, pages

_DOCS = Path(__file__).parents[2] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.figures",
        description="Rewrites the marked tables of the pages, and draws the chart.",
    )
    add = parser.add_argument
    marked = [_DOCS / "performance.md", _DOCS.parent / "README.md"]
    add("pages", nargs="*", type=Path, default=marked, help="default: performance.md, README.md")
    add("--results", type=Path, default=_DOCS / "results", help="default: docs/results")
    add("--chart", type=Path, default=_DOCS / "speed.png", help="default: docs/speed.png")
    arguments = parser.parse_args()

    try:
        records = pages.read_results(arguments.results)
        if not records:
            raise ValueError(f"{arguments.results} has no results of {', '.join(pages.MACHINES)}")
        texts = {path: pages.filled(path.read_text("utf-8"), records) for path in arguments.pages}
        if pages.GPU in records:
            chart.draw(records[pages.GPU], arguments.chart, pages.chart_source(arguments.results))
        for path, text in texts.items():
            with replacing(path) as draft:
                draft.write_text(text, "utf-8")
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")
    for machine in pages.MACHINES:
        print(f"{machine}: {'written' if machine in records else 'no results, so left as it was'}")
    for machine, record in records.items():
        for entry in record.entries:
            if isinstance(entry.ours, Failure):
                print(f"{machine}: no time for", entry.suite, entry.shape, entry.variant)


if __name__ == "__main__":
    main()
