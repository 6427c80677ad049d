"""The layouts of a weight: rows, or the CPU's panels, which csrc/cpu/panels.h describes."""

from collections.abc import Callable
from typing import NamedTuple

from jaxquant._basics.types import CODES, FLOATS, FP8, INT8, Array, Shape, ceil_div, dtype_name
from jaxquant._ops.matmul import LINEAR, SCALED_MATMUL, MatmulOptions, activation_scale
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec, check_matrix, check_shape

DEFAULT_CACHE_SIZE = 128
WRONG_DEVICE_MESSAGE = (
    "the weight was packed for the CPU, and is now on another device: move it first, and then pack"
)

_PANEL_WIDTH = 64
_DEPTH_MULTIPLE = 64
_RUN_LENGTHS = {INT8: 4, FP8: 2, "bfloat16": 2, "float16": 1, "float32": 1}


class PanelOptions(NamedTuple):
    out_dtype: str
    n: int
    cache_size: int  # of oneDNN primitives, for weights of this K
    block_scaled: bool = False


def panel_shape(n: int, k: int, dtype: str) -> Shape:
    run = _RUN_LENGTHS[dtype]
    depth = ceil_div(k, _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE
    return ceil_div(n, _PANEL_WIDTH), depth // run, _PANEL_WIDTH * run


def to_panels(weight: Array, pad: Callable[[Array, Shape], Array]) -> Array:
    *stack, n, k = weight.shape
    panels, runs, width = panel_shape(n, k, dtype_name(weight.dtype))
    run = width // _PANEL_WIDTH
    padded = (*stack, panels * _PANEL_WIDTH, runs * run)
    if padded != tuple(weight.shape):
        weight = pad(weight, padded)
    interleaved = weight.reshape(*stack, panels, _PANEL_WIDTH, runs, run).swapaxes(-3, -2)
    return interleaved.reshape(*stack, panels, runs, width)


def _rule(options: PanelOptions, a: Spec, panels: Spec, **others: Spec) -> Outputs:
    a_scale, b_scale, bias = map(others.get, ("a_scale", "b_scale", "bias"))
    check_matrix("a", a, FLOATS if a_scale is None else CODES)
    check_shape("bias", bias, (options.n,), FLOATS)
    out = Spec((*a.shape[:-1], options.n), options.out_dtype)
    check_matrix("the result", out, FLOATS)
    if a_scale is not None or b_scale is None:
        return Outputs((out,))
    return Outputs((out,), (Spec(a.shape, panels.dtype), activation_scale(a, options.block_scaled)))


# With `a_scale` this is `SCALED_MATMUL`, and with `b_scale` alone `LINEAR`. With neither, it is a
# float product.
PANEL_MATMUL = Operation(
    "panel_matmul",
    {
        "a": Input(Role.DATA, strided=True),
        **SCALED_MATMUL.select("a_scale", "a_zero_point"),
        "panels": Input(Role.WEIGHT),
        **SCALED_MATMUL.select("b_scale", "b_sums", "bias", "index"),
    },
    PanelOptions,
    _rule,
    scratch=("codes", "codes_scale"),
    gpu_error=WRONG_DEVICE_MESSAGE,
)


class Layout(NamedTuple):
    """How a weight's values lie in memory. Code that is given one works with either."""

    panels_of: Shape | None = None  # N and K, if the values are in panels and not in rows
    cache_size: int = DEFAULT_CACHE_SIZE

    def as_rows(self, values: Array) -> Array:
        """The weight as `[..., N, K]`. Values that are in rows keep their padding past K."""
        if self.panels_of is None:
            return values
        *stack, panels, runs, width = values.shape
        run, (n, k) = width // _PANEL_WIDTH, self.panels_of
        rows = values.reshape(*stack, panels, runs, _PANEL_WIDTH, run).swapaxes(-3, -2)
        return rows.reshape(*stack, panels * _PANEL_WIDTH, runs * run)[..., :n, :k]

    def matmul(
        self, run: Callable[..., Array], options: MatmulOptions, a: Array, b: Array, **others: Array
    ) -> Array:
        """The product, with the inputs of `SCALED_MATMUL`. Without `a_scale`, `a` is float."""
        if self.panels_of is not None:
            n = self.panels_of[0]
            own = PanelOptions(options.out_dtype, n, self.cache_size, options.block_scaled)
            return run(PANEL_MATMUL, own, a=a, panels=b, **others)[0]
        if "a_scale" in others:
            return run(SCALED_MATMUL, options, a=a, b=b, **others)[0]
        return run(LINEAR, options, x=a, b=b, **others)[0]


ROWS = Layout()
