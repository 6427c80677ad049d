"""The quantised array."""

from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.scales import as_scales
from jaxquant._basics.groups import Group, as_group, check_scale_shape
from jaxquant._basics.pytrees import Pytree
from jaxquant._basics.types import CODES, INT8, Array, Shape, check_dtype, dtype_name
from jaxquant._jax import split_groups
from jaxquant._ops.framework import Framework


class Quantized(Pytree):
    """8-bit codes that stand for `(values - zero_point) * scale`.

    Args:
        values: int8 or float8_e4m3fn, of any rank from 1.
        scale: one entry for each group. A number, or a one-element array, serves every group.
        zero_point: int32, in the shape of `scale`; for int8 only.
        group: the `(rows, columns)` of the last two axes that share a scale, with -1 for a whole
            axis. It may be left out if each of the scale's last two axes has one entry, or one
            for each index.
    """

    __module__ = "jaxquant"  # so that pickles hold its public name
    _arrays = ("values", "scale", "zero_point")
    _static = ("group",)

    values: Array
    scale: Array
    zero_point: Array | None
    group: Group
    _split_from = split_groups.NO_SIZES

    def __init__(
        self,
        values: Array,
        scale: Array | float,
        *,
        zero_point: Array | int | None = None,
        group: Group | None = None,
    ) -> None:
        framework = framework_of("values", values)
        dtype = _check_values("values", values)
        scale, zero_point, group = as_scales(
            "values",
            values,
            tuple(values.shape),
            dtype,
            scale,
            zero_point,
            None if group is None else as_group(group),
        )
        self._assign((group,), (framework.asarray(values), scale, zero_point))
        split_groups.warn_if_groups_may_be_split(values, scale, group)

    @classmethod
    def _jax_rules(cls) -> Any:
        def static_of(q: "Quantized") -> Any:
            if max(q.group) <= 1:  # a row or a whole axis cannot be split
                return (q.group,)
            shapes = getattr(q.values, "shape", ()), getattr(q.scale, "shape", ())
            return split_groups.to_static(*shapes, q.group, q._split_from)

        def unflatten(static: tuple[Any, ...], arrays: Any) -> "Quantized":
            q = cls._unflatten(static[:1], arrays)
            if type(static) is not tuple or len(static) > 1:
                split_from = split_groups.from_static(static, q.values, q.scale)
                object.__setattr__(q, "_split_from", split_from)
            return q

        return static_of, unflatten

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __repr__(self) -> str:
        zero_point = "" if self.zero_point is None else ", with zero point"
        return f"Quantized({describe(self.values)}, group={self.group}{zero_point})"


def describe(leaf: Any, shape: Shape | None = None) -> str:
    """A short name for an array, or for whatever a transformation has put in its place."""
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return repr(leaf)
    return f"{dtype_name(leaf.dtype)}{list(shape or leaf.shape)}"


def _check_values(name: str, values: Array) -> str:
    dtype = check_dtype(name, values.dtype, CODES)
    if values.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    return dtype


def check_quantized(name: str, q: Any, shape: Shape | None = None) -> Framework:
    """Checks a `Quantized`, which may have been unflattened from anything.

    `shape` is given where the values are padded past it.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"{name} must be a Quantized, got {type(q).__name__}")
    values, scale, zero_point = f"{name}.values", f"{name}.scale", f"{name}.zero_point"
    framework_of(scale, q.scale)
    framework = framework_of(values, q.values, **{scale: q.scale, zero_point: q.zero_point})
    dtype = _check_values(values, q.values)
    check_dtype(scale, q.scale.dtype, ["float32"])
    check_scale_shape(scale, tuple(q.scale.shape), shape or q.shape, q.group)
    if q._split_from != split_groups.NO_SIZES:
        split_groups.refuse_split_groups(name, q.shape, q.group, q._split_from)
    if q.zero_point is not None:
        check_dtype(zero_point, q.zero_point.dtype, ["int32"])
        if dtype != INT8 or q.zero_point.shape != q.scale.shape:
            raise ValueError(
                f"{zero_point} needs int8 values and the scale's shape {tuple(q.scale.shape)}, "
                f"got {dtype} and {tuple(q.zero_point.shape)}"
            )
    return framework
