"""What an operation is made of."""

import dataclasses
import enum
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


class Role(enum.Enum):
    """What an input is to its operation. JAX's rules shard and batch it accordingly."""

    DATA = enum.auto()  # activations, or whatever else is processed row by row
    DATA_SCALE = enum.auto()  # a scale, zero point or range for each group of the data
    WEIGHT = enum.auto()  # a matrix [N, K], or a stack of them
    WEIGHT_SCALE = enum.auto()
    WEIGHT_SUMS = enum.auto()  # over all of K, so one device applies them when K is sharded
    BIAS = enum.auto()  # [N], added once the sum over K is complete
    INDEX = enum.auto()  # picks a matrix of the weight's stack
    PARAMETER = enum.auto()  # the same for every row of the data


OF_DATA = Role.DATA, Role.DATA_SCALE
OF_WEIGHT = Role.WEIGHT, Role.WEIGHT_SCALE, Role.WEIGHT_SUMS


class Input(NamedTuple):
    role: Role
    strided: bool = False  # its rows may lie any distance apart
    aligned: bool = False  # it feeds tensor cores, from rows aligned to 16 bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """An operation. Making a native one registers it in `OPERATIONS`.

    `rule(options, **inputs)` checks the `Spec`s of the inputs that a call has, and returns its
    `Outputs`. It is JAX's abstract evaluation, torch's fake implementation and the argument check.
    """

    name: str
    inputs: dict[str, Input]
    options: type[Any]  # a NamedTuple of bool, int, float and str; a new one needs a default
    rule: Callable[..., Outputs]
    results: tuple[str, ...] = ("out",)
    scratch: tuple[str, ...] = ()
    native: bool = True  # or else it is composed of other operations
    steps: Callable[..., Any] | None = None  # (run, options, **inputs), where torch has it too

    def __post_init__(self) -> None:
        if self.native and OPERATIONS.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already an operation named {self.name}")

    def select(self, *names: str) -> dict[str, Input]:
        """These inputs, for another operation that shares them."""
        return {name: self.inputs[name] for name in names}

    def having(self, *roles: Role) -> list[str]:
        """The names of the inputs with these roles."""
        return [name for name, declared in self.inputs.items() if declared.role in roles]


OPERATIONS: dict[str, Operation] = {}  # each gets an XLA target and a torch operator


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
