"""Fills the marked sections of a page, each from one machine's results.

A section lies between `<!-- MACHINE SECTION -->` and `<!-- end -->`, each on a line of its own.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from jaxquant._cli.benchmark import record
from jaxquant._cli.benchmark.record import Record

from .tables import SECTIONS

GPU = "h200"  # the source of the README's headline and chart
MACHINES = GPU, "h100", "amx", "avx2"

_END = "<!-- end -->"
_SECTION = re.compile(
    rf"^(<!-- ({'|'.join(MACHINES)}) (\S+) -->)\n.*?(^<!--[^\n]*|\Z)", re.MULTILINE | re.DOTALL
)


def read_results(folder: Path) -> dict[str, Record]:
    """Of the machines that have a file there."""
    records = {}
    for machine in MACHINES:
        if (path := folder / f"{machine}.json").exists():
            try:
                records[machine] = record.read(path)
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(f"{path} is not from `jaxquant bench` ({error!r})") from error
            header = records[machine].header
            if not header["finished"] or "--match" in header["command"]:
                raise ValueError(f"{path} is from a run that left cases out")
    return records


def chart_source(folder: Path) -> str:
    name = f"{GPU}.json"
    return f"{name}, SHA-256 {hashlib.sha256((folder / name).read_bytes()).hexdigest()}"


def filled(page: str, records: Mapping[str, Record]) -> str:
    """The sections of a machine that is not among `records` stay as they are."""

    def fill(match: re.Match[str]) -> str:
        start, machine, section, end = match.groups()
        if section not in SECTIONS:
            raise ValueError(f"{start} must name one of {', '.join(SECTIONS)}")
        if end != _END:
            raise ValueError(f"{start} has no {_END}")
        if machine not in records:
            return match[0]
        return f"{start}\n\n{SECTIONS[section](records[machine])}\n\n{end}"

    return _SECTION.sub(fill, page)
