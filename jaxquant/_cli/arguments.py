"""What the commands' arguments have in common."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any


class UsageError(Exception):
    """Bad input, which gets one line and no traceback."""


def model_parser(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    parser.add_argument("source", metavar="SOURCE", help="a folder or a Hugging Face model name")
    parser.add_argument("--revision", help="its branch, tag or commit on the Hub")
    return parser


def add_skip(parser: argparse.ArgumentParser) -> None:
    summary = "layers to leave in float, such as '*.down_proj'; may be repeated"
    parser.add_argument("--skip", action="append", default=[], metavar="GLOB", help=summary)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def writable_file(option: str, name: str) -> Path:
    path = Path(os.path.realpath(name))
    try:
        # The file is replaced by renaming, which would destroy a device or a pipe.
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise UsageError(f"{option}: {name} is not a file that can be written")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"{option}: cannot write {name}: {error.strerror}") from error
    return path
