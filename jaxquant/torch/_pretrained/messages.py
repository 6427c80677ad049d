"""Messages about many tensors."""

import warnings
from collections.abc import Collection


def some_of(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def warn_about(names: Collection[str], cause: str) -> None:
    if names:
        warnings.warn(f"{cause}: {some_of(names)}", stacklevel=2)
