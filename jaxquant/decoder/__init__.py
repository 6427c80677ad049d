"""A reference decoder in JAX, on the fused 8-bit operations."""

from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import DTypeLike
from jaxquant.checkpoint._source import Source, SourceLike
from jaxquant.decoder._loading import open_decoder, read_decoder
from jaxquant.decoder._model import Cache, Decoder

__all__ = ["Cache", "Decoder", "load"]


def load(
    source: SourceLike,
    scheme: str | None = None,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> Decoder:
    """Loads a Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE onto JAX's default device.

    Args:
        source: a folder, or a model's name on the Hugging Face Hub.
        scheme: `"int8"`, `"fp8"` or `"fp8-block"` quantises a float checkpoint as it is read.
            Without it, the checkpoint runs as it is stored.
        dtype: of the activations and the float weights. By default, that of the embedding.
        revision: a branch, tag or commit on the Hub.
    """
    if scheme is not None:
        check_scheme(scheme)
    reader, config = open_decoder(Source(source, revision), to_quantize=scheme is not None)
    return read_decoder(reader, config, scheme, dtype)
