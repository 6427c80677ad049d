"""The `weight` of a quantised layer: a float tensor whose memory is the layer's codes."""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from jaxquant._torch import private
from jaxquant.torch._codes import Codes, Layout, refuse
from jaxquant.torch._read_only import ReadOnly


class QuantizedWeight(Tensor):
    """A view of the dequantised matrix, which exists only while an operator reads or writes it.

    A write quantises the matrix again, into the same codes and scales.
    """

    __torch_function__ = private.no_torch_function

    codes: Codes
    is_view: bool
    _copied_version: object = None

    @private.disable_dynamo  # which would otherwise inspect a half-made tensor
    def __new__(
        cls, values: Tensor, scale: Tensor, scheme: str, dtype: torch.dtype, *layout: bool
    ) -> Any:
        codes = Codes(values, scale, scheme, dtype, Layout(*layout))
        if private.is_tracing_for_export():
            return ReadOnly(codes.read, codes.shape, dtype, values.device)
        self = private.make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=values.device)
        self.codes, self.is_view = codes, False
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def belong_to(self, layer: torch.nn.Module, name: str) -> None:
        self.codes.layer, self.codes.name = layer, name
        # With this `swap_tensors` raises. It would change this object, and not the layer.
        self._pin = weakref.ref(self)

    def _select(self, matrix: Tensor) -> Tensor:
        """This view of `matrix`."""
        if not self.is_view:
            return matrix
        if matrix.dtype != self.dtype:
            matrix = matrix.view(-1).view(self.dtype)
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def _read(self) -> Tensor:
        return self._select(self.codes.read())

    def _view_like(self, like: Tensor) -> "QuantizedWeight":
        with torch.inference_mode(self.is_inference()):  # as any view is
            return _view(self.codes, like.shape, like.stride(), like.storage_offset(), like.dtype)

    @classmethod
    @private.disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Where autograd is off, operators such as `to` arrive whole, and may or may not be views.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if operator.is_view and isinstance(args[0], cls):
            weight, matrix = args[0], args[0].codes
            blank = torch.empty(matrix.shape, dtype=matrix.dtype, device="meta")
            views = operator(weight._select(blank), *args[1:], **kwargs)
            return private.pytree.tree_map_only(Tensor, weight._view_like, views)
        if written := _among(private.written_arguments(operator, args, kwargs)):
            return _write(operator, args, kwargs, written)
        if operator.namespace == "c10d" and _among(args[0]):  # these do not declare their writes
            refuse(f"give {operator} `weight_codes` and `weight_scale`, or a clone")
        args, kwargs = private.pytree.tree_map_only(cls, cls._read, (args, kwargs))
        return operator(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"data must be a tensor, got {type(value).__name__}")
        if self.is_same(value):  # as after `weight.data += delta`
            return
        if self.is_view:
            refuse("`data` was assigned to a view of it: use `copy_`")
        layer = self.codes.layer
        if (value.shape, value.device) == (self.shape, self.device):
            self.codes.write(value.detach())
            if layer is not None:
                layer._float_dtype = value.dtype
        elif layer is not None:
            floats = torch.nn.Parameter(value.detach().clone(), requires_grad=False)
            setattr(layer, self.codes.name, floats)
        else:
            refuse("`data` has another shape or device")

    def is_same(self, other: object) -> bool:
        """Whether `other` is the same view of the same codes."""
        return (
            isinstance(other, QuantizedWeight)
            and other.codes.values is self.codes.values
            and _layout(other) == _layout(self)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == private.PARAMETER_FLAG and value:  # `Parameter(weight)` gets floats of its own
            floats = torch.nn.Parameter(self.detach().clone(), self.requires_grad)
            torch.utils.swap_tensors(self, floats)
        else:
            super().__setattr__(name, value)

    # What follows reaches a tensor's memory without an operator.

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def apply_(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("call this method on a clone, and `copy_` the result")

    map_ = map2_ = apply_

    def hold_copy(self) -> None:
        """Gives this object real memory, for code that reads it by its address."""
        if torch.compiler.is_compiling() or private.is_fake(self) or private.active_fake_mode():
            return
        if (version := self.codes.version()) != self._copied_version:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                Tensor.data.__set__(self, self._read())  # type: ignore[attr-defined]
            self._copied_version = version

    def data_ptr(self) -> int:
        self.hold_copy()
        return super().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        self.hold_copy()
        return super().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        if not options.get("copy"):
            raise BufferError("the weight of a quantised layer has no floats to share: clone it")
        return self.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        return format(self.clone(), format_spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach().clone())

    # torch.compile takes a subclass apart with these.

    @property
    def _values_(self) -> Tensor:
        return self.codes.values

    @property
    def _scale_(self) -> Tensor:
        return self.codes.scale

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        view = (self.storage_offset(), self.dtype) if self.is_view else None
        codes = self.codes
        return ["_values_", "_scale_"], (codes.scheme, codes.dtype, *codes.layout, view)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, stride: Any) -> Tensor:
        *arguments, view = context
        whole = QuantizedWeight(inner["_values_"], inner["_scale_"], *arguments)
        return whole if view is None else _view(whole.codes, shape, stride, *view)


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _among(tree: Any) -> list[QuantizedWeight]:
    return [leaf for leaf in private.pytree.tree_leaves(tree) if isinstance(leaf, QuantizedWeight)]


def _view(codes: Codes, shape: Any, stride: Any, offset: Any, dtype: Any) -> QuantizedWeight:
    view: QuantizedWeight = private.make_wrapper_subclass(
        QuantizedWeight, shape, stride, offset, dtype=dtype, device=codes.values.device
    )
    view.codes, view.is_view = codes, True
    return view


def _write(operator: Any, args: Any, kwargs: Any, written: list[QuantizedWeight]) -> Any:
    """Runs `operator` on floats, and quantises those that it wrote to."""
    if torch.Tag.inplace_view in operator.tags:
        refuse(f"{operator} would change its shape or its memory")
    targets = {id(weight.codes.values): weight.codes for weight in written}
    matrices = {key: codes.read_for_writing() for key, codes in targets.items()}
    stand_ins: dict[int, tuple[Tensor, QuantizedWeight]] = {}

    def stand_in(weight: QuantizedWeight) -> Tensor:
        matrix = matrices.get(id(weight.codes.values))
        floats = weight._read() if matrix is None else weight._select(matrix)
        stand_ins[id(floats)] = floats, weight
        return floats

    args, kwargs = private.pytree.tree_map_only(QuantizedWeight, stand_in, (args, kwargs))
    result = operator(*args, **kwargs)
    if any(floats.shape != weight.shape for floats, weight in stand_ins.values()):
        refuse(f"{operator} would change its shape")
    for key, codes in targets.items():
        codes.write_and_keep(matrices[key])
    return private.pytree.tree_map_only(Tensor, lambda t: stand_ins.get(id(t), (t, t))[1], result)


def _before_data_is_assigned(tensor: Tensor, data: Tensor) -> Any:
    if isinstance(data, QuantizedWeight):
        data.hold_copy()
    return private.CHECKS_DATA_ASSIGNMENT.decompose(tensor, data)


# `parameter.data = layer.weight` takes the weight's memory, and would crash if there were none.
# This check is the only operator that it calls, and the key selects calls with a tensor subclass.
_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl(private.CHECKS_DATA_ASSIGNMENT, _before_data_is_assigned, "PythonTLSSnapshot")
