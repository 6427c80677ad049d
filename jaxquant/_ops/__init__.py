"""The native operations, each described once for both frameworks. csrc/ops is the other half."""

from jaxquant._ops.matmul import LINEAR, SCALED_MATMUL
from jaxquant._ops.panels import PANEL_MATMUL
from jaxquant._ops.quantize import DEQUANTIZE, QUANTIZE
from jaxquant._ops.weights import SUM_ROWS, TRANSPOSE

__all__ = [
    "DEQUANTIZE",
    "LINEAR",
    "OPERATIONS",
    "PANEL_MATMUL",
    "QUANTIZE",
    "SCALED_MATMUL",
    "SUM_ROWS",
    "TRANSPOSE",
]

OPERATIONS = (QUANTIZE, DEQUANTIZE, SCALED_MATMUL, LINEAR, SUM_ROWS, TRANSPOSE, PANEL_MATMUL)
