"""vLLM's quantisers and scaled products, by its names, for JAX arrays and torch tensors."""

from jaxquant.vllm_ops._onednn import (
    create_onednn_mm,
    create_onednn_scaled_mm,
    onednn_mm,
    onednn_scaled_mm,
)
from jaxquant.vllm_ops._products import cutlass_scaled_mm, cutlass_scaled_mm_azp, triton_scaled_mm
from jaxquant.vllm_ops._quantizers import (
    per_token_group_quant_fp8,
    scaled_fp8_quant,
    scaled_int8_quant,
)

__all__ = [
    "create_onednn_mm",
    "create_onednn_scaled_mm",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "onednn_mm",
    "onednn_scaled_mm",
    "per_token_group_quant_fp8",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "triton_scaled_mm",
]
