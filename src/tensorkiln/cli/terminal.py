"""Printing: results go to standard output, and everything else to standard error."""

import contextlib
import dataclasses
import enum
import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkiln.files import json_safe

if TYPE_CHECKING:
    from tensorkiln.options import Observer

# In a log, only work that takes longer than this reports its stages.
_QUIET_SECONDS = 3.0
_Result = TypeVar("_Result")


class Status(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    TOOLCHAIN = 3
    INTERNAL = 4


def printable(text: str) -> str:
    """Escape control characters, so that a model's names cannot send terminal commands."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """Like `printable`, and also escape newlines."""
    return printable(text).replace("\n", "\\n")


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def say(kind: str, message: str) -> None:
    """Later lines are indented, so that a name with a newline in it cannot pass for a message."""
    print(f"{kind}: {printable(message)}".replace("\n", "\n  "), file=sys.stderr)


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that unfinished writes are undone as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def observing(dump: Path | None = None) -> Iterator["Observer"]:
    """Show progress and notes. Whatever a plugin prints meanwhile goes to standard error."""
    from tensorkiln.options import Observer

    said: set[str] = set()

    def note(message: str) -> None:
        if message not in said:
            said.add(message)
            say("note", message)

    display = _spinner() if sys.stderr.isatty() else _stage_log()
    with display as progress, contextlib.redirect_stdout(sys.stderr):
        yield Observer(progress, note, dump)


@contextlib.contextmanager
def _spinner() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("Starting") as status:
        yield lambda stage: status.update(Text(printable(stage)))


@contextlib.contextmanager
def _stage_log() -> Iterator[Callable[[str], None]]:
    current = "Starting"

    def show() -> None:
        print(f"{printable(current)}...", file=sys.stderr)

    def progress(stage: str) -> None:
        nonlocal current
        current = stage
        if timer.finished.is_set():
            show()

    timer = threading.Timer(_QUIET_SECONDS, show)
    timer.start()
    try:
        yield progress
    finally:
        timer.cancel()


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(json_safe({"format_version": 1, **document}), indent=2))


def fields(record: Any) -> dict[str, Any]:
    return dataclasses.asdict(record)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A heading that starts with ">" aligns its column to the right. Empty columns are left out."""
    columns = []
    for heading, *values in zip(headings, *rows, strict=True):
        cells = ["" if value is None else one_line(str(value)) for value in values]
        if any(cells):
            cells.insert(0, str(heading).removeprefix(">"))
            align = str.rjust if str(heading).startswith(">") else str.ljust
            width = max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def by_entry(results: Mapping[str, _Result]) -> Iterator[_Result]:
    """Each result, after a heading if it is that of an entry."""
    for number, (entry, result) in enumerate(results.items()):
        if entry:
            print("\n" * bool(number) + f"== {entry} ==\n")
        yield result
