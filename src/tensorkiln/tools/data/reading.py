"""Finding the files or elements of the data, and reading each by its format."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.tools.data import media
from tensorkiln.tools.data.arrays import UNNAMED, opened, unreadable
from tensorkiln.tools.data.ports import Port
from tensorkiln.tools.data.tables import Table

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any]

# The name under which a file's subfolder is its label.
FOLDERS = "folders"
NUMPY = (".npy", ".npz")
TABLES = (".csv", ".tsv", ".txt")
_DECODERS: dict[tuple[str, ...], Callable[[Path, Port], Array]] = {
    (".png", ".jpg", ".jpeg", ".bmp", ".webp"): media.picture,
    (".wav", ".flac", ".ogg"): media.sound,
    (".bin", ".raw"): media.raw,
}
# A folder holds the first of these kinds that is found in it. Its .txt files are notes.
_KINDS = (NUMPY, *_DECODERS, (".csv", ".tsv"))


@dataclass(frozen=True)
class Reader:
    ports: Sequence[Port]
    # The name of the labels, which an item has beside its inputs if the data holds them.
    labels: str | None = None

    def items(self, data: Data) -> Iterator[tuple[str, Any]]:
        """Each file or element of the data, after the words that name it in a message."""
        if isinstance(data, str | os.PathLike):
            for path in files_of(root := Path(data)):
                folders = path.relative_to(root).parts[:-1]
                label = {FOLDERS: folders[0]} if folders and self.labels == FOLDERS else {}
                for arrays in self._read(path):
                    yield str(path), {**arrays, **label}
        elif isinstance(data, Mapping) or hasattr(data, "__array__"):
            yield "the data", data
        elif isinstance(data, Iterable):
            for position, item in enumerate(data):
                yield f"item {position} of the data", item
        else:
            raise InputError(
                "the data is a path, an array, a dict of arrays by input name or an iterable of "
                f"those, not {type(data).__name__}"
            )

    def _read(self, path: Path) -> Iterator[Mapping[str, Any]]:
        """The file's arrays, once. It stays open while they are in use."""
        if is_numpy(path):
            with opened(path) as arrays:
                yield arrays
            return
        if not self.ports:
            raise InputError(f"the model has no input for {path}")
        try:
            yield self._columns(path) if path.suffix.lower() in TABLES else self._decoded(path)
        except OSError as error:
            raise unreadable(path, error) from None

    def _decoded(self, path: Path) -> dict[str, Array]:
        if len(self.ports) > 1:
            raise InputError(
                f"{path} is for one input, but the model's are {[x.name for x in self.ports]}",
                "Fix the others with --const, or give an .npz with an array for each.",
            )
        decode = next(x for suffixes, x in _DECODERS.items() if path.suffix.lower() in suffixes)
        return {UNNAMED: decode(path, self.ports[0])}

    def _columns(self, path: Path) -> dict[str, Any]:
        first, arrays = self.ports[0], dict[str, Any]()
        table = Table(path, first.note, first.conversion.decimal)
        left_out = [table.column(name) for name in first.conversion.ignore_columns]
        if self.labels and table.has(self.labels):
            left_out.append(table.column(self.labels))
            arrays[self.labels] = table.texts(left_out[-1])
        if len(self.ports) > 1:
            columns = table.numbers([table.column(port.name) for port in self.ports]).T
            return arrays | {port.name: x for port, x in zip(self.ports, columns, strict=True)}
        if first.size and (remarks := [n for n in table.remarks() if n not in left_out]):
            first.note(f"column {remarks[0] + 1} holds no numbers, and any such are left out")
            left_out += remarks
        rows = table.numbers([n for n in table.columns if n not in left_out])
        rows = rows[:, 0] if rows.shape[1] == 1 else rows
        try:
            first.split(rows, str(path))
        except InputError as error:
            hint = "--ignore-columns id,label leaves columns out, by name or by number from 1."
            raise InputError(error.cause, f"{error.remedy} {hint}") from None
        return arrays | {UNNAMED: rows}


def is_numpy(path: Path) -> bool:
    """A file with no known suffix is tried as one of NumPy's."""
    return not any(path.suffix.lower() in kind for kind in (*_DECODERS, TABLES))


def files_of(path: Path) -> list[Path]:
    """The file itself, or the samples in a folder and its subfolders, with 2.npy before 10.npy."""
    if not path.is_dir():
        return [path]
    found = list(_walk(path, []))
    # NumPy files of the folder itself are all of its data, whatever else lies below.
    own = [x for x in found if x.parent == path and x.suffix.lower() in NUMPY]
    for kind in _KINDS:
        if files := [x for x in own or found if x.suffix.lower() in kind]:
            return files
    raise InputError(
        f"{path} holds no samples",
        f"Its files must end in one of {' '.join(x for kind in _KINDS for x in kind)}.",
    )


def _walk(folder: Path, above: list[Path]) -> Iterator[Path]:
    """Links are followed, but not in a circle. Hidden files, such as a Mac's ._1.png, are none."""
    if (real := folder.resolve()) in above:
        return
    try:
        visible = [x for x in folder.iterdir() if not x.name.startswith(".")]
    except OSError as error:
        raise unreadable(folder, error) from None
    for path in sorted(visible, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), x.name)):
        yield from _walk(path, [*above, real]) if path.is_dir() else [path]
