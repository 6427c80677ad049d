"""The 8-bit forms of layers that have a `forward` of their own: fused experts, and linear ones."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant.torch._codes import Layout
from jaxquant.torch._layers import QuantizedProduct
from jaxquant.torch._module import QuantizedModule

GATE_UP, DOWN = "gate_up_proj", "down_proj"  # transformers' names


class Form(NamedTuple):
    """What a layer was found to compute. Pickles hold these fields, in this order."""

    weight: str = "weight"
    bias: str = "bias"
    transposed: bool = False
    arguments: tuple[str, ...] = ()  # of the `forward` that is replaced; a `Linear` keeps its own
    activation: str | None = None  # which only experts have

    @property
    def layouts(self) -> dict[str, Layout]:
        if self.activation:
            return {GATE_UP: Layout(self.transposed, halves=True), DOWN: Layout(self.transposed)}
        return {self.weight: Layout(self.transposed)}


class _Replacement(QuantizedModule):
    _replaced: type
    _form: Form

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments of a call, which may use the float layer's names for them."""
        names = self._form.arguments
        if len(args) + len(kwargs) != len(names) or any(
            n not in kwargs for n in names[len(args) :]
        ):
            raise TypeError(f"{type(self).__name__} takes exactly {', '.join(names)}")
        return *args, *[kwargs[name] for name in names[len(args) :]]

    def __repr__(self) -> str:
        shapes = [f"{name}={list(getattr(self, name).shape)}" for name in self._layouts]
        return f"{type(self).__name__}({', '.join(shapes)}, scheme={self.scheme!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_replacement, (self._replaced, *self._form), self.__getstate__()  # type: ignore[no-untyped-call]


class _LinearLike(_Replacement, QuantizedProduct):
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return QuantizedProduct.forward(self, *(self._in_order(args, kwargs) if kwargs else args))


class QuantizedExperts(_Replacement):
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, ids, weights = self._in_order(args, kwargs)
        values, scale = self.gate_up_proj_codes, self.gate_up_proj_scale
        group = SCHEMES[self.scheme][1]
        gate, up = [jq.Quantized(values[half], scale[half], group=group) for half in (0, 1)]
        keywords = {"activation": self._form.activation, **self._input_keywords()}
        out: Tensor = jq.moe(x, (gate, up), self._quantized(DOWN), ids, weights, **keywords)
        return out


@functools.cache
def replacement_class(cls: type, form: Form) -> Any:
    """It is still a `cls`, since PEFT and transformers go by a layer's class."""
    fields = {
        "__module__": cls.__module__,
        "_replaced": cls,
        "_form": form,
        "_layouts": form.layouts,
        "_names": (form.weight, f"{form.weight}_codes", f"{form.weight}_scale", form.bias),
    }
    base = QuantizedExperts if form.activation else _LinearLike
    return type(f"Quantized{cls.__name__}", (base, cls), fields)


def _blank_replacement(cls: type, *form: Any) -> Any:
    return object.__new__(replacement_class(cls, Form(*form)))


_blank_replacement.__module__ = "jaxquant.torch"  # which is where pickles look for it
