"""The `jaxquant` command."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax

from jaxquant import _commands, _core
from jaxquant._bench import command, machine
from jaxquant._bench.suites import SUITES, cases_of
from jaxquant._commands.arguments import UsageError, writable_file
from jaxquant._extras import MissingExtraError
from jaxquant.checkpoint._source import CheckpointError, UnreachableError

_SAMPLE_SHAPES = ((1, 4096, 4096), (128, 4096, 14336), (4096, 4096, 4096))
_CPU_ONLY = "this build is CPU-only; for GPUs, install jaxquant again with nvcc on PATH"
_NO_PLUGIN = (
    "there is a GPU, but JAX does not use it: install its CUDA plugin "
    "(pip install 'jax[cuda13]'), and leave JAX_PLATFORMS unset"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _driver_lists_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.startswith("GPU")


def _jax_misses_gpu() -> bool:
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


def _info(arguments: argparse.Namespace) -> int:
    print("versions:", ", ".join(" ".join(pair) for pair in machine.versions().items()))
    print("build:", f"CPU and CUDA {_core.cuda_version}" if _core.cuda_version else _CPU_ONLY)
    print(f"CPU: {machine.processor()}\n  kernels: {_core.cpu_kernels()}")
    gpus = _core.cuda_devices()
    for index, (name, capability, multiprocessors, kernels) in enumerate(gpus):
        print(f"GPU {index}: {name}, sm_{capability}, {multiprocessors} multiprocessors")
        print(f"  kernels: {kernels}", *_plan_lines(index), sep="\n")
    if _core.cuda_version and not gpus:
        print("GPU: none found, or its driver is too old for this CUDA")
    print("JAX devices:", ", ".join(map(str, jax.devices())))
    print("  on platforms other than CPU and CUDA (TPU, ROCm), the same rules run as jax.numpy")
    if _jax_misses_gpu():
        print(f"warning: {_NO_PLUGIN}")
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    for name in arguments.suites:
        if name not in SUITES:
            raise UsageError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    path = None if arguments.json is None else writable_file("--json", arguments.json)
    setting = command.find_setting()
    if setting.gpu and _core.cuda_version is None:
        raise UsageError(f"{_CPU_ONLY}, or set JAX_PLATFORMS=cpu")
    cases = cases_of(arguments.suites or SUITES, setting)
    if not cases:
        raise UsageError("the cpu suite runs only on the CPU: set JAX_PLATFORMS=cpu")
    chosen = [case for case in cases if arguments.match in case.name]
    if not chosen:
        raise UsageError(f"no case matches {arguments.match!r}; one is named {cases[0].name!r}")
    if _jax_misses_gpu():
        print(f"warning: {_NO_PLUGIN}", file=sys.stderr)
    return 0 if command.run(setting, cases, chosen, path) else 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxquant", description="int8 and fp8 quantisation and matrix products")
    commands = parser.add_subparsers(required=True)

    info = commands.add_parser("info", help="what was built, and which kernels each device gets")
    info.set_defaults(run=_info)

    bench = commands.add_parser(
        "bench", help="time this package beside its peers, on this machine", allow_abbrev=False
    )
    bench.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)"
    )
    bench.add_argument(
        "--match", default="", metavar="TEXT", help="only cases with TEXT in the name"
    )
    bench.add_argument("--json", metavar="FILE", help="also write the results to FILE")
    bench.set_defaults(run=_bench)

    _commands.add_parsers(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # JAX would otherwise take most of the GPU's memory, which torch and others need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        arguments = _parser().parse_args(argv)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except (UsageError, CheckpointError, MissingExtraError) as error:
        print(f"jaxquant: {error}", file=sys.stderr)
        return 3 if isinstance(error, UnreachableError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, and Python's last flush would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
