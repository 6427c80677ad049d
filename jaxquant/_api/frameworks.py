"""Finds the framework that a call's arrays belong to."""

import sys

import jax
import numpy as np

from jaxquant._basics.types import Array
from jaxquant._jax.adapter import JAX
from jaxquant._ops.framework import Framework


def _framework_of_array(name: str, array: Array) -> Framework:
    # Whoever holds a tensor has imported torch; a JAX user never does.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        from jaxquant._torch.adapter import TORCH

        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a sparse, nested or mkldnn one")
        return TORCH
    if isinstance(array, jax.Array | np.ndarray | np.generic):
        return JAX
    raise TypeError(
        f"{name} must be a JAX array, a NumPy array or a torch tensor, got {type(array).__name__}"
    )


def framework_of(name: str, array: Array, /, **others: Array | None) -> Framework:
    """The framework of `array`. The others must share it and its device, or be `None`."""
    framework = _framework_of_array(name, array)
    device = framework.device(array)
    for other_name, other in others.items():
        if other is None:
            continue
        if (found := _framework_of_array(other_name, other)) is not framework:
            raise TypeError(
                f"{other_name} is a {found.noun} but {name} is a {framework.noun}: "
                "pass arrays of one framework"
            )
        other_device = framework.device(other)
        if device is None:
            name, device = other_name, other_device
        elif other_device is not None and other_device != device:
            raise ValueError(
                f"{other_name} is on device {other_device} but {name} is on {device}: "
                "move them to one device"
            )
    return framework
