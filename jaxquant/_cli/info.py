"""`jaxquant info`: what was built, and which kernels each device gets."""

import argparse
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import jax

from jaxquant import _core
from jaxquant._cli.benchmark import machine

_SAMPLE_SHAPES = ((1, 4096, 4096), (128, 4096, 14336), (4096, 4096, 4096))
CPU_ONLY = "this build is CPU-only; for GPUs, install jaxquant again with nvcc on PATH"
NO_PLUGIN = (
    "there is a GPU, but JAX does not use it: install its CUDA plugin "
    "(pip install 'jax[cuda13]'), and leave JAX_PLATFORMS unset"
)


def _driver_lists_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.startswith("GPU")


def jax_misses_gpu() -> bool:
    return jax.default_backend() != "gpu" and (bool(_core.cuda_devices()) or _driver_lists_gpu())


def _plan_lines(device: int) -> Iterator[str]:
    schemes = (("int8", False, False), ("fp8", True, False), ("fp8-block", True, True))
    for m, n, k in _SAMPLE_SHAPES:
        for scheme, fp8, block_scaled in schemes:
            try:
                plan = _core.cuda_matmul_plan(device, m, n, k, fp8, block_scaled)
            except (ValueError, RuntimeError) as error:
                plan = f"none ({error})"
            yield f"  {f'{m}x{n}x{k} {scheme}':<26}{plan}"


def run(arguments: argparse.Namespace) -> int:
    print("versions:", ", ".join(" ".join(pair) for pair in machine.versions().items()))
    print("build:", f"CPU and CUDA {_core.cuda_version}" if _core.cuda_version else CPU_ONLY)
    print(f"CPU: {machine.processor()}\n  kernels: {_core.cpu_kernels()}")
    gpus = _core.cuda_devices()
    for index, (name, capability, multiprocessors, kernels) in enumerate(gpus):
        print(f"GPU {index}: {name}, sm_{capability}, {multiprocessors} multiprocessors")
        print(f"  kernels: {kernels}", *_plan_lines(index), sep="\n")
    if _core.cuda_version and not gpus:
        print("GPU: none found, or its driver is too old for this CUDA")
    print("JAX devices:", ", ".join(map(str, jax.devices())))
    print("  on platforms other than CPU and CUDA (TPU, ROCm), the same rules run as jax.numpy")
    if jax_misses_gpu():
        print(f"warning: {NO_PLUGIN}")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("info", help="what was built, and which kernels each device gets")
    parser.set_defaults(run=run)
