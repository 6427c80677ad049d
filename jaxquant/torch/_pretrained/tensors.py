"""A checkpoint's arrays as tensors, in forms that transformers can split, join and stack."""

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import ACTIVATION_BLOCK, BLOCK, WEIGHT_BLOCK
from jaxquant._basics.types import Array
from jaxquant.torch._codes import AS_LINEAR


def from_numpy(array: Array) -> Tensor:
    """Also in the dtypes that NumPy itself lacks."""
    data = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).view(array.shape)


def to_numpy(tensor: Tensor) -> Array:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return data.view(jnp.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def row_scales(weight: jq.Quantized) -> Tensor:
    """The scales of each row, which can follow the rows wherever they are moved."""
    scale: Tensor = weight.scale
    if weight.group == WEIGHT_BLOCK:
        return scale.repeat_interleave(BLOCK, -2)[..., : weight.shape[-2], :]
    return scale.expand(*weight.shape[:-1], 1)


def from_rows(values: Tensor, scales: Tensor, scheme: str) -> tuple[jq.Quantized, bool]:
    """The reverse. If rows have left their blocks, it quantises them again, and says so."""
    values, group = values.contiguous(), SCHEMES[scheme][1]
    kept = scales[..., ::BLOCK, :] if group == WEIGHT_BLOCK else scales
    weight = jq.Quantized(values, kept.contiguous(), group=group)
    if row_scales(weight).equal(scales):
        return weight, False
    floats = jq.dequantize(jq.Quantized(values, scales.contiguous(), group=ACTIVATION_BLOCK))
    return AS_LINEAR.quantize(floats, scheme), True
