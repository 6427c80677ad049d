"""Quantisation into tensors that the caller owns."""

import math

import torch

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantize import Request
from jaxquant._basics.types import check_dtype
from jaxquant._ops.framework import NO_GRADIENT_MESSAGE
from jaxquant._ops.operation import Spec, check_shape, spec_of
from jaxquant._ops.quantize import QUANTIZE
from jaxquant._torch import bridge
from jaxquant._torch.overlap import check_own_memory


class InPlaceCall:
    """A checked request whose results go into given tensors.

    `reads` and `writes` hold the caller's tensors by the names that errors give them. `writes` has
    the codes, and then a dynamic scale and zero point, of any shape with as many elements.
    """

    def __init__(
        self,
        request: Request,
        reads: dict[str, torch.Tensor | None],
        writes: dict[str, torch.Tensor | None],
    ) -> None:
        self._options = request.options
        self._inputs = [request.inputs.get(name) for name in QUANTIZE.inputs]
        self._specs = bridge.apply_rule(QUANTIZE, self._options, self._inputs).results
        self._reads = {name: tensor for name, tensor in reads.items() if tensor is not None}
        self._writes = {name: tensor for name, tensor in writes.items() if tensor is not None}
        self._check_outputs()
        if torch.is_grad_enabled() and any(t.requires_grad for t in self._reads.values()):
            raise TypeError(NO_GRADIENT_MESSAGE.format("quantisation into a given tensor"))

    def _check_outputs(self) -> None:
        input = self._reads["input"]
        framework_of("input", input, **self._writes)
        specs = [spec for spec in self._specs if spec is not None]
        (name, out), *scales = self._writes.items()
        shape = (*input.shape[:-1], specs[0].shape[-1])
        if input.ndim == 2 and out.ndim > 2 and math.prod(out.shape[:-1]) == input.shape[0]:
            shape = (*out.shape[:-1], shape[-1])  # vLLM's CPU code flattens only the input
        check_shape(name, spec_of(out), shape, [specs[0].dtype])
        for (name, tensor), spec in zip(scales, specs[1:], strict=False):
            check_dtype(name, tensor.dtype, [spec.dtype])
            if tensor.numel() != math.prod(spec.shape):
                raise ValueError(
                    f"{name} must have an element for each token, as in shape {spec.shape}; got "
                    f"{tuple(tensor.shape)}"
                )

    def _check_overlap(self) -> None:
        others = self._reads | self._writes
        for name, tensor in self._writes.items():
            del others[name]
            check_own_memory(name, tensor, others)

    def run(self) -> None:
        self._check_overlap()
        given = list(self._writes.values())
        written = [
            _writable(tensor, spec, codes=tensor is given[0])
            for tensor, spec in zip(given, self._specs, strict=False)
            if spec is not None
        ]
        absent = [None] * (len(self._specs) - len(written))
        bridge.launch(QUANTIZE, self._options, self._inputs, [*written, *absent])
        for tensor, result in zip(given, written, strict=True):
            if result.data_ptr() != tensor.data_ptr():
                tensor.copy_(result.view(tensor.shape))
        torch.autograd.graph.increment_version(given)


def without_padding(buffer: torch.Tensor, out: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """The rows that `input` fills of `out` or of its scales, which vLLM's fp8 calls may pad."""
    padded = out.ndim == input.ndim == 2 and out.shape[0] > input.shape[0]
    return buffer[: input.shape[0]] if padded and buffer.shape[:1] == out.shape[:1] else buffer


def _writable(tensor: torch.Tensor, spec: Spec, *, codes: bool) -> torch.Tensor:
    """The tensor's own memory if a kernel can write it where it is, and otherwise a temporary."""
    if not tensor.is_neg():
        if codes and bridge.has_even_rows(tensor):
            return tensor
        if tensor.is_contiguous():
            return tensor.view(spec.shape)
    return tensor.new_empty(spec.shape)
