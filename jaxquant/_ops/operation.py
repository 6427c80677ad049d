"""What an operation is made of."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxquant._basics.groups import MAX_EXTENT
from jaxquant._basics.types import Array, Shape, check_dtype, dtype_name


class Spec(NamedTuple):
    shape: Shape
    dtype: str


def spec_of(array: Array) -> Spec:
    return Spec(tuple(array.shape), dtype_name(array.dtype))


class Outputs(NamedTuple):
    """The arrays that a call writes. `None` marks one that this call has no use for."""

    results: tuple[Spec | None, ...]
    scratch: tuple[Spec | None, ...] = ()


class NoOptions(NamedTuple):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A native operation.

    `rule(options, *inputs)` checks a call's `Spec`s and returns its `Outputs`. It is JAX's
    abstract evaluation, torch's fake implementation and the argument check.
    """

    name: str
    inputs: tuple[str, ...]
    options: type[Any]  # a NamedTuple of bool, int, float and str
    rule: Callable[..., Outputs]
    strided: tuple[str, ...] = ()  # inputs whose rows may lie any distance apart
    aligned: tuple[str, ...] = ()  # inputs that feed tensor cores, from rows aligned to 16 bytes


def check_matrix(name: str, spec: Spec, dtypes: Sequence[str]) -> None:
    check_dtype(name, spec.dtype, dtypes)
    if not spec.shape:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    extents = math.prod(spec.shape[:-1]), spec.shape[-1]
    if any(isinstance(extent, int) and extent > MAX_EXTENT for extent in extents):
        raise ValueError(
            f"{name} has shape {spec.shape}, but the limit is {MAX_EXTENT} rows (all leading axes "
            "together) and as many columns"
        )


def check_shape(name: str, spec: Spec | None, shape: Shape, dtypes: Sequence[str]) -> None:
    """Checks an optional input whose shape is known."""
    if spec is None:
        return
    check_dtype(name, spec.dtype, dtypes)
    if spec.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {spec.shape}")
