"""Tunix's models and sampler, imported without its package, which would need much more."""

import importlib
import importlib.util
import sys
import types

import pytest


def load(name):
    if "tunix" not in sys.modules:
        if (spec := importlib.util.find_spec("tunix")) is None:
            pytest.skip("google-tunix is not installed")
        root = spec.submodule_search_locations[0]
        for package in ("tunix", "tunix.models.qwen3", "tunix.models.gemma4"):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [root + package.removeprefix("tunix").replace(".", "/")]
    return importlib.import_module(f"tunix.{name}")
