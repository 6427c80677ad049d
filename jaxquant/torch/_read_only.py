"""What stands in for a `QuantizedWeight` in torch.export, which cannot trace that class."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxquant._torch import private
from jaxquant.torch._codes import refuse

_QUESTIONS = (
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device")),
)


class ReadOnly(Tensor):
    """Hands `read()` to each function that needs values, and raises if it wrote to them."""

    def __new__(cls, read: Callable[[], Tensor], shape: Any, dtype: Any, device: Any) -> Any:
        return private.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, read: Callable[[], Tensor], shape: Any, dtype: Any, device: Any) -> None:
        self._read = read

    @functools.cached_property
    def floats(self) -> Tensor:
        with torch.inference_mode(False):  # so that it counts writes
            return self._read()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _QUESTIONS:
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        leaves = private.pytree.tree_leaves((args, kwargs))
        read = [leaf.floats for leaf in leaves if isinstance(leaf, cls)]
        versions = list(map(private.version, read))
        args, kwargs = private.pytree.tree_map_only(cls, lambda t: t.floats, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function.__name__ == "__set__" or versions != list(map(private.version, read)):
            refuse("the model is being exported")

        def protect(tensor: Tensor) -> Tensor:
            if any(private.is_alias_of(tensor, each) for each in read):
                return cls(lambda: tensor, tensor.shape, tensor.dtype, tensor.device)
            return tensor

        return private.pytree.tree_map_only(Tensor, protect, result)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
