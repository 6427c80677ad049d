"""The CPU's layout of a packed weight, which csrc/cpu/panels.h describes."""

from jaxquant._basics.types import Array, Shape, dtype_name
from jaxquant._ops.framework import Framework
from jaxquant._ops.panels import PANEL_WIDTH, panel_shape


def to_panels(framework: Framework, weight: Array) -> Array:
    *stack, n, k = weight.shape
    panels, runs, width = panel_shape(n, k, dtype_name(weight.dtype))
    run = width // PANEL_WIDTH
    padded = (*stack, panels * PANEL_WIDTH, runs * run)
    if padded != tuple(weight.shape):
        weight = framework.pad(weight, padded)
    interleaved = weight.reshape(*stack, panels, PANEL_WIDTH, runs, run).swapaxes(-3, -2)
    return framework.lay_out(interleaved.reshape(*stack, panels, runs, width))


def from_panels(array: Array, shape: Shape) -> Array:
    """The weight, whose matrices have this `shape`."""
    *stack, panels, runs, width = array.shape
    run = width // PANEL_WIDTH
    rows = array.reshape(*stack, panels, runs, PANEL_WIDTH, run).swapaxes(-3, -2)
    return rows.reshape(*stack, panels * PANEL_WIDTH, runs * run)[..., : shape[0], : shape[1]]
