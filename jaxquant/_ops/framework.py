"""What jaxquant needs from a framework."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from jaxquant._basics.groups import PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Group
from jaxquant._basics.types import Array, Shape
from jaxquant._ops.layouts import Layout
from jaxquant._ops.operation import Operation, Role
from jaxquant._ops.training import Runs

NO_CUDA_MESSAGE = (
    "the arrays are on a GPU, but this build of jaxquant has no CUDA kernels. Put nvcc on PATH and "
    "rebuild from the source folder: JAXQUANT_CUDA=ON pip install --force-reinstall --no-deps ."
)

NO_GRADIENT_MESSAGE = (
    "jaxquant's {} has no gradient. Only linear, gated_linear, ragged_linear and moe (in their "
    "float inputs), dot_general and ragged_dot have one: use those, or stop the gradient before "
    "this call"
)


def no_gradient_message(operation: Operation, wanted: Iterable[str]) -> str:
    """For a gradient with respect to the inputs that are named in `wanted`."""
    if operation.name in ("measure_lines", "quantize_both_ways"):
        return "a layer with `backward` has no second derivative: leave that argument out"
    roles = {operation.inputs[name].role for name in wanted}
    if roles & {Role.DATA_SCALE, Role.WEIGHT_SCALE}:
        subject = "a scale"
    elif Role.WEIGHT in roles:
        subject = "an 8-bit weight"
    else:
        return NO_GRADIENT_MESSAGE.format(operation.name)
    return (
        f"jaxquant has no gradient with respect to {subject}. Make it a constant, with "
        "jax.lax.stop_gradient or Tensor.detach. To train a weight, pass it in float to linear "
        "(with a scheme), dot_general or ragged_dot"
    )


class FrozenWeight(NamedTuple):
    """What the gradient of `linear` needs of an 8-bit weight."""

    values: Array
    scale: Array
    layer: Array | None  # its index in a stack
    block_scaled: bool
    layout: Layout


def weight_group(block_scaled: bool, scale: Array) -> Group:
    """The group of a `FrozenWeight`, given the scale of one of its matrices."""
    return WEIGHT_BLOCK if block_scaled else PER_TENSOR if scale.shape[0] == 1 else PER_ROW


class Tokens(Protocol):
    """How the leading axes of an array become one axis of tokens, and back."""

    def flatten(self, array: Array, start: int, /) -> Array: ...

    def unflatten(self, array: Array, axis: int, /) -> Array: ...


Saved: TypeAlias = dict[str, Array]


class Backward(Protocol):
    def gradients(
        self, saved: Saved, dy: Array, x_dtype: str | None, w_dtype: str | None
    ) -> tuple[Array | None, Array | None]:
        """`dx` and `dw` in these dtypes, of which `None` marks one that is not wanted."""


class TrainedLayer(Protocol):
    """`linear` or `ragged_linear` in training. `fixed` is a pytree of its other operands.

    A ragged layer has its group sizes in `fixed["sizes"]` and `saved["sizes"]`.
    """

    @property
    def transposed(self) -> bool:
        """Whether a float `w` is `[..., K, N]`."""

    def quantize_weight(self, w: Any) -> Any: ...

    def multiply(self, x: Any, weight: Any, bias: Array | None, fixed: Any) -> Array:
        """With an 8-bit weight. It has float gradients in `x` and `bias`."""

    def rounded(self, x: Any, weight: Any, fixed: Any, dtype: str) -> Array:
        """`x` as the product sees it, in floats."""

    def forward(
        self, x: Any, w: Any, bias: Array | None, fixed: Any, wants_dx: bool, wants_dw: bool
    ) -> tuple[Array, Saved]: ...

    def backward(self, x: Any, w: Any) -> Backward: ...


class Framework(Protocol):
    noun: str

    def run(
        self, operation: Operation, options: Any, **inputs: Array | None
    ) -> tuple[Array | None, ...]:
        """Runs a native operation. Inputs that are not named are absent."""

    def stop_gradient(self, array: Array | None) -> Array: ...

    def straight_through(
        self, out: Array, x: Array | None, bias: Array | None, weight: FrozenWeight
    ) -> Array:
        """Gives `out` the gradients that `x @ weight.T + bias` has in `x` and `bias`."""

    def ragged_straight_through(
        self, out: Array, x: Array | None, bias: Array | None, weight: FrozenWeight, sizes: Array, /
    ) -> Array:
        """The same for groups of rows of these sizes, each with its own matrix and bias."""

    def moe_gradients(
        self,
        out: Array,
        mlps: Callable[[Array, Array], Array],
        count: int,
        x: Array,
        ids: Array,
        weights: Array,
        first_expert: Array | None,
    ) -> Array:
        """Gives `out`, a mixture of `count` experts, the gradients of its steps.

        `mlps(rows, group_sizes)` runs the experts on sorted rows, and is differentiable.
        """

    def gated_activation(self, activation: str, gate: Array, up: Array | None = None) -> Array:
        """Runs `GATED_ACTIVATION`, which has a derivative."""

    def unless_differentiated(
        self, fast: Callable[..., Array], plain: Callable[..., Array], *trees: Any
    ) -> Array:
        """`fast(*trees)`, or the equal `plain(*trees)` where a derivative is wanted."""

    def rowwise(
        self, fast: Callable[..., Array], plain: Callable[..., Array], rows: Any, /, *others: Any
    ) -> Array:
        """The same, for functions of `(rows, *others)` that treat each row of `rows` on its own.

        A `vmap` over those arrays alone becomes more rows, so that a weight gets one gradient.
        """

    def with_float_backward(
        self, layer: TrainedLayer, x: Any, w: Array, bias: Array | None, fixed: Any
    ) -> Array:
        """Runs the layer, with gradients straight through both roundings."""

    def with_8_bit_backward(
        self, layer: TrainedLayer, x: Any, w: Any, bias: Array | None, fixed: Any
    ) -> Array:
        """Runs the layer, with the gradients of its own `backward`."""

    def tokens_of(self, x: Array) -> Tokens: ...

    def runs_of(self, group_sizes: Array, rows: int, experts: Array) -> Runs:
        """For groups as in `ragged_linear`. `experts` shows how those are sharded."""

    def pick(self, stack: Array, index: Array | None, /) -> Array:
        """A copy of the layer that a kernel would read with this index."""

    def is_on_one_cpu(self, array: Array) -> bool:
        """Whether the array is known to be on the CPU, and not sharded."""

    def is_off_cpu(self, array: Array) -> bool:
        """Whether the array is known to be on another device."""

    def device(self, array: Array) -> Hashable | None:
        """Where the array must stay, or `None` if it is free to move."""

    def asarray(self, array: Array) -> Array: ...

    def astype(self, array: Array, dtype: str) -> Array: ...

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array: ...

    def scalar_operand(self, value: float, least: float, like: Array) -> Array | None:
        """The larger of the two in float32, or `None` if an option can change with no compiling."""

    def broadcast_to(self, array: Array, shape: Shape) -> Array: ...

    def permute(self, array: Array, axes: Sequence[int], /) -> Array: ...

    def as_matrix(self, array: Array, row_axes: int, batch_axes: int = 0) -> Array:
        """Keeps `batch_axes` axes, and flattens `row_axes` into rows and the rest into columns."""

    def pad(self, array: Array, shape: Shape) -> Array:
        """Extends each axis with zeros, up to `shape`."""

    def is_column_major(self, matrix: Array, /) -> bool: ...

    def copy(self, array: Array) -> Array:
        """The same values in memory of their own, which a product reads in place."""

    def to_panels(self, weight: Array) -> Array:
        """The weight in the CPU's panels, in memory of its own."""

    def float_linear(
        self, x: Array, w: Array, bias: Array | None, index: Array | None, out_dtype: str
    ) -> Array: ...
