"""The operators: one function each, from tensors and attributes to tensor expressions."""

import importlib
import pkgutil

from tensorkiln.lower.ops.registry import Definition, definitions, lookup, operator

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["Definition", "definitions", "lookup", "operator"]
