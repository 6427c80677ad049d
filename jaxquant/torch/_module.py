"""What every 8-bit layer does with its weights: hold them, show them as floats, move and load."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.types import FLOATS, dtype_name
from jaxquant.torch._codes import AS_LINEAR, Layout
from jaxquant.torch._transformers import guard_save_pretrained
from jaxquant.torch._weight import QuantizedWeight

# The keywords of `quantize` that are tensors, and the buffers that hold them.
STATIC_INPUTS = {"scale": "input_scale", "zero_point": "input_zero_point"}


class QuantizedModule(torch.nn.Module):
    """Holds each float parameter NAME of `_layouts` as the buffers NAME_codes and NAME_scale."""

    scheme: str
    _layouts: Mapping[str, Layout] = {"weight": AS_LINEAR}
    _keywords: Mapping[str, Any] | None = None  # for the input, where a checkpoint asks for any
    _is_being_loaded = False

    def _adopt(self, weights: Mapping[str, jq.Quantized], scheme: str) -> None:
        """Puts `weights` in the place of the float parameters."""
        self.scheme = scheme
        for name, weight in weights.items():
            self._float_dtype = getattr(self, name).dtype
            del self._parameters[name]
            self.register_buffer(f"{name}_codes", weight.values)
            self.register_buffer(f"{name}_scale", weight.scale)
        guard_save_pretrained(QuantizedModule)

    def _quantized(self, name: str) -> jq.Quantized:
        values, scale = getattr(self, f"{name}_codes"), getattr(self, f"{name}_scale")
        return jq.Quantized(values, scale, group=SCHEMES[self.scheme][1])

    def _input_keywords(self) -> dict[str, Any]:
        keywords = dict(self._keywords or {})
        for keyword, name in STATIC_INPUTS.items():
            if name in self._buffers:
                keywords[keyword] = self._buffers[name]
        return keywords

    def _buffer_names(self) -> list[str]:
        names = [f"{name}_{part}" for name in self._layouts for part in ("codes", "scale")]
        static = () if self._keywords is None else STATIC_INPUTS.values()
        return names + [name for name in static if name in self._buffers]

    def __getattr__(self, name: str) -> Any:
        if name not in self._layouts or f"{name}_codes" not in self._buffers:
            return super().__getattr__(name)
        layout = self._layouts[name]
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return layout.as_floats(jq.dequantize(self._quantized(name), self._float_dtype))
        values, scale = getattr(self, f"{name}_codes"), getattr(self, f"{name}_scale")
        weight = QuantizedWeight(values, scale, self.scheme, self._float_dtype, *layout)
        if not torch.compiler.is_compiling() and isinstance(weight, QuantizedWeight):
            weight.belong_to(self, name)
            if self._is_being_loaded:  # or transformers would draw random values for it
                weight._is_hf_initialized = True
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._layouts or f"{name}_codes" not in vars(self).get("_buffers", ()):
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedWeight) and value.is_same(getattr(self, name)):
            pass  # as after `layer.weight += delta`
        elif isinstance(value, torch.nn.Parameter) and is_subclassed(self):
            return_to_float(self, value)
        else:
            raise AttributeError(
                f"the {name} of a quantised layer cannot be set: use {name}.copy_, set it before "
                "quantize_model, or name the layer in skip"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        guard_save_pretrained(QuantizedModule)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin move the codes and scales, but never cast them."""
        protected = [getattr(self, name) for name in self._buffer_names()]

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in protected):
                return fn(tensor)
            result = fn(tensor.new_empty(0))
            return fn(tensor) if result.dtype == tensor.dtype else tensor.to(result.device)

        self._float_dtype = fn(protected[0].new_empty(0, dtype=self._float_dtype)).dtype
        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        errors = args[-1]
        for name, layout in self._layouts.items():
            if not holds_floats(state_dict, prefix + name):
                continue
            floats = state_dict.pop(prefix + name).detach()  # from torch's copy of the state
            if floats.shape != (shape := getattr(self, name).shape):
                errors.append(f"{prefix}{name} has shape {list(floats.shape)}, not {list(shape)}")
                return
            floats = floats if dtype_name(floats.dtype) in FLOATS else floats.float()
            weight = layout.quantize(floats, self.scheme)
            state_dict[f"{prefix}{name}_codes"] = weight.values
            state_dict[f"{prefix}{name}_scale"] = weight.scale
            for static in set(STATIC_INPUTS.values()).intersection(self._buffer_names()):
                state_dict.setdefault(prefix + static, getattr(self, static))
        # torch would cast another scheme's codes, and say nothing.
        for name in self._buffer_names():
            own, given = getattr(self, name), state_dict.get(prefix + name)
            if isinstance(given, Tensor) and (given.dtype, given.shape) != (own.dtype, own.shape):
                errors.append(
                    f"{prefix}{name} is {given.dtype} {list(given.shape)}, but a layer in "
                    f"{self.scheme} of this size holds {own.dtype} {list(own.shape)}"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *args)


def holds_floats(state: Any, key: str) -> bool:
    """Whether `state` has a float layer's weight there. An 8-bit one would need its scales."""
    weight = state.get(key)
    return (
        isinstance(weight, Tensor)
        and weight.is_floating_point()
        and weight.itemsize > 1
        and f"{key}_codes" not in state
    )


def is_subclassed(layer: torch.nn.Module) -> bool:
    """Whether `quantize_model` made this layer from a subclass of `Linear` that calls `super`."""
    return "_float_class" in vars(type(layer))


def return_to_float(layer: Any, weight: torch.nn.Parameter) -> None:
    """Undoes the conversion of a subclass's layer."""
    for name in (*layer._buffer_names(), "scheme", "_float_dtype"):
        delattr(layer, name)
    vars(layer).pop("_keywords", None)
    layer.__class__ = layer._float_class
    layer.weight = weight
    for name in [name for name in layer._parameters if name != "weight"]:
        layer._parameters[name] = layer._parameters.pop(name)  # optimisers' states rely on order
