"""Lines of the user's code, and the list of nodes that could not be translated."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import sysconfig
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from torch import fx

from tensorkiln.errors import UnsupportedError

_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*(?:\n(?!\s*File ")\s*(?P<code>.+))?'
)
_PACKAGES = Path(torch.__file__).parent, Path(__file__).parents[2]
_NOT_THE_USERS = (*(f"{folder}{os.sep}" for folder in _PACKAGES), "<eval")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# The frames beyond these are the caller's, not the module's.
_ENTRIES = {str(Path(__file__).with_name(name)) for name in ("capture.py", "walking.py")}
_MOST_PLACES = 5


class Line(NamedTuple):
    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" + (f": {self.code}" if self.code else "")

    def without_folder(self) -> Line:
        """For a model file, which should not tell where it was made."""
        return self._replace(file=Path(self.file).name)


def is_users_file(path: str) -> bool:
    return not path.startswith(_NOT_THE_USERS) and Path(path).parent != _STANDARD_LIBRARY


def users_line(trace: str) -> Line | None:
    """The innermost frame of a formatted stack that is neither PyTorch's nor the exporter's."""
    frames = [x for x in _FRAME.finditer(trace) if is_users_file(x["file"])]
    if not frames:
        return None
    file, line, code = frames[-1].groups()
    return Line(file, int(line), (code or "").strip())


def current_line() -> Line | None:
    """The innermost line of the module that is being traced: the user's, or else a layer's."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inner = [*itertools.takewhile(lambda x: x.f_code.co_filename not in _ENTRIES, frames)]
    users = (x for x in inner if is_users_file(x.f_code.co_filename))
    layers = (x for x in inner if x.f_code.co_name == "forward")
    if (frame := next(itertools.chain(users, layers), None)) is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Line(file, line, linecache.getline(file, line).strip())


class Failures:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, node: fx.Node, reason: str) -> None:
        place = str(users_line(node.meta.get("stack_trace") or "") or "")
        if not place:
            modules = node.meta.get("nn_module_stack") or {"": ("", "")}
            path, kind = next(reversed(modules.values()))
            place = f"the module {path or '(root)'} {kind}" if kind else f"the node {node.name}"
        name = str(node.target) if hasattr(node.target, "namespace") else node.name
        self._places.setdefault((name, reason), {})[place] = None

    def as_error(self) -> UnsupportedError | None:
        if not self._places:
            return None
        lines = ["the model cannot be exported:"]
        for (name, reason), places in self._places.items():
            lines.append(f"  {name}: {reason}")
            lines += [f"    at {place}" for place in list(places)[:_MOST_PLACES]]
            if len(places) > _MOST_PLACES:
                lines.append(f"    and at {len(places) - _MOST_PLACES} more places")
        remedy = "Write these another way, or translate them with @tk.translation."
        return UnsupportedError("\n".join(lines), remedy)
