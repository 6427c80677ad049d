"""Importing this registers vLLM's in-place quantisers under `torch.ops.jaxquant`."""

from jaxquant.torch import _operators  # noqa: F401

__all__: list[str] = []
