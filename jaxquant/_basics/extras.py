"""Imports by name: of optional dependencies, and of the modules that register something."""

import importlib
import pkgutil
from typing import Any


class MissingExtraError(ImportError):
    pass


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says how to install the extra that brings it."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise MissingExtraError(
            f"this needs {package}, which is not installed: "
            f'in jaxquant\'s source folder, run pip install ".[{extra}]"'
        ) from None
    return importlib.import_module(module)


def import_submodules(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def progress(steps: Any, description: str) -> Any:
    """Iterates over `steps`, with a bar if standard error is a terminal."""
    return require("tqdm", "models").tqdm(steps, desc=description, disable=None, leave=False)
