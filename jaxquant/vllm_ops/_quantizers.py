"""vLLM's three quantisers."""

from typing import Any

from jaxquant._api.quantize import Producer, Request, prepare
from jaxquant._basics.arguments import (
    as_count,
    as_eps,
    as_flag,
    in_float32_range,
    is_number,
    unless_number,
)
from jaxquant._basics.groups import MAX_EXTENT, PER_ROW, PER_TENSOR, Group, group_counts
from jaxquant._basics.types import FP8, INT8, Array, DTypeLike, ceil_div, check_dtype
from jaxquant._jax.adapter import JAX
from jaxquant._ops.framework import Framework
from jaxquant._ops.operation import spec_of
from jaxquant.vllm_ops._operands import check_output
from jaxquant.vllm_ops._requests import dynamic_request, static_request

_TMA_ALIGNMENT = 4  # float32 scales


def _as_passed(framework: Framework, passed: Any, dtype: str, input: Array) -> Array:
    """A static scale or zero point, in the shape that it came in."""
    if is_number(passed):
        value = in_float32_range(passed) if dtype == "float32" else int(passed)
        return framework.full((), value, dtype, input)
    return None if passed is None else framework.asarray(passed)


def _padded_rows(num_token_padding: Any, input: Array, output: Array | None) -> int:
    if output is not None:
        raise ValueError("num_token_padding cannot go with output, whose shape is the input's")
    if input.ndim != 2:
        raise ValueError(f"num_token_padding needs an input [M, K], got {tuple(input.shape)}")
    rows: int = input.shape[0]
    return max(rows, as_count("num_token_padding", num_token_padding, 0, MAX_EXTENT))


def _run_into(request: Request, name: str, output: Array, *, input: Array, **reads: Any) -> Array:
    """Returns the scale. `name` is the caller's for `output`."""
    check_output("input", input, output, name)
    import torch

    from jaxquant.vllm_ops._in_place import InPlaceCall

    writes = {name: output}
    if request.scale is None:
        shape = spec_of(request.inputs["x"]).shape
        counts = *shape[:-2], *group_counts(shape, request.group)
        writes["scale"] = input.new_empty(counts, dtype=torch.float32)
    arrays = {name: unless_number(value) for name, value in reads.items()}
    call = InPlaceCall(request, {"input": input, **arrays}, writes)
    if torch.compiler.is_compiling() or input.untyped_storage().device.type == "meta":
        q, _ = request.run()  # there is no memory yet for a kernel to write into
        output.copy_(q.values.view(output.shape))
        return q.scale
    call.run()
    return writes.get("scale", request.scale)


def scaled_fp8_quant(
    input: Array,
    scale: Array | float | None = None,
    num_token_padding: int | None = None,
    scale_ub: Array | float | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Array | None = None,
    group_shape: Group | None = None,
) -> tuple[Array, Array]:
    """Quantises `input` `[M, K]` to fp8, and returns the codes and the scale.

    Args:
        scale: a static scale. Without it the scale is computed: `[1]`, or `[M, 1]` per token.
        num_token_padding: adds rows of zeros, with scales of zero, up to this many in all.
        scale_ub: caps the largest magnitude that a per-token scale is made from.
        output: a torch tensor to write the codes into.
        group_shape: the tile that each entry of a static scale serves. Without it, a 2-D scale
            cuts the input into equal tiles.
    """
    per_token = as_flag("use_per_token_if_dynamic", use_per_token_if_dynamic) and scale is None
    if scale_ub is not None and not per_token:
        raise ValueError("scale_ub needs use_per_token_if_dynamic=True and no scale")
    if scale is not None:
        request = static_request(input, FP8, scale, group_shape=group_shape)
    elif group_shape is not None:
        raise ValueError("group_shape needs a static scale; see per_token_group_quant_fp8")
    else:
        request = dynamic_request(
            input, FP8, PER_ROW if per_token else PER_TENSOR, scale_ub=scale_ub
        )
    framework = request.framework
    rows = None if num_token_padding is None else _padded_rows(num_token_padding, input, output)

    if output is None:
        q, _ = request.run()
        codes, stored = q.values.reshape(input.shape), q.scale
    else:
        codes = output
        stored = _run_into(request, "output", output, input=input, scale=scale, scale_ub=scale_ub)
    if rows is not None and rows > len(codes):
        codes = framework.pad(codes, (rows, codes.shape[1]))
        stored = framework.pad(stored, (rows, 1)) if per_token else stored
    if scale is not None:
        return codes, _as_passed(framework, scale, "float32", input)
    return codes, stored if per_token else stored.reshape(1)


