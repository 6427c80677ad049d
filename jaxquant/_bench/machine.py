"""The hardware and the versions that a result belongs to."""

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
    return f"{models[0] if models else platform.machine()}, {os.cpu_count()} threads"


def describe(device: str) -> dict[str, Any]:
    return {
        "device": device,
        "cpu": processor(),
        "cuda": _core.cuda_version,
        "versions": versions(),
    }
