"""The checks that the operands of a product go through."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxquant._api.frameworks import framework_of
from jaxquant._api.packed import Packed, checked_layout
from jaxquant._api.quantize import Producer, QuantizeKeywords, Request, prepare
from jaxquant._api.quantized import Quantized, check_quantized
from jaxquant._basics import groups
from jaxquant._basics.arguments import is_number
from jaxquant._basics.groups import ACTIVATION_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Group
from jaxquant._basics.types import FP8, INTEGERS, Array, Shape, check_dtype, dtype_name
from jaxquant._ops.framework import Framework
from jaxquant._ops.layouts import ROWS, Layout
from jaxquant._ops.matmul import aligned_depth, check_weight_and_bias
from jaxquant._ops.operation import Spec, spec_of


class Weight(NamedTuple):
    """A checked 8-bit weight, packed or not."""

    name: str
    shape: Shape
    dtype: str
    group: Group
    values: Array
    scale: Array
    sums: Array | None
    layout: Layout = ROWS


def is_8_bit(w: Quantized | Packed | Array) -> bool:
    return isinstance(w._weight if isinstance(w, Packed) else w, Quantized)


def framework_of_activations(x: Array | Quantized) -> Framework:
    return check_quantized("x", x) if isinstance(x, Quantized) else framework_of("x", x)


def as_weight(name: str, w: Any) -> Weight:
    q, sums, shape, layout = w, None, None, ROWS
    if isinstance(w, Packed):
        if not isinstance(w._weight, Quantized):
            raise TypeError(f"{name} is a packed float weight, which only linear takes")
        framework_of(name, w._values)
        q, sums, shape = w._weight, w._sums, w.shape
        if sums is not None and getattr(sums, "shape", None) != (*shape[:-1], 1):
            raise ValueError(f"{name} was packed with shape {shape} and has been cut since")
        layout = checked_layout(name, w)
    check_quantized(name, q, shape)
    if shape is not None and layout.in_rows and q.shape[-1] != aligned_depth(shape[-1]):
        raise ValueError(f"{name} was packed with K = {shape[-1]} and has been cut since")
    if q.zero_point is not None:
        raise ValueError(f"{name} has a zero point, which only activations may have")
    dtype = dtype_name(q.dtype)
    return Weight(name, shape or q.shape, dtype, q.group, q.values, q.scale, sums, layout)


def _activation_groups(b: Weight) -> list[Group]:
    """The groups that go with this weight, the usual one first. A single block fits both ways."""
    by_rows, by_blocks = [PER_ROW, PER_TENSOR], [ACTIVATION_BLOCK]
    if not any(groups.tiles_alike(b.shape, b.group, group) for group in by_rows):
        by_rows = []
    if not (b.dtype == FP8 and groups.tiles_alike(b.shape, b.group, WEIGHT_BLOCK)):
        by_blocks = []
    return by_blocks + by_rows if b.group == WEIGHT_BLOCK else by_rows + by_blocks


def usual_activation_group(b: Weight) -> Group:
    if suitable := _activation_groups(b):
        return suitable[0]
    raise ValueError(
        f"{b.name} has group {b.group}, in {b.dtype}. It must be PER_TENSOR or PER_ROW; or, in "
        f"fp8, {WEIGHT_BLOCK}"
    )


def kind(b: Weight) -> tuple[str, Layout, Group]:
    """What two weights must have in common to share a kernel."""
    return b.dtype, b.layout, usual_activation_group(b)


def are_in_runs(a: Quantized, b: Weight) -> bool:
    """Whether both are in groups of (1, 128), which only `scaled_matmul` takes."""
    is_usual = any(groups.tiles_alike(a.shape, a.group, own) for own in _activation_groups(b))
    in_runs = all(groups.tiles_alike(each.shape, each.group, ACTIVATION_BLOCK) for each in (a, b))
    return b.dtype == FP8 and in_runs and not is_usual


def is_block_scaled(name: str, shape: Shape, group: Group, b: Weight) -> bool:
    """Whether activations in these groups go with `b` by blocks, or else by rows."""
    for wanted in _activation_groups(b):
        if groups.tiles_alike(shape, group, wanted):
            return wanted == ACTIVATION_BLOCK
    raise ValueError(
        f"{name} has group {group} and {b.name} has group {b.group}, in {b.dtype}. Each must be "
        f"PER_TENSOR or PER_ROW; or, in fp8, {name} {ACTIVATION_BLOCK} and {b.name} {WEIGHT_BLOCK}"
    )


def quantize_for(x: Array, weight: Weight, as_quantize: QuantizeKeywords) -> Request:
    """The checked quantisation of `x` that suits the weight, as far as the keywords leave open."""
    group, keywords = usual_activation_group(weight), as_quantize.copy()
    if keywords.get("group") is None and (
        group == ACTIVATION_BLOCK or keywords.get("scale") is None
    ):
        keywords["group"] = group
    request = prepare(Producer(x), weight.dtype, **keywords)
    # Refuses groups that do not suit the weight, before anything is launched.
    is_block_scaled("x", tuple(x.shape), request.group, weight)
    return request


def check_shapes(a_name: str, a: Shape, b_name: str, b: Shape, index: Any) -> None:
    if index is None and len(b) != 2:
        raise ValueError(f"{b_name} must be [N, K], or a stack [L, N, K] with index; got shape {b}")
    if index is not None and (len(b) != 3 or b[0] == 0):
        raise ValueError(f"index needs {b_name} to be a stack [L, N, K] with L > 0, got shape {b}")
    if not a or a[-1] != b[-1]:
        raise ValueError(
            f"{a_name} [..., K] and {b_name} [N, K] must have the same K, got shapes {a} and {b}"
        )


def check_product(a_name: str, a: Shape, b: Weight, bias: Array | None, index: Any) -> None:
    """The product's own rule would find these faults only after earlier steps were launched."""
    check_shapes(a_name, a, b.name, b.shape, index)
    check_weight_and_bias(a[-1], Spec(b.shape, b.dtype), None if bias is None else spec_of(bias))


def as_index(framework: Framework, index: Any, stack: Array) -> Array | None:
    """An int32 or int64 scalar on the stack's device."""
    if index is None:
        return None
    last = stack.shape[0] - 1
    if isinstance(index, np.ndarray) and index.ndim == 0 and index.dtype.name in INTEGERS:
        index = int(index)  # JAX would wrap 64 bits around to 32
    if is_number(index):
        if not isinstance(index, numbers.Integral):
            raise TypeError(f"index must be an integer, got {index!r}")
        return framework.full((), min(max(int(index), 0), last), "int32", stack)
    dtype = check_dtype("index", index.dtype, INTEGERS)
    if index.ndim:
        raise ValueError(f"index must be a scalar, got shape {tuple(index.shape)}")
    if dtype in ("int32", "int64"):
        return index
    # An unsigned index may wrap around in int32. If it is that large, it is raised to the last.
    is_large = framework.astype(index, "float32") > groups.MAX_EXTENT
    return framework.astype(index, "int32").clip(framework.astype(is_large, "int32") * last)
