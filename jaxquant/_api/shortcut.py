"""Hands a product of torch tensors to the code that can skip its checks."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from jaxquant._api.quantized import Quantized
from jaxquant._basics.types import Array


def run_product(function: Callable[..., Array], a: Any, *others: Any) -> Array:
    """Calls `function(a, b, bias, out_dtype, fast_accum, index)`."""
    torch = sys.modules.get("torch")
    first = a.values if type(a) is Quantized else a
    if torch is None or type(first) is not torch.Tensor or torch.compiler.is_compiling():
        return function(a, *others)
    return _replayer()(function, a, *others)


@functools.cache
def _replayer() -> Callable[..., Array]:
    from jaxquant._api.torch_replay import run_or_replay

    return run_or_replay
