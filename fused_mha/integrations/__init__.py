"""Adapters for other libraries. Each is imported, with its library, on first use."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name != "transformers":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
