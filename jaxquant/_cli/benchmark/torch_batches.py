"""Batches of torch calls, and torch's profiler as a tracer. It sees JAX's kernels too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxquant._cli.benchmark.clock import FLUSHED_BYTES, Activity, Batch, Tracer

ArgumentSets = Sequence[Sequence[Any]]


def eager_batch(function: Callable[..., Any], argument_sets: ArgumentSets) -> Batch:
    """Calls `function` on each set of CPU tensors."""
    return Batch(lambda: [function(*arguments) for arguments in argument_sets], len(argument_sets))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graph_batch(function: Callable[..., Any], argument_sets: ArgumentSets) -> Batch:
    """Captures a call of `function` on each set of GPU tensors, in one CUDA graph."""
    stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Refusals, compilation and the stream's cuBLAS workspace must all come before the capture.
        function(*argument_sets[0])
        # In a stricter mode, JAX freeing a buffer or polling an event would spoil the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            results = [function(*arguments) for arguments in argument_sets]

    def run(_kept_alive: ArgumentSets = argument_sets) -> list[Any]:
        graph.replay()
        torch.cuda.synchronize()
        return results

    return Batch(run, len(argument_sets))


def _record(work: Callable[[], None]) -> list[Activity]:
    profile = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
    with profile:
        work()
    assert profile.kineto_results is not None
    # The raw events: building torch's own tables from them takes longer than the work.
    return [
        Activity(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in profile.kineto_results.events()
        if event.device_type().name == "CUDA"
    ]


@functools.cache
def _ballast() -> torch.Tensor:
    return torch.zeros(4096, FLUSHED_BYTES // 4096 // 2, dtype=torch.int16, device="cuda")


def _separate() -> None:
    _ballast().amin(dim=1)  # nothing else here reduces int16
    torch.cuda.synchronize()


TRACER = Tracer(_record, _separate)
