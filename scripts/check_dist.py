#!/usr/bin/env python3
"""Checks the sdist and the wheel that scripts/build-dist made with CUDA and oneDNN.

It reads their contents, and then uses the wheel in a new environment of the newest Python found.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 60_000_000
NOT_IN_SDIST = (".ci/", ".github/", ".clang-format", ".pre-commit-config.yaml")
EXTENSION = "_core.abi3.so"
BUNDLED_LIBRARIES = {"libdnnl.so.3", "libgomp.so.1"}
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d|ld-linux.*")
MOST_ERROR_PERCENT = {"int8": 2, "fp8": 5}
UNWANTED_PACKAGE = re.compile(r"torch|nvidia|cuda|onednn|nanobind|apache.tvm|scikit.build|cmake")
LIST_NATIVE_NAMES = "from jaxquant import _core; print(*(n for n in dir(_core) if n[0] != '_'))"

Faults = Iterator[str]


def output(*command: str | Path, folder: Path = ROOT) -> str:
    # Either path could lend the wheel something that it lacks.
    hidden = ("PYTHONPATH", "LD_LIBRARY_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    result = subprocess.run(
        command,
        cwd=folder,
        env=environment | {"LC_ALL": "C", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def differences(where: str, found: set[str], wanted: set[str]) -> Faults:
    yield from (f"{where} lacks {name}" for name in sorted(wanted - found))
    yield from (f"{where} should not hold {name}" for name in sorted(found - wanted))


def tracked_files(*folders: str) -> set[str]:
    return set(output("git", "ls-files", "-z", *folders).split("\0")[:-1])


def check_sdist(sdist: Path) -> Faults:
    with tarfile.open(sdist) as archive:
        found = {member.name.partition("/")[2] for member in archive if not member.isdir()}
    wanted = {name for name in tracked_files() if not name.startswith(NOT_IN_SDIST)}
    yield from differences("the sdist", found, wanted | {"PKG-INFO"})


def check_wheel(wheel: Path) -> Faults:
    if "-cp312-abi3-" not in wheel.name:
        yield f"{wheel.name} is not for the stable ABI of Python 3.12"
    if wheel.stat().st_size >= MOST_BYTES:
        yield f"the wheel has {wheel.stat().st_size:,} bytes, and must stay under {MOST_BYTES:,}"

    with zipfile.ZipFile(wheel) as archive:
        files = {member.filename for member in archive.infolist() if member.file_size}
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    binaries = {f"jaxquant/{name}" for name in (EXTENSION, *BUNDLED_LIBRARIES)}
    stubs = {"jaxquant/py.typed", "jaxquant/_core.pyi"}
    yield from differences("the wheel", found, tracked_files("jaxquant") | binaries | stubs)

    licenses = {name.split("/")[2] for name in files if ".dist-info/licenses/" in name}
    projects = re.findall(r"^  (\S+)", (ROOT / "NOTICE").read_text(), re.MULTILINE)
    yield from differences("the wheel's licenses", licenses, {"LICENSE", "NOTICE", *projects})


def check_linking(package: Path) -> Faults:
    for binary in sorted(package.glob("*.so*")):
        dynamic = output("readelf", "--dynamic", binary)
        for library in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
            if library not in BUNDLED_LIBRARIES and not SYSTEM_LIBRARY.fullmatch(library):
                yield f"{binary.name} needs {library}"
        for search_path in re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", dynamic):
            if search_path != "$ORIGIN":
                yield f"{binary.name} searches {search_path}"

    loaded = dict(re.findall(r"(\S+) => (\S+)", output("ldd", package / EXTENSION)))
    for library in sorted(BUNDLED_LIBRARIES):
        if loaded.get(library) != str(package / library):
            yield f"{library} is loaded from {loaded.get(library)}, not from the wheel"


def check_stub(stub: Path, native_names: set[str]) -> Faults:
    declared = set()
    for node in ast.parse(stub.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            declared.add(node.name)
        elif isinstance(node, ast.AnnAssign):
            declared.add(ast.unparse(node.target))
    yield from differences(stub.name, {name for name in declared if name[0] != "_"}, native_names)


def check_installed(wheel: Path, folder: Path) -> Faults:
    newest = output(ROOT / "scripts/find-pythons").splitlines()[-1]
    output(newest, "-m", "venv", folder)

    def python(*arguments: str | Path) -> str:
        return output(folder / "bin/python", *arguments, folder=folder)

    python("-m", "pip", "install", "--no-compile", wheel)
    for line in python("-m", "pip", "freeze").splitlines():
        if UNWANTED_PACKAGE.match(line):
            yield f"the wheel brings in {line}"

    (package,) = folder.glob("lib/python*/site-packages/jaxquant")
    yield from check_linking(package)
    yield from check_stub(package / "_core.pyi", set(python("-c", LIST_NATIVE_NAMES).split()))

    info = output(folder / "bin/jaxquant", "info", folder=folder)
    print(info)
    for text in (f"jaxquant {wheel.name.split('-')[1]},", "build: CPU and CUDA"):
        if text not in info:
            yield f"jaxquant info does not say {text!r}"

    layer = python(ROOT / "examples/linear_layer.py")
    print(layer)
    errors = dict(re.findall(r"^(\w+) +([\d.]+)%", layer, re.MULTILINE))
    for scheme, most in MOST_ERROR_PERCENT.items():
        if not float(errors.get(scheme, "nan")) < most:
            yield f"the {scheme} layer's error is not under {most} %"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist")
    folder = parser.parse_args().folder.resolve()
    sdists, wheels = list(folder.glob("*.tar.gz")), list(folder.glob("*.whl"))
    if len(sdists) != 1 or len(wheels) != 1:
        parser.error(f"{folder} must hold one sdist and one wheel")

    with tempfile.TemporaryDirectory() as environment:
        faults = [
            *check_sdist(sdists[0]),
            *check_wheel(wheels[0]),
            *check_installed(wheels[0], Path(environment).resolve()),
        ]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{sdists[0].name} and {wheels[0].name} ({wheels[0].stat().st_size / 1e6:.1f} MB) pass")


if __name__ == "__main__":
    main()
