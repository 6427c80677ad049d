"""The first names of `jaxquant.decoder`, from when it ran only Llama."""

import sys

from jaxquant.decoder import Cache, _config, _linear, _model, load
from jaxquant.decoder import Decoder as Llama

__all__ = ["Cache", "Llama", "load"]

# Pickles name the module of each class.
sys.modules["jaxquant.llama._config"] = _config
sys.modules["jaxquant.llama._linear"] = _linear
sys.modules["jaxquant.llama._model"] = _model
