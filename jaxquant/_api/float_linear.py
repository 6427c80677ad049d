"""`linear` with a float weight, packed or not."""

from jaxquant._api.frameworks import framework_of
from jaxquant._api.operands import as_index, check_shapes
from jaxquant._api.packed import Packed, checked_layout
from jaxquant._basics.arguments import unless_number
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype
from jaxquant._ops.matmul import LINEAR, MatmulOptions
from jaxquant._ops.operation import check_shape, spec_of


def float_linear(
    x: Array,
    w: Packed | Array,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    index: Array | int | None,
) -> Array:
    values = w._values if isinstance(w, Packed) else w
    framework_of("w", values)
    framework = framework_of("x", x, w=values, bias=bias, index=unless_number(index))
    check_dtype("x", x.dtype, FLOATS)
    check_dtype("w", values.dtype, FLOATS)
    check_shapes("x", tuple(x.shape), "w", tuple(w.shape), index)
    check_shape("bias", None if bias is None else spec_of(bias), (w.shape[-2],), FLOATS)
    dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    index = as_index(framework, index, values)
    layout = checked_layout("w", w)

    def packed(x: Array, values: Array, bias: Array | None, index: Array | None) -> Array:
        options = MatmulOptions(dtype, False, False, "", *layout)
        return framework.run(LINEAR, options, x=x, b=values, bias=bias, index=index)[0]

    def plain(x: Array, values: Array, bias: Array | None, index: Array | None) -> Array:
        return framework.float_linear(x, layout.as_rows(values, x.shape[-1]), bias, index, dtype)

    if layout.in_rows:  # the framework's own product reads those
        return plain(x, values, bias, index)
    return framework.unless_differentiated(packed, plain, x, values, bias, index)
