"""Pickles name the module of each class, so modules that have moved keep their old names too."""

import sys

from jaxquant._api import packed, quantized
from jaxquant._models import conversion

sys.modules["jaxquant._conversion"] = conversion
sys.modules["jaxquant._packed"] = packed
sys.modules["jaxquant._quantized"] = quantized
