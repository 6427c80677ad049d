"""The 8-bit `Linear`."""

from collections.abc import Callable
from typing import Any, Self

import torch

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.types import FLOATS, dtype_name
from jaxquant._models.conversion import quantized_class
from jaxquant._torch.private import is_any_autocast_enabled
from jaxquant.torch._eager import replay_linear
from jaxquant.torch._transformers import guard_save_pretrained
from jaxquant.torch._weight import QuantizedWeight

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
        guard_save_pretrained(QuantizedLinear)

    @property
    def quantized_weight(self) -> jq.Quantized:
        return jq.Quantized(self.weight_codes, self.weight_scale, group=SCHEMES[self.scheme][1])

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or "weight_codes" not in self._buffers:
            return super().__getattr__(name)
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return jq.dequantize(self.quantized_weight, self._float_dtype)
        weight = QuantizedWeight(
            self.weight_codes, self.weight_scale, self.scheme, self._float_dtype
        )
        if not torch.compiler.is_compiling() and isinstance(weight, QuantizedWeight):
            weight.belong_to(self)
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or "weight_codes" not in vars(self).get("_buffers", ()):
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedWeight) and value.is_same(self.weight):
            pass  # as after `layer.weight += delta`
        elif isinstance(value, torch.nn.Parameter) and is_subclassed(self):
            return_to_float(self, value)
        else:
            raise AttributeError(
                "the weight of a quantised layer cannot be set: use weight.copy_, set it before "
                "quantize_model, or name the layer in skip"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        guard_save_pretrained(QuantizedLinear)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        compiling, out_dtype = torch.compiler.is_compiling(), None
        if compiling or is_any_autocast_enabled():
            device = input.device.type
            if device != "meta" and torch.is_autocast_enabled(device):
                out_dtype = torch.get_autocast_dtype(device)
        # `Module.__getattr__` takes a microsecond for each of these.
        parameters, buffers = self._parameters, self._buffers
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if not compiling:
            operands = input, buffers.get("weight_codes"), buffers.get("weight_scale"), bias
            if (replayed := replay_linear(operands, self.scheme, out_dtype)) is not None:
                return replayed
        out: torch.Tensor = jq.linear(input, self.quantized_weight, bias, out_dtype=out_dtype)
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
        if _holds_floats(state_dict, prefix):
            floats = state_dict.pop(prefix + "weight").detach()  # from torch's copy of the state
            floats = floats if dtype_name(floats.dtype) in FLOATS else floats.float()
            weight = jq.quantize_weight(floats, self.scheme, contract_axes=1)
            state_dict[prefix + "weight_codes"] = weight.values
            state_dict[prefix + "weight_scale"] = weight.scale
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


def _holds_floats(state: Any, prefix: str) -> bool:
    """Whether `state` has a float layer's weight. An 8-bit one would need its scales."""
    weight = state.get(prefix + "weight")
    return (
        isinstance(weight, torch.Tensor)
        and weight.is_floating_point()
        and weight.itemsize > 1
        and prefix + "weight_codes" not in state
    )


def is_subclassed(layer: torch.nn.Module) -> bool:
    """Whether `quantize_model` made this layer from a subclass of `Linear`."""
    return "_float_class" in vars(type(layer))


def return_to_float(layer: Any, weight: torch.nn.Parameter) -> None:
    """Undoes the conversion of a subclass's layer."""
    del layer.weight_codes, layer.weight_scale, layer.scheme, layer._float_dtype
    layer.__class__ = layer._float_class
    layer.weight = weight
    for name in [name for name in layer._parameters if name != "weight"]:
        layer._parameters[name] = layer._parameters.pop(name)  # optimisers' states rely on order


def _restore_floats(model: torch.nn.Module, state: Any, prefix: str, *_: Any) -> None:
    """The first release left some subclasses in float. Its states load without being rounded."""
    if any(key.endswith("weight_codes") for key in state):
        for path, layer in model.named_modules(prefix=prefix.removesuffix(".")):
            if is_subclassed(layer) and _holds_floats(state, f"{path}." if path else ""):
                return_to_float(layer, torch.nn.Parameter(layer.weight.clone()))


# Pickles name these, so they go by the package's name and this file is free to move.
QuantizedLinear.__module__ = _blank_layer.__module__ = "jaxquant.torch"
_restore_floats.__module__ = "jaxquant.torch"
