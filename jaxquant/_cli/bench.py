"""`jaxquant bench`: chooses the cases, and hands them to `jaxquant._cli.benchmark`."""

import argparse
import os
import shlex
import sys
from typing import Any

from jaxquant import _core
from jaxquant._cli.arguments import UsageError, writable_file
from jaxquant._cli.benchmark import command, experts_suite, sweep_suite
from jaxquant._cli.benchmark.suites import SUITES, cases_of
from jaxquant._cli.info import CPU_ONLY, NO_PLUGIN, jax_misses_gpu

_VARIABLES_THAT_MOVE_TIMES = (
    "JAX_PLATFORMS",
    "JAXQUANT_CPU_LEVEL",
    "OMP_NUM_THREADS",
    "OMP_WAIT_POLICY",
    "XLA_FLAGS",
)


def _command_line(arguments: argparse.Namespace) -> str:
    """What repeats this run. The file's folder is left out, as it means nothing elsewhere."""
    words = ["jaxquant", "bench", *arguments.suites]
    if arguments.match:
        words += ["--match", arguments.match]
    if arguments.seed:
        words += ["--seed", str(arguments.seed)]
    if arguments.autotune:
        words.append("--autotune")
    if arguments.json:
        words += ["--json", os.path.basename(arguments.json)]
    given = (name for name in _VARIABLES_THAT_MOVE_TIMES if os.environ.get(name))
    return "".join(f"{name}={shlex.quote(os.environ[name])} " for name in given) + shlex.join(words)


def run(arguments: argparse.Namespace) -> int:
    for name in arguments.suites:
        if name not in SUITES:
            raise UsageError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    path = None if arguments.json is None else writable_file("--json", arguments.json)
    setting = command.find_setting()._replace(seed=arguments.seed, autotune=arguments.autotune)
    if setting.gpu and _core.cuda_version is None:
        raise UsageError(f"{CPU_ONLY}, or set JAX_PLATFORMS=cpu")
    if sweep_suite.SUITE in arguments.suites and not setting.torch:
        raise UsageError("the sweep needs torch, built for this device: install jaxquant[torch]")
    if experts_suite.SUITE in arguments.suites and setting.gpu and not setting.torch:
        raise UsageError("the experts suite needs torch, built for CUDA: install jaxquant[torch]")
    cases = cases_of(arguments.suites or SUITES, setting)
    if not cases:
        place = "on the CPU: set JAX_PLATFORMS=cpu" if setting.gpu else "on a GPU"
        raise UsageError(f"the {arguments.suites[0]} suite runs only {place}")
    chosen = [case for case in cases if arguments.match in case.name]
    if not chosen:
        raise UsageError(f"no case matches {arguments.match!r}; one is named {cases[0].name!r}")
    if jax_misses_gpu():
        print(f"warning: {NO_PLUGIN}", file=sys.stderr)
    return 0 if command.run(setting, chosen, path, _command_line(arguments)) else 1


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench", help="time this package beside its peers, on this machine", allow_abbrev=False
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--match", default="", metavar="TEXT", help="only cases with TEXT in the name")
    add("--seed", type=int, default=0, help="draws numbers of tokens and routings (default: 0)")
    add("--autotune", action="store_true", help="let XLA tune MLPs, experts and training (slow)")
    add("--json", metavar="FILE", help="also write the results to FILE")
    parser.set_defaults(run=run)
