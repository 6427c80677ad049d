#!/usr/bin/env python3
"""Installs a wheel with each extra alone, in a new environment, and runs that extra's job.

The jobs are in tests/extras. The environments are of the interpreter that runs this script.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
JOBS = {path.stem.removeprefix("use_"): path for path in ROOT.glob("tests/extras/use_*.py")}


def lower_bounds(*extras: str) -> dict[str, str]:
    """For each package that jaxquant or these extras name, the pin of its oldest version."""
    lines = (line for name in extras for line in PROJECT["optional-dependencies"][name])
    bounds = re.findall(r"(?m)^(\S+)>=([\d.]+)", "\n".join([*PROJECT["dependencies"], *lines]))
    return {package: f"{package}=={version}" for package, version in bounds}


def check(wheel: Path, extra: str, pins: list[str], folder: Path) -> None:
    def run(*command: str | Path) -> None:
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": ""}
        if subprocess.run(command, cwd=folder, env=environment).returncode:
            sys.exit(f"the extra {extra} fails, at: {' '.join(map(str, command))}")

    python = folder / "venv/bin/python"
    (folder / "pins.txt").write_text("\n".join(pins))
    run(sys.executable, "-m", "venv", "venv")
    options = "--quiet", "--disable-pip-version-check", "--no-compile", "--constraint", "pins.txt"
    run(python, "-m", "pip", "install", *options, f"{wheel}[{extra}]")
    run(python, JOBS[extra])
    installed = subprocess.check_output([python, "-m", "pip", "freeze"], text=True).split()
    names = {line: line.partition("==")[0].lower().replace("-", "_") for line in installed}
    declared = (line for line, name in names.items() if name in lower_bounds(*JOBS))
    print(f"{extra} works with", *declared, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--extras", nargs="+", choices=JOBS, default=sorted(JOBS))
    parser.add_argument("--lowest", action="store_true", help="take the declared lower bounds")
    parser.add_argument("--torch", metavar="VERSION", help="take this torch in either case")
    arguments = parser.parse_args()

    for extra in arguments.extras:
        # An extra's own bounds only: transformers needs newer packages than `models` alone does.
        pins = lower_bounds(extra) if arguments.lowest else {}
        if arguments.torch:
            pins["torch"] = f"torch=={arguments.torch}"
        with tempfile.TemporaryDirectory() as folder:
            check(arguments.wheel.resolve(), extra, list(pins.values()), Path(folder))


if __name__ == "__main__":
    main()
