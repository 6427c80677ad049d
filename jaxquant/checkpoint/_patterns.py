"""Matches layers against the names, `re:` patterns and classes that a config lists."""

import math
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxquant._basics.extras import require
from jaxquant.checkpoint._source import CheckpointError

LINEAR = "Linear"
MOST_SECONDS = 2.0  # for one layer's name
_MOST_COPIES = 10**4


def _copies(pattern: str) -> int:
    """Bounds how often `regex` copies a part as it unrolls repeats, which it cannot time out."""
    repeats = re.findall(r"(\)?)(?:\+|\{(\d+))", "".join(pattern.split()))
    counts = [(bool(of_group), int(least or 1) + 1) for of_group, least in repeats]
    nested = math.prod(count for of_group, count in counts if of_group)
    return nested * max([1, *(count for of_group, count in counts if not of_group)])


def compile_pattern(target: str) -> Any:
    """Raises `ValueError` for a bad pattern, and returns `None` for a name or a class."""
    if not target.startswith("re:"):
        return None
    regex = require("regex", "models")  # unlike `re`, it can time out
    if _copies(target) > _MOST_COPIES:
        raise ValueError("its repeats are too many, or nested too deeply")
    try:
        return regex.compile(target.removeprefix("re:"))
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from error


class Matcher:
    def __init__(self, config_path: Path, targets: Iterable[str]) -> None:
        self._config_path = config_path
        compiled = {target: compile_pattern(target) for target in sorted(targets)}
        self._names = {target for target, pattern in compiled.items() if not pattern}
        self._patterns = {target: pattern for target, pattern in compiled.items() if pattern}

    def find(self, layer: str) -> str | None:
        """The target of a linear layer. A name comes before a pattern, and that before a class."""
        if layer in self._names:
            return layer
        deadline = time.process_time() + MOST_SECONDS
        for target, pattern in self._patterns.items():
            try:
                if pattern.match(layer, timeout=max(deadline - time.process_time(), 0)):
                    return target
            except TimeoutError:
                cause = f"the pattern {target!r} takes too long to match against {layer}"
                raise CheckpointError(self._config_path, cause) from None
        return LINEAR if LINEAR in self._names else None
