"""int8 and fp8 quantisation and scaled matrix products for JAX and PyTorch."""

from jaxquant import vllm_ops
from jaxquant._dot_general import dot_general
from jaxquant._exchange import to_jax, to_torch
from jaxquant._export import export_checks
from jaxquant._fused import add_rms_norm_quantize, rms_norm_quantize, silu_mul_quantize
from jaxquant._groups import PER_COLUMN, PER_ROW, PER_TENSOR
from jaxquant._linear import linear
from jaxquant._matmul import scaled_matmul
from jaxquant._packed import Packed, pack
from jaxquant._quantize import dequantize, quantize
from jaxquant._quantized import Quantized
from jaxquant._weights import quantize_weight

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
    "linear",
    "pack",
    "quantize",
    "quantize_weight",
    "rms_norm_quantize",
    "scaled_matmul",
    "silu_mul_quantize",
    "to_jax",
    "to_torch",
    "vllm_ops",
]
