"""Keeps transformers from loading a quantised model's folder as a model with random weights."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

# transformers refuses a config that has no `quant_method`, but passes over a method that it does
# not know, and over weights that it cannot find.
_QUANTIZATION_CONFIG = {
    "saved_by": "jaxquant",
    "to_load": "build the model, call jaxquant.torch.quantize_model, and load the state",
}


def guard_save_pretrained(layer_class: type) -> None:
    """Makes `save_pretrained` mark the config of a model that holds a `layer_class`.

    It wraps transformers' own method, because a layer cannot know which models it is a part of.
    """
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _wrap(modeling.PreTrainedModel, layer_class)


@functools.cache
def _wrap(model_class: Any, layer_class: type) -> None:
    save = model_class.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as marks:
            for part in self.modules():  # a part, such as CLIP's text model, can be loaded alone
                if isinstance(part, model_class) and any(
                    isinstance(each, layer_class) for each in part.modules()
                ):
                    marks.enter_context(_marked(part.config))
            # transformers would take the codes of experts for their floats, and split them.
            if any(name.endswith("gate_up_proj_codes") for name, _ in self.named_buffers()):
                kwargs["save_original_format"] = False
            return save(self, *args, **kwargs)

    model_class.save_pretrained = save_pretrained


@contextlib.contextmanager
def _marked(config: Any) -> Iterator[None]:
    """Only while it is saved: a float model may share the config."""
    before = vars(config).get("quantization_config")
    config.quantization_config = dict(_QUANTIZATION_CONFIG)
    try:
        yield
    finally:
        del config.quantization_config
        if before is not None:
            config.quantization_config = before
