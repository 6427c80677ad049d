"""What takes the place of a float variable: a module that reads like it, and refuses writes."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxquant._basics.types import Array, Shape
from jaxquant._transform.weight import STATE_KEYS, QuantizedWeight

_ARRAY_ATTRIBUTES = {name for name in dir(jax.Array) if not name.startswith("_")}
# The ways in which an `nnx.Variable` is written to.
_VALUE_ATTRIBUTES = "value", "raw_value", "quantized"
_SETTERS = "set_value", "set_raw_value", "copy_from", "update_from_state", "replace"

READ_ONLY_MESSAGE = (
    "a quantised kernel cannot be assigned to, as it holds 8-bit codes and scales. Set the kernel "
    "of a float layer and then call quantize_model, or name this layer in quantize_model's skip"
)


class StandIn(nnx.Module):
    """It holds two variables, the codes and the scales, under its scheme's names."""

    scheme: str

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def value(self) -> Array:
        """The dequantised floats."""
        raise NotImplementedError

    def _weight(self) -> QuantizedWeight:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _VALUE_ATTRIBUTES:
            raise AttributeError(READ_ONLY_MESSAGE)
        # `nnx.update` would silently add another scheme's variables beside this one's.
        own = STATE_KEYS.get(vars(self).get("scheme", ""))
        if own and name not in own and any(name in names for names in STATE_KEYS.values()):
            raise ValueError(
                f"the state has kernel/{name}, but a kernel in {self.scheme} holds "
                f"{' and '.join(own)}. The model may be partly updated: build it again, with the "
                "state's scheme"
            )
        super().__setattr__(name, value)

    def _arrays(self) -> tuple[Array, Array]:
        codes, scale = (getattr(self, name).get_value() for name in STATE_KEYS[self.scheme])
        return codes, scale

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_value(self) -> Array:
        return self.value

    def __getitem__(self, index: Any) -> Array:
        return self.value[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(READ_ONLY_MESSAGE)

    def __jax_array__(self) -> Array:
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype)

    def __getattr__(self, name: str) -> Any:
        if name in _SETTERS:
            raise AttributeError(READ_ONLY_MESSAGE)
        if name not in _ARRAY_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.value, name)


def _forward_operator(name: str) -> None:
    def operator(kernel: StandIn, *other: Any) -> Array:
        return getattr(kernel.value, name)(*other)

    setattr(StandIn, name, operator)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    _forward_operator(f"__{_name}__")
    _forward_operator(f"__r{_name}__")
_forward_operator("__neg__")
_forward_operator("__abs__")
