"""The hardware and the versions that a result belongs to."""

import functools
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jaxquant
from jaxquant import _core


def versions() -> dict[str, str]:
    """Of the packages that are installed. None of them is imported for this."""
    found = {"jaxquant": jaxquant.__version__, "python": platform.python_version()}
    for package in ("jax", "jaxlib", "numpy", "torch", "triton"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def processor() -> str:
    table = Path("/proc/cpuinfo")
    lines = table.read_text().splitlines() if table.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{models[0] if models else platform.machine()}, {threads} threads"


@functools.cache
def bytes_past_caches() -> int:
    """Twice the processor's caches, and at least 256 MiB, since a sandbox may hide them."""
    caches = {
        (folder.name, (folder / "shared_cpu_list").read_text()): (folder / "size").read_text()
        for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index[23]")
        if (folder / "size").exists() and (folder / "shared_cpu_list").exists()
    }
    return max(
        2 * sum(int(size.strip().removesuffix("K")) for size in caches.values()) << 10, 1 << 28
    )


def describe(device: str) -> dict[str, Any]:
    return {
        "device": device,
        "cpu": processor(),
        "cpu_kernels": _core.cpu_kernels(),
        "cuda": _core.cuda_version,
        "versions": versions(),
    }
