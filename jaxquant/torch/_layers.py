"""The 8-bit `Linear`."""

from collections.abc import Callable
from typing import Any, Self

import torch

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._models.conversion import quantized_class

_BUFFERS = ("weight_codes", "weight_scale")


class QuantizedLinear(torch.nn.Linear):
    """A `Linear` that multiplies in 8 bits. It takes `Linear`'s arguments, and a `scheme`.

    Its state is the buffers `weight_codes` `[N, K]` and `weight_scale` (float32), and `bias`.
    """

    scheme: str
    weight_codes: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, *args: Any, scheme: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt(jq.quantize_weight(self.weight.detach(), scheme, contract_axes=1), scheme)

    def _adopt(self, weight: jq.Quantized, scheme: str) -> None:
        """Puts `weight` in the place of the float parameter."""
        self._float_dtype = self.weight.dtype
        del self._parameters["weight"]
        self.scheme = scheme
        self.register_buffer("weight_codes", weight.values)
        self.register_buffer("weight_scale", weight.scale)

    @property
    def quantized_weight(self) -> jq.Quantized:
        return jq.Quantized(self.weight_codes, self.weight_scale, group=SCHEMES[self.scheme][1])

    def __getattr__(self, name: str) -> Any:
        # Code that reads a layer's weight, as some models do, gets a float copy.
        if name == "weight" and "weight_codes" in self._buffers:
            return jq.dequantize(self.quantized_weight, self._float_dtype)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "weight_codes" in vars(self).get("_buffers", ()):
            raise AttributeError(
                "the weight of a quantised layer cannot be set: set it before quantize_model, "
                "or name the layer in skip"
            )
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        device, out_dtype = input.device.type, None
        if device != "meta" and torch.is_autocast_enabled(device):
            out_dtype = torch.get_autocast_dtype(device)
        out: torch.Tensor = jq.linear(input, self.quantized_weight, self.bias, out_dtype=out_dtype)
        return out

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin move the codes and scales, but never cast them."""
        protected = {id(self._buffers[name]) for name in _BUFFERS}

        def apply(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in protected:
                return fn(tensor)
            result = fn(tensor.new_empty(0))
            return fn(tensor) if result.dtype == tensor.dtype else tensor.to(result.device)

        self._float_dtype = fn(self.weight_scale.new_empty(0, dtype=self._float_dtype)).dtype
        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # torch would cast another scheme's codes, and say nothing.
        for name in _BUFFERS:
            own, given = getattr(self, name), state_dict.get(prefix + name)
            if isinstance(given, torch.Tensor) and (given.dtype, given.shape) != (
                own.dtype,
                own.shape,
            ):
                errors = args[-1]
                errors.append(
                    f"{prefix}{name} is {given.dtype} {list(given.shape)}, but a layer in "
                    f"{self.scheme} of this size holds {own.dtype} {list(own.shape)}"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class made for a subclass has no name that pickle could import.
        if float_class := vars(type(self)).get("_float_class"):
            return _blank_layer, (float_class,), self.__getstate__()  # type: ignore[no-untyped-call]
        return super().__reduce_ex__(protocol)


def _blank_layer(float_class: type) -> Any:
    return object.__new__(quantized_class(float_class, QuantizedLinear))


# Pickles name these, so they go by the package's name and this file is free to move.
QuantizedLinear.__module__ = _blank_layer.__module__ = "jaxquant.torch"
