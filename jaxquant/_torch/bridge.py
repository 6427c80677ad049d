"""Runs an operation on real torch tensors, through DLPack."""

import contextvars
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from jaxquant import _core
from jaxquant._ops.framework import NO_CUDA_MESSAGE
from jaxquant._ops.matmul import ALIGNMENT
from jaxquant._ops.operation import Input, NoOptions, Operation, Outputs, Spec, spec_of
from jaxquant._ops.weights import TRANSPOSE

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"jaxquant needs torch 2.11 or later, found {torch.__version__}")

_BRIDGE = _core.Bridge(torch.Tensor)

Tensors = Sequence[torch.Tensor | None]
Launch = tuple[str, Tensors, Tensors, dict[str, Any]]  # a name, inputs, outputs and options

RECORDED: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("log", default=None)


def apply_rule(operation: Operation, options: Any, inputs: Tensors) -> Outputs:
    named = zip(operation.inputs, inputs, strict=True)
    return operation.rule(options, **{name: spec_of(t) for name, t in named if t is not None})


def allocate(specs: Iterable[Spec | None], like: torch.Tensor) -> list[torch.Tensor | None]:
    return [
        None if spec is None else like.new_empty(spec.shape, dtype=getattr(torch, spec.dtype))
        for spec in specs
    ]


def has_even_rows(tensor: torch.Tensor) -> bool:
    """Whether the rows are contiguous and one stride steps through them all."""
    if tensor.is_contiguous():
        return True
    axes = [pair for pair in zip(tensor.shape[:-1], tensor.stride(), strict=False) if pair[0] != 1]
    return tensor.stride(-1) == 1 and all(
        outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)
    )


def is_column_major(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and tensor.stride(0) == 1 and not tensor.is_contiguous()


def pick(stack: torch.Tensor, index: torch.Tensor | None) -> torch.Tensor:
    """A copy of the matrix that a kernel would read with this index."""
    if index is None:
        return stack
    return stack.index_select(0, index.clamp(0, stack.shape[0] - 1).reshape(1))[0]


def _feeds_tensor_cores(codes: torch.Tensor) -> bool:
    if codes.is_cpu or codes.shape[-1] % ALIGNMENT:  # an odd K is aligned natively, in scratch
        return True
    strides = [
        step for size, step in zip(codes.shape[:-1], codes.stride(), strict=False) if size > 1
    ]
    return codes.data_ptr() % ALIGNMENT == 0 and all(
        step >= codes.shape[-1] and step % ALIGNMENT == 0 for step in strides
    )


def _readable(declared: Input, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if kernels can read it where it is, and otherwise a copy."""
    if tensor.is_neg():  # DLPack has no such flag
        tensor = tensor.resolve_neg()
    if tensor.data_ptr() % tensor.element_size():  # as in some memory-mapped checkpoints
        return tensor.clone(memory_format=torch.contiguous_format)
    if not declared.strided:
        return tensor.contiguous()
    if has_even_rows(tensor) and (not declared.aligned or _feeds_tensor_cores(tensor)):
        return tensor
    if is_column_major(tensor) and tensor.element_size() == 1:  # torch is slow at this one
        return run(TRANSPOSE, NoOptions(), [tensor.T])[0]
    return tensor.clone(memory_format=torch.contiguous_format)


def launch(operation: Operation, options: Any, inputs: Tensors, outputs: Tensors) -> None:
    """Writes into `outputs`: the results and then the scratch arrays, each with even rows."""
    readable = [
        None if tensor is None else _readable(declared, tensor)
        for declared, tensor in zip(operation.inputs.values(), inputs, strict=True)
    ]
    if _core.cuda_version is None and any(t is not None and t.is_cuda for t in readable):
        raise ValueError(NO_CUDA_MESSAGE)
    if (launches := RECORDED.get()) is not None:
        launches.append((operation.name, readable, outputs, options._asdict()))
    _BRIDGE.run(operation.name, (*readable, *outputs), options._asdict())


def run(operation: Operation, options: Any, inputs: Tensors) -> list[torch.Tensor]:
    """Returns the results that this call has."""
    outputs = apply_rule(operation, options, inputs)
    assert inputs[0] is not None
    results = allocate(outputs.results, inputs[0])
    launch(operation, options, inputs, results + allocate(outputs.scratch, inputs[0]))
    return [result for result in results if result is not None]
