"""Tensorkiln compiles neural networks to plain C."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln import plugins
from tensorkiln.errors import (
    BudgetError,
    Error,
    InputError,
    ModelError,
    ToolchainError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensorkiln import backend, te
    from tensorkiln import nn as nn
    from tensorkiln.api import build, compile, evaluate, export, optimize, package, verify
    from tensorkiln.extending import operator, schedule
    from tensorkiln.importers.pytorch import translation
    from tensorkiln.rewrite import Pattern
    from tensorkiln.runtime import Model
    from tensorkiln.runtime.loading import load
    from tensorkiln.tools.quantize.api import quantize

__all__ = [
    "BudgetError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Pattern",
    "ToolchainError",
    "UnsupportedError",
    "backend",
    "build",
    "compile",
    "evaluate",
    "export",
    "load",
    "operator",
    "optimize",
    "package",
    "quantize",
    "schedule",
    "te",
    "translation",
    "verify",
]

plugins.TORCH_LIBRARIES["tensorkiln"] = "tensorkiln.nn"

_HOMES = {
    "Model": "runtime",
    "Pattern": "rewrite",
    "load": "runtime.loading",
    "operator": "extending",
    "quantize": "tools.quantize.api",
    "schedule": "extending",
    "translation": "importers.pytorch",
}


def __getattr__(name: str) -> Any:
    """Import the compiler only when it is used, so that the command line starts at once."""
    # `nn` is not in `__all__`, since `import *` must work without PyTorch.
    if name not in (*__all__, "nn"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("backend", "nn", "te"):
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
