"""A Llama decoder in JAX, on the fused 8-bit operations."""

from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import DTypeLike
from jaxquant.checkpoint._source import Source, SourceLike
from jaxquant.llama._loading import open_llama, read_llama
from jaxquant.llama._model import Cache, Llama

__all__ = ["Cache", "Llama", "load"]


def load(
    source: SourceLike,
    scheme: str | None = None,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> Llama:
    """Loads a Llama checkpoint, from a folder or the Hugging Face Hub, onto JAX's default device.

    Args:
        scheme: `"int8"`, `"fp8"` or `"fp8-block"` quantises a float checkpoint as it is read.
            Without it, the checkpoint runs as it is stored.
        dtype: of the activations and the float weights. By default, that of the embedding.
        revision: a branch, a tag or a commit on the Hub.
    """
    if scheme is not None:
        check_scheme(scheme)
    opened = open_llama(Source(source, revision), to_quantize=scheme is not None)
    return read_llama(*opened, scheme, dtype)
