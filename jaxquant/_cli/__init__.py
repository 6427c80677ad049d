"""The `jaxquant` command."""

import argparse
import errno
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxquant._basics.extras import MissingExtraError
from jaxquant._cli import bench, compare, convert, generate, info
from jaxquant._cli.arguments import UsageError
from jaxquant.checkpoint._source import CheckpointError, UnreachableError

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def print_help(self, file: Any = None) -> None:
        print(self.format_help(), end="", file=file)  # argparse would hide a failure to write


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxquant", description="int8 and fp8 quantisation and matrix products")
    commands = parser.add_subparsers(required=True)
    for command in (info, bench, generate, convert, compare):
        command.add_parser(commands)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxquant: warning: {message}", file=sys.stderr)


def _run(argv: Sequence[str] | None) -> int:
    if sys.stdout is None:
        raise UsageError("standard output is closed")
    try:
        arguments = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
        return status
    finally:
        sys.stdout.flush()


def _discard_output() -> None:
    """Python's last flush would otherwise fail as the write did."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    # JAX would otherwise take most of the GPU's memory, which torch and others need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return _run(argv)
    except (UsageError, CheckpointError, MissingExtraError) as error:
        print(f"jaxquant: {error}", file=sys.stderr)
        return 3 if isinstance(error, UnreachableError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left
        _discard_output()
        return 141
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        _discard_output()
        name = error.filename or "the output"
        print(f"jaxquant: cannot write {name}: {error.strerror}", file=sys.stderr)
        return 2
