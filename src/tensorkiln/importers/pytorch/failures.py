"""All that an export could not translate, each with its line in the user's code."""

from __future__ import annotations

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import fx

from tensorkiln.errors import UnsupportedError

_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*(?:\n(?!\s*File ")\s*(?P<code>.+))?'
)
_NOT_THE_USERS = (*(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__)), "<eval")
_MOST_PLACES = 5


def is_users_file(path: str) -> bool:
    return not path.startswith(_NOT_THE_USERS)


def users_line(trace: str) -> str | None:
    """The innermost frame of a formatted stack that is neither PyTorch's nor the exporter's."""
    frames = [x for x in _FRAME.finditer(trace) if is_users_file(x["file"])]
    if not frames:
        return None
    file, line, code = frames[-1].groups()
    return f"{file}:{line}: {code.strip()}" if code else f"{file}:{line}"


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs a traceback before it raises, and warns of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class Failures:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, node: fx.Node, reason: str) -> None:
        place = users_line(node.meta.get("stack_trace") or "")
        if place is None:
            modules = node.meta.get("nn_module_stack") or {"": ("", "")}
            path, kind = next(reversed(modules.values()))
            place = f"the module {path or '(root)'} {kind}" if kind else f"the node {node.name}"
        name = str(node.target) if hasattr(node.target, "namespace") else node.name
        self._places.setdefault((name, reason), {})[place] = None

    def check(self) -> None:
        if not self._places:
            return
        lines = ["the model cannot be exported:"]
        for (name, reason), places in self._places.items():
            lines.append(f"  {name}: {reason}")
            lines += [f"    at {place}" for place in list(places)[:_MOST_PLACES]]
            if len(places) > _MOST_PLACES:
                lines.append(f"    and at {len(places) - _MOST_PLACES} more places")
        lines.append("Write these another way, or translate them with @tk.translation.")
        raise UnsupportedError("\n".join(lines))