def scaled_int8_quant(
    input: Array,
    scale: Array | float | None = None,
    azp: Array | int | None = None,
    symmetric: bool = True,
) -> tuple[Array, Array, Array | None]:
    """Quantises `input` `[..., K]` to int8, and returns the codes, the scale and the zero point.

    Without `scale`, each token gets a scale, and with `symmetric=False` a zero point: both are
    `[M, 1]`. A static zero point `azp` goes with `scale` and `symmetric=False`.
    """
    if scale is None:
        if azp is not None:
            raise ValueError("azp needs a scale; to have both computed, pass symmetric=False")
        q, _ = dynamic_request(input, INT8, PER_ROW, symmetric=symmetric).run()
        return q.values.reshape(input.shape), q.scale, q.zero_point

    if as_flag("symmetric", symmetric, may_be_none=False) != (azp is None):
        raise ValueError(
            "with a static scale, pass azp and symmetric=False together, or neither; got "
            f"symmetric={symmetric!r} and {'no' if azp is None else 'an'} azp"
        )
    request = static_request(input, INT8, scale, azp=azp)
    q, _ = request.run()
    return (
        q.values.reshape(input.shape),
        _as_passed(request.framework, scale, "float32", input),
        _as_passed(request.framework, azp, "int32", input),
    )


def _column_major(scale: Array, alignment: int) -> Array:
    *leading, rows, groups = scale.shape
    columns = scale.new_zeros((*leading, groups, ceil_div(rows, alignment) * alignment))
    return columns[..., :rows].mT.copy_(scale)


def per_token_group_quant_fp8(
    x: Array,
    group_size: int,
    eps: float = 1e-10,
    dtype: DTypeLike | None = None,
    column_major_scales: bool = False,
    use_ue8m0: bool | None = None,
    *,
    tma_aligned_scales: bool = False,
    out_q: Array | None = None,
) -> tuple[Array, Array]:
    """Quantises `x` `[..., K]` to fp8, with a scale for each `group_size` columns of each token.

    Args:
        eps: the least magnitude that a scale is made from.
        dtype: float8_e4m3fn, if it is given.
        column_major_scales: sets the strides of a torch scale. Its shape stays `[..., groups]`.
        use_ue8m0: rounds each scale up to a power of two. `None` is false, whatever the device.
        tma_aligned_scales: starts each column of column-major scales on a multiple of 16 bytes.
        out_q: a torch tensor to write the codes into.
    """
    column_major_scales = as_flag("column_major_scales", column_major_scales)
    aligned = as_flag("tma_aligned_scales", tma_aligned_scales)
    check_dtype("dtype", FP8 if dtype is None else dtype, [FP8])
    group = 1, as_count("group_size", group_size, 1, MAX_EXTENT)
    request = prepare(Producer(x), FP8, group=group, power_of_two=as_flag("use_ue8m0", use_ue8m0))
    request = request._replace(options=request.options._replace(amax_floor=as_eps(eps)))
    if out_q is None:
        q, _ = request.run()
        codes, scale = q.values, q.scale
    else:
        codes, scale = out_q, _run_into(request, "out_q", out_q, input=x)
    if column_major_scales and request.framework is not JAX and x.ndim > 1:
        return codes, _column_major(scale, _TMA_ALIGNMENT if aligned else 1)
    return codes, scale
