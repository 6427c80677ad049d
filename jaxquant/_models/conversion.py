"""What `quantize_params`, and `quantize_model` in Flax and in torch, do alike."""

import fnmatch
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax

SKIPPED = "it matches skip"
ALREADY = "it is already quantised"


@jax.tree_util.register_static  # so that a conversion can return it from `jit` or `eval_shape`
@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """What a conversion did. Print it.

    Attributes:
        share: of all the parameters that have two or more axes, the fraction that is in 8 bits.
        converted: the paths of the layers, or of the leaves, that now hold 8-bit weights.
        left: for each other one with a matrix of weights, why it was left as it was.
        bytes_before: the size of the converted layers' weights, as floats.
        bytes_after: their size now, with their scales.
    """

    scheme: str
    converted: tuple[str, ...]
    left: dict[str, str] = field(hash=False)
    bytes_before: int
    bytes_after: int
    share: float = math.nan  # pickles of version 0.1 have none

    def __repr__(self) -> str:
        sizes = f"{self.bytes_before / 1e6:.2f} MB to {self.bytes_after / 1e6:.2f} MB"
        lines = [] if math.isnan(self.share) else [f"Share in 8 bits: {_percent(self.share)}"]
        lines += [f"Converted to {self.scheme}: {len(self.converted)}, from {sizes}"]
        lines += _folded(dict.fromkeys(self.converted, ""))
        lines += [f"Left: {len(self.left)}", *_folded(self.left)]
        return "\n".join(lines)


def _percent(share: float) -> str:
    return f"{share:.2%}" if share < 0.01 else f"{share:.1%}"


def warn_if_mostly_float(report: Report, remedy: str) -> None:
    """For `quantize_model` to call. `remedy` names the option that would convert more."""
    if report.share < 0.5:
        warnings.warn(
            f"quantize_model has only {_percent(report.share)} of this model's weights in 8 bits, "
            f"and its report says why. {remedy}",
            stacklevel=3,
        )


def class_name(layer: object) -> str:
    """With its module, since many libraries have a `Linear` or an `Einsum` of their own."""
    return f"{type(layer).__module__}.{type(layer).__qualname__}"


def _folded(reasons: dict[str, str]) -> list[str]:
    """One line for the paths that differ only in their numbers."""
    alike: dict[tuple[str, str], list[str]] = {}
    for path, reason in reasons.items():
        alike.setdefault((re.sub(r"\b\d+\b", "*", path), reason), []).append(path or "(the model)")
    return [
        f"  {paths[0] if len(paths) == 1 else f'{pattern} ({len(paths)} layers)'}"
        + (f": {reason}" if reason else "")
        for (pattern, reason), paths in alike.items()
    ]


def skipped_paths(skip: str | Iterable[str], paths: Iterable[str]) -> set[str]:
    """Those of `paths` that match a pattern, or lie inside a module that does."""
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    lineages = {path: list(itertools.accumulate(path.split("."), "{}.{}".format)) for path in paths}
    skipped: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold glob patterns, got {pattern!r}")
        matches = {
            path
            for path, lineage in lineages.items()
            if any(fnmatch.fnmatchcase(each, pattern) for each in lineage)
        }
        if not matches:
            example = max(lineages, key=len)
            raise ValueError(f"skip has {pattern!r}, which matches no path such as {example!r}")
        skipped |= matches
    return skipped


def leave_tied_layers(left: dict[str, str], owners: Iterable[list[str]], linear: set[str]) -> None:
    """Adds to `left` each `linear` layer whose weight has another owner that stays in float."""
    for paths in owners:
        if floats := [path for path in paths if path in left or path not in linear]:
            for path in paths:
                if path in linear and path not in left:
                    left[path] = f"its weight is tied to {floats[0] or 'the model'}"


def bypasses(cls: type, base: type, method: str) -> bool:
    """Whether a subclass replaces `method` without calling `super`'s."""
    for ancestor in cls.__mro__[: cls.__mro__.index(base)]:
        if function := vars(ancestor).get(method):
            # Python gives a method that names `super` the free variable `__class__`.
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code is None or "__class__" not in code.co_freevars:
                return True
    return False


_MADE: dict[type, type] = {}


def quantized_class(cls: type, quantized: type) -> Any:
    """The class that a layer of `cls` becomes.

    A subclass comes before `quantized`, so that its own methods stay and its `super()` is 8-bit.
    """
    if issubclass(quantized, cls):
        return quantized
    if cls not in _MADE:
        fields = {"__module__": cls.__module__, "_float_class": cls}
        _MADE[cls] = type(f"Quantized{cls.__name__}", (cls, quantized), fields)
    return _MADE[cls]
