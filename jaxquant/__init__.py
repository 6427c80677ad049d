"""int8 and fp8 quantisation and scaled matrix products for JAX and PyTorch."""

from jaxquant import _moved, vllm_ops  # noqa: F401
from jaxquant._api.dot_general import dot_general
from jaxquant._api.exchange import to_jax, to_torch
from jaxquant._api.fused import add_rms_norm_quantize, rms_norm_quantize, silu_mul_quantize
from jaxquant._api.gated import gated_linear
from jaxquant._api.linear import linear
from jaxquant._api.matmul import scaled_matmul
from jaxquant._api.moe import moe
from jaxquant._api.packed import Packed, pack
from jaxquant._api.quantize import dequantize, quantize
from jaxquant._api.quantized import Quantized
from jaxquant._api.ragged import ragged_linear
from jaxquant._api.ragged_dot import ragged_dot
from jaxquant._api.weights import quantize_weight
from jaxquant._basics.groups import PER_COLUMN, PER_ROW, PER_TENSOR
from jaxquant._jax.kernels import export_checks
from jaxquant._jax.policies import products_saveable
from jaxquant._transform.function import quantize_fn
from jaxquant._transform.params import quantize_params
from jaxquant._transform.refresh import requantize

__version__ = "0.1.0"

__all__ = [
    "PER_COLUMN",
    "PER_ROW",
    "PER_TENSOR",
    "Packed",
    "Quantized",
    "add_rms_norm_quantize",
    "dequantize",
    "dot_general",
    "export_checks",
    "gated_linear",
    "linear",
    "moe",
    "pack",
    "products_saveable",
    "quantize",
    "quantize_fn",
    "quantize_params",
    "quantize_weight",
    "ragged_dot",
    "ragged_linear",
    "requantize",
    "rms_norm_quantize",
    "scaled_matmul",
    "silu_mul_quantize",
    "to_jax",
    "to_torch",
    "vllm_ops",
]
