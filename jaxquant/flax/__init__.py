"""8-bit layers for Flax NNX models."""

from jaxquant._basics.extras import require

require("flax", "flax")

from jaxquant._models.conversion import Report  # noqa: E402
from jaxquant.flax._kernel import QuantizedKernel, QuantizedVariable  # noqa: E402
from jaxquant.flax._layers import (  # noqa: E402
    QuantizedEinsum,
    QuantizedLinear,
    QuantizedLinearGeneral,
)
from jaxquant.flax._models import quantize_model  # noqa: E402
from jaxquant.flax._refresh import requantize  # noqa: E402

__all__ = [
    "QuantizedEinsum",
    "QuantizedKernel",
    "QuantizedLinear",
    "QuantizedLinearGeneral",
    "QuantizedVariable",
    "Report",
    "quantize_model",
    "requantize",
]
