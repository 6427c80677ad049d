"""An 8-bit weight on the host, as the reader gives it and the writer takes it."""

from typing import Any, NamedTuple

import jax

from jaxquant._api.quantize import QuantizeKeywords
from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import Group
from jaxquant._basics.types import Array


class Codes(NamedTuple):
    """The fields of a `Quantized`, in NumPy, and the keywords that quantise the layer's input."""

    values: Array
    scale: Array
    group: Group
    keywords: QuantizeKeywords


def on_device(stored: Any) -> Any:
    """A NumPy array, a `Codes` or a pair of them, as JAX's functions take it."""
    if isinstance(stored, Codes):
        return Quantized(jax.device_put(stored.values), stored.scale, group=stored.group)
    if isinstance(stored, tuple):
        return tuple(map(on_device, stored))
    return jax.device_put(stored)
