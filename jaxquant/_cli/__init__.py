"""The `jaxquant` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxquant._basics.extras import MissingExtraError
from jaxquant._cli import bench, compare, convert, generate, info
from jaxquant._cli.arguments import UsageError
from jaxquant.checkpoint._source import CheckpointError, UnreachableError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxquant", description="int8 and fp8 quantisation and matrix products")
    commands = parser.add_subparsers(required=True)
    for command in (info, bench, generate, convert, compare):
        command.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # JAX would otherwise take most of the GPU's memory, which torch and others need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        arguments = _parser().parse_args(argv)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except (UsageError, CheckpointError, MissingExtraError) as error:
        print(f"jaxquant: {error}", file=sys.stderr)
        return 3 if isinstance(error, UnreachableError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, and Python's last flush would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
