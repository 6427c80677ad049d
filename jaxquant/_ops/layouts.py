"""The layouts of a weight: rows, or the CPU's panels, which csrc/cpu/panels.h describes."""

from collections.abc import Callable
from typing import NamedTuple

from jaxquant._basics.types import FP8, INT8, Array, Shape, ceil_div, dtype_name

DEFAULT_CACHE_SIZE = 128
WRONG_DEVICE_MESSAGE = (
    "the weight was packed for the CPU, and is now on another device: move it first, and then pack"
)

PANEL_WIDTH = 64
_DEPTH_MULTIPLE = 64
_RUN_LENGTHS = {INT8: 4, FP8: 2, "bfloat16": 2, "float16": 1, "float32": 1}


def panel_shape(n: int, k: int, dtype: str) -> Shape:
    run = _RUN_LENGTHS[dtype]
    depth = ceil_div(k, _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE
    return ceil_div(n, PANEL_WIDTH), depth // run, PANEL_WIDTH * run


def to_panels(weight: Array, pad: Callable[[Array, Shape], Array]) -> Array:
    *stack, n, k = weight.shape
    panels, runs, width = panel_shape(n, k, dtype_name(weight.dtype))
    run = width // PANEL_WIDTH
    padded = (*stack, panels * PANEL_WIDTH, runs * run)
    if padded != tuple(weight.shape):
        weight = pad(weight, padded)
    interleaved = weight.reshape(*stack, panels, PANEL_WIDTH, runs, run).swapaxes(-3, -2)
    return interleaved.reshape(*stack, panels, runs, width)


class Layout(NamedTuple):
    """How a weight's values lie in memory. These are also the last options of a product."""

    name: str = "rows"  # or "panels"
    n: int = 0  # of a weight in panels, whose shape shows only the padded N
    cache_size: int = DEFAULT_CACHE_SIZE  # of oneDNN primitives, for weights of this K

    @property
    def in_rows(self) -> bool:
        return {"rows": True, "panels": False}[self.name]

    def as_rows(self, values: Array, k: int) -> Array:
        """The weight as `[..., N, K]`. Values that are in rows keep their padding past K."""
        if self.in_rows:
            return values
        *stack, panels, runs, width = values.shape
        run = width // PANEL_WIDTH
        rows = values.reshape(*stack, panels, runs, PANEL_WIDTH, run).swapaxes(-3, -2)
        return rows.reshape(*stack, panels * PANEL_WIDTH, runs * run)[..., : self.n, :k]


ROWS = Layout()
