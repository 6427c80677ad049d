"""Reads Hugging Face checkpoints: W8A8 ones as vLLM serves them, and float ones."""

from dataclasses import dataclass
from typing import Any

from jaxquant._api.quantize import QuantizeKeywords
from jaxquant._api.quantized import Quantized
from jaxquant._basics.extras import progress
from jaxquant._basics.types import Array
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._source import CheckpointError, Source, SourceLike

__all__ = ["Checkpoint", "CheckpointError", "load"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Checkpoint:
    """What `load` returns.

    Attributes:
        config: the contents of `config.json`.
        tensors: JAX arrays by name. An 8-bit weight is a `Quantized` that holds its scales:
            `[N, K]`, or `[E, N, K]` for fused experts.
        activations: for each 8-bit weight's name, the keywords that make `linear` quantise its
            input as the checkpoint asks: `linear(x, tensors[name], **activations[name])`.
    """

    config: dict[str, Any]
    tensors: dict[str, Array | Quantized]
    activations: dict[str, QuantizeKeywords]

    def __repr__(self) -> str:
        return f"Checkpoint({len(self.tensors)} tensors, {len(self.activations)} in 8 bits)"


def load(source: SourceLike, *, revision: str | None = None) -> Checkpoint:
    """Loads a folder, or a model on the Hugging Face Hub, onto JAX's default device.

    `revision` is a branch, a tag or a commit on the Hub.

    Raises:
        CheckpointError: a file is damaged or missing, or asks for a feature that jaxquant lacks.
    """
    reader = Reader(Source(source, revision))
    return Checkpoint(
        config=reader.config,
        tensors={name: reader.tensor(name) for name in progress(reader.names, "Loading")},
        activations={name: reader.activations(name) for name in reader.schemes},
    )
