"""Pickles name the module of each class, so modules that have moved keep their old names too."""

import sys

from jaxquant._api import packed, quantized
from jaxquant._models import conversion

sys.modules.update(
    {
        "jaxquant._conversion": conversion,
        "jaxquant._packed": packed,
        "jaxquant._quantized": quantized,
    }
)
