"""`linear` with a float weight, packed or not."""

from jaxquant._api.frameworks import framework_of
from jaxquant._api.operands import as_index, check_shapes
from jaxquant._api.packed import Packed, check_panels
from jaxquant._basics.arguments import unless_number
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype
from jaxquant._ops.operation import check_shape, spec_of
from jaxquant._ops.panels import PANEL_MATMUL, PanelOptions
from jaxquant._panels import from_panels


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
    n, k = w.shape[-2:]
    check_shape("bias", None if bias is None else spec_of(bias), (n,), FLOATS)
    dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    index = as_index(framework, index, values)
    if not isinstance(w, Packed) or w._panel_rows is None:
        return framework.float_linear(x, values, bias, index, dtype)

    check_panels("w", w)
    options = PanelOptions(dtype, n, w._cache_size)

    def packed(x: Array, panels: Array, bias: Array | None, index: Array | None) -> Array:
        return framework.run(PANEL_MATMUL, options, a=x, panels=panels, bias=bias, index=index)[0]

    def plain(x: Array, panels: Array, bias: Array | None, index: Array | None) -> Array:
        return framework.float_linear(x, from_panels(panels, (n, k)), bias, index, dtype)

    return framework.unless_differentiated(packed, plain, x, values, bias, index)
