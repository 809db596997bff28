"""Modules that are imported only when a model uses what they define."""

from __future__ import annotations

import importlib
from collections.abc import Iterable

# The module that defines each library of PyTorch operators.
TORCH_LIBRARIES: dict[str, str] = {}


def load_torch_libraries(names: Iterable[str]) -> None:
    for name in TORCH_LIBRARIES.keys() & set(names):
        importlib.import_module(TORCH_LIBRARIES[name])
