"""A run as a JSON file, written and read."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._basics.files import replacing
from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark.cases import OURS, case_name
from jaxquant._cli.benchmark.clock import Timing
from jaxquant._cli.benchmark.results import Failure, Outcome, Row, Size

_KERNEL_NAME_LENGTH = 100  # the names of template kernels run to thousands of characters


class Entry(NamedTuple):
    """A `Row` as it is stored, without the code of its case."""

    suite: str
    shape: Shape
    variant: str
    ours: Outcome
    peers: dict[str, Outcome]
    ratios: dict[str, float | None]
    facts: dict[str, float]

    @classmethod
    def of(cls, row: Row) -> "Entry":
        case, ratios = row.case, {peer: row.ratio(peer) for peer in row.peers}
        return cls(
            case.suite, case.shape, case.variant, row.ours, row.peers, ratios, dict(row.facts)
        )

    @property
    def name(self) -> str:
        return case_name(self.suite, self.shape, self.variant)


class Record(NamedTuple):
    header: dict[str, Any]  # the command, the machine, the versions, and whether the run finished
    entries: list[Entry]


def _outcome_fields(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Timing):
        outcome = outcome._replace(kernels=tuple(n[:_KERNEL_NAME_LENGTH] for n in outcome.kernels))
    return {"status": "ok", **outcome._asdict()}


def _row_fields(row: Row) -> dict[str, Any]:
    return {
        "name": row.case.name,
        "suite": row.case.suite,
        "shape": row.case.shape,
        "variant": row.case.variant,
        OURS: _outcome_fields(row.ours),
        "peers": {
            peer: {**_outcome_fields(outcome), "ratio": row.ratio(peer)}
            for peer, outcome in row.peers.items()
        },
        **dict(row.facts),
    }


def _a_line_for_each_item(value: Any) -> str:
    if not isinstance(value, list):
        return json.dumps(value)
    return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in value) + "\n]"


def write(path: Path, header: dict[str, Any], rows: Sequence[Row]) -> None:
    document = {**header, "cases": [_row_fields(row) for row in rows]}
    fields = (f'"{key}": {_a_line_for_each_item(value)}' for key, value in document.items())
    with replacing(path) as draft:
        draft.write_text("{\n" + ",\n".join(fields) + "\n}\n")


def _outcome(fields: dict[str, Any]) -> Outcome:
    if fields["status"] != "ok":
        return Failure(fields["status"], fields["reason"])
    if "megabytes" in fields:
        return Size(fields["megabytes"])
    return Timing(fields["microseconds"], fields["launches"], tuple(fields["kernels"]))


def _entry(case: dict[str, Any]) -> Entry:
    return Entry(
        case["suite"],
        tuple(case["shape"]),
        case["variant"],
        _outcome(case[OURS]),
        {peer: _outcome(fields) for peer, fields in case["peers"].items()},
        {peer: fields["ratio"] for peer, fields in case["peers"].items()},
        {name: fact for name, fact in case.items() if isinstance(fact, float)},
    )


def read(path: Path) -> Record:
    header = json.loads(path.read_text())
    cases = header.pop("cases")
    return Record(header, [_entry(case) for case in cases])
