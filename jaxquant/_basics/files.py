"""Writes a file so that it is never seen half written."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft, which takes the place of `path` when the block ends without an error."""
    draft = path.with_name(f".jaxquant-draft.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
