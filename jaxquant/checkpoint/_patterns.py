"""Matches layers against the names, `re:` patterns and classes that a config lists."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxquant.checkpoint._source import CheckpointError

LINEAR = "Linear"
MOST_SECONDS = 2.0  # of processor time, for one layer's name


def compile_pattern(target: str) -> re.Pattern[str] | None:
    """Raises `ValueError` for a bad pattern, and returns `None` for a name or a class."""
    if not target.startswith("re:"):
        return None
    try:
        return re.compile(target.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from error


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Only a signal can stop `re`, and only in the main thread. Another user of it comes first."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGVTALRM) is not signal.SIG_DFL:
        yield
        return

    start = time.thread_time()

    def check(*_: Any) -> None:
        if time.thread_time() - start > MOST_SECONDS:  # the timer counts other threads too
            raise TimeoutError

    signal.signal(signal.SIGVTALRM, check)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS, MOST_SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)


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
        return self._find_pattern(layer) or (LINEAR if LINEAR in self._names else None)

    def _find_pattern(self, layer: str) -> str | None:
        if not self._patterns:
            return None
        target = ""
        try:
            with _time_limit():
                for target, pattern in self._patterns.items():
                    if pattern.match(layer):
                        return target
        except TimeoutError:
            cause = f"the pattern {target!r} takes too long to match against {layer}"
            raise CheckpointError(self._config_path, cause) from None
        return None
