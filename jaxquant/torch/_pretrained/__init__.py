"""transformers' models, from and to W8A8 checkpoints. The first call imports transformers."""

import os
from typing import Any

from jaxquant._api.weights import check_scheme
from jaxquant._basics.extras import require
from jaxquant.checkpoint._source import SourceLike


def from_pretrained(source: SourceLike, scheme: str | None = None, **as_transformers: Any) -> Any:
    """Loads a transformers model whose linear layers and experts run in 8 bits.

    Args:
        source: a folder, or a model on the Hugging Face Hub.
        scheme: `None` for a W8A8 checkpoint, whose codes and activations are used as they are.
            For a float one, `"int8"`, `"fp8"` or `"fp8-block"`: each layer is quantised as it is
            read, apart from embeddings, heads and routers.
        as_transformers: such as `revision`, `dtype`, `device_map` or `attn_implementation`.

    Raises:
        CheckpointError: a file is damaged or missing, or asks for a feature that jaxquant lacks.
    """
    if scheme is not None:
        check_scheme(scheme)
    require("transformers", "transformers")
    from jaxquant.torch._pretrained.loading import load

    return load(source, scheme, as_transformers)


def save_pretrained(model: Any, folder: SourceLike) -> None:
    """Writes a quantised transformers model as compressed-tensors, into a new or empty folder.

    The folder appears whole, or not at all.
    """
    if not isinstance(model, require("transformers", "transformers").PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    from jaxquant.torch._pretrained.saving import save

    save(model, os.fspath(folder))


from_pretrained.__module__ = save_pretrained.__module__ = "jaxquant.torch"
