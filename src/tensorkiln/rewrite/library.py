"""The patterns that come with Tensorkiln, and those in a user's module."""

from __future__ import annotations

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from tensorkiln.errors import ModelError
from tensorkiln.rewrite.patterns import (
    activations,
    attention,
    identities,
    layers,
    losses,
    movement,
    normalization,
    rotary,
    shuffles,
)
from tensorkiln.rewrite.rule import Pattern


def patterns_in(*modules: ModuleType) -> list[Pattern]:
    """The `Pattern` objects at the top level of the modules, in the order of their definition."""
    found = (entry for module in modules for entry in vars(module).values())
    return list(dict.fromkeys(entry for entry in found if isinstance(entry, Pattern)))


FAMILIES = (
    identities,
    movement,
    activations,
    normalization,
    losses,
    rotary,
    attention,
    shuffles,
    layers,
)
BUILT_IN = tuple(patterns_in(*FAMILIES))


def load_plugin(path: Path) -> ModuleType:
    """Run a user's Python file, once, as a module."""
    name = f"tensorkiln_plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ModelError(f"the plugin {path} is not a Python file", "Check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise ModelError(f"the plugin {path} failed: {type(error).__name__}: {error}") from error
    return module


def with_plugins(*modules: ModuleType) -> list[Pattern]:
    """The patterns of the plugins, and then the built-in ones."""
    return list(dict.fromkeys((*patterns_in(*modules), *BUILT_IN)))
