"""The commands that work on models."""

from typing import Any

from jaxquant._commands import compare, convert, generate


def add_parsers(commands: Any) -> None:
    for command in (generate, convert, compare):
        command.add_parser(commands)
