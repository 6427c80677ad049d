"""8-bit layers for torch models.

Importing this also registers vLLM's in-place quantisers under `torch.ops.jaxquant`.
"""

from jaxquant._basics.extras import require

require("torch", "torch")

from jaxquant._models.conversion import Report  # noqa: E402
from jaxquant.torch import _operators  # noqa: E402, F401
from jaxquant.torch._extended import _blank_replacement  # noqa: E402, F401
from jaxquant.torch._layers import (  # noqa: E402, F401
    QuantizedLinear,
    _blank_layer,
    _restore_floats,
)
from jaxquant.torch._models import quantize_model  # noqa: E402
from jaxquant.torch._pretrained import from_pretrained, save_pretrained  # noqa: E402

__all__ = ["QuantizedLinear", "Report", "from_pretrained", "quantize_model", "save_pretrained"]
