"""Renders a chat template, with what transformers adds to Jinja."""

import datetime
import json
from typing import Any, NoReturn

from jinja2 import ext, nodes, sandbox
from jinja2.parser import Parser


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def render(template: str, variables: dict[str, Any]) -> str:
    # A template comes with the model, so it is not trusted to run outside a sandbox.
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=datetime.datetime.now().strftime
    )
    return environment.from_string(template).render(variables)
