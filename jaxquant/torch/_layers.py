"""The 8-bit `Linear`."""

from typing import Any

import torch

import jaxquant as jq
from jaxquant._models.conversion import quantized_class
from jaxquant._torch.private import is_any_autocast_enabled
from jaxquant.torch._codes import AS_LINEAR
from jaxquant.torch._eager import replay_linear
from jaxquant.torch._module import QuantizedModule, holds_floats, is_subclassed, return_to_float


def _autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


class QuantizedProduct(QuantizedModule):
    """`x @ weight.T + bias` in 8 bits, whatever the layer calls those two."""

    _names = ("weight", "weight_codes", "weight_scale", "bias")

    @property
    def quantized_weight(self) -> jq.Quantized:
        return self._quantized(self._names[0])

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        compiling = torch.compiler.is_compiling()
        out_dtype = _autocast_dtype(input) if compiling or is_any_autocast_enabled() else None
        # `Module.__getattr__` takes a microsecond for each of these.
        parameters, buffers, (_, codes, scale, name) = self._parameters, self._buffers, self._names
        bias = parameters[name] if name in parameters else getattr(self, name, None)
        keywords = {}
        if self._keywords is not None:
            keywords = self._input_keywords()
        elif not compiling:
            operands = input, buffers.get(codes), buffers.get(scale), bias
            if (replayed := replay_linear(operands, self.scheme, out_dtype)) is not None:
                return replayed
        weight = self.quantized_weight
        out: torch.Tensor = jq.linear(input, weight, bias, out_dtype=out_dtype, **keywords)
        return out


class QuantizedLinear(QuantizedProduct, torch.nn.Linear):
    """A `Linear` that multiplies in 8 bits. It takes `Linear`'s arguments, and a `scheme`.

    Its state is the buffers `weight_codes` `[N, K]` and `weight_scale` (float32), and `bias`.
    """

    weight_codes: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, *args: Any, scheme: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt({"weight": AS_LINEAR.quantize(self.weight.detach(), scheme)}, scheme)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class made for a subclass has no name that pickle could import.
        if float_class := vars(type(self)).get("_float_class"):
            return _blank_layer, (float_class,), self.__getstate__()  # type: ignore[no-untyped-call]
        return super().__reduce_ex__(protocol)


def _blank_layer(float_class: type) -> Any:
    return object.__new__(quantized_class(float_class, QuantizedLinear))


def _restore_floats(model: torch.nn.Module, state: Any, prefix: str, *_: Any) -> None:
    """The first release left some subclasses in float. Its states load without being rounded."""
    if any(key.endswith("weight_codes") for key in state):
        for path, layer in model.named_modules(prefix=prefix.removesuffix(".")):
            if is_subclassed(layer) and holds_floats(state, f"{path}.weight".lstrip(".")):
                return_to_float(layer, torch.nn.Parameter(layer.weight.clone()))


# Pickles name these, so they go by the package's name and this file is free to move.
QuantizedLinear.__module__ = _blank_layer.__module__ = "jaxquant.torch"
_restore_floats.__module__ = "jaxquant.torch"
