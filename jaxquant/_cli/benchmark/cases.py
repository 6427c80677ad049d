"""What a suite is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark.clock import ROUNDS, Batch
from jaxquant._cli.benchmark.operands import Operand

OURS = "jaxquant"
COPY = "copy"
READ = "read"
LIMIT = "limit"
BANDWIDTHS = (COPY, READ, LIMIT)  # peers of whose speed a case gets a share
XLA = "XLA"
DTYPES = ("int8", "fp8")


class Setting(NamedTuple):
    gpu: bool
    torch: bool  # installed, and able to use the same device
    seed: int = 0  # of the random numbers of tokens, and of the experts' routing
    autotune: bool = False  # whether XLA tunes the bfloat16 MLPs, expert layers and training steps


class Problem(NamedTuple):
    """The inputs of one call, and how to tell that its result is right."""

    operands: tuple[Operand, ...]
    result: Any  # a `jax.ShapeDtypeStruct`, or a tuple of them
    error: Callable[..., Array]  # takes the result and then the operands
    tolerance: float
    in_torch: bool = False  # whether the operands are made, and `error` is run, in torch or in JAX
    bytes_read: int | None = None  # by one call, if it reads only a part of its operands


@dataclass(frozen=True, eq=False)
class Contestant:
    """One way to solve a problem. Cases that hold the same object share its time."""

    name: str
    problem: Problem
    function: Callable[..., Any]
    route: Literal["jax", "torch", "torch.compile"] = "jax"
    arrange: Callable[..., tuple[Any, ...]] | None = None  # lays out operands, untimed
    tuned: bool = True  # whether XLA may try out kernels for it, on the JAX route


class WrongResult(Exception):
    """A contestant's result is further from the exact one than rounding explains."""


@dataclass(frozen=True, eq=False)
class Stopwatch:
    """A contestant that makes and checks its own batch, which need not be traced or captured."""

    name: str
    prepare: Callable[[], Batch]  # may raise `WrongResult`
    rounds: int = ROUNDS
    pause_s: float = 0  # before each batch
    wall_clock: bool = True  # or else device time


class Bound(NamedTuple):
    """A case takes at least as long as `calls` calls of the fastest of `yardsticks`."""

    yardsticks: tuple[Contestant, ...]  # timed once in a run
    calls: float


def case_name(suite: str, shape: Shape, variant: str) -> str:
    return " ".join(filter(None, (suite, "x".join(map(str, shape)), variant)))


class Case(NamedTuple):
    """One row of the report."""

    suite: str
    shape: Shape
    variant: str
    ours: Contestant | Stopwatch
    peers: tuple[Contestant | Stopwatch, ...]  # of several with one name, the fastest counts
    traffic: float = 1.0  # the bytes that must move, over those that the copy moves
    bounds: tuple[Bound, ...] = ()  # the longest is shown as the peer `LIMIT`

    @property
    def name(self) -> str:
        return case_name(self.suite, self.shape, self.variant)

    @property
    def by_wall_clock(self) -> bool:
        return isinstance(self.ours, Stopwatch) and self.ours.wall_clock

    @property
    def yardsticks(self) -> tuple[Contestant, ...]:
        return tuple(each for bound in self.bounds for each in bound.yardsticks)

    @property
    def contestants(self) -> tuple[Contestant | Stopwatch, ...]:
        return (self.ours, *self.peers, *self.yardsticks)
