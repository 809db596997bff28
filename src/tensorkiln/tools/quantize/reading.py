"""Sample data as users have it, read a piece at a time. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any]

_SUFFIXES = (".npy", ".npz")
UNNAMED = "arr_0"


class Stored:
    """An array in a NumPy file, of which only the rows in use are in memory."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        layout = np.lib.format
        read = layout.read_array_header_1_0 if is_first_version else layout.read_array_header_2_0
        self.shape, self._is_transposed, self.dtype = read(file)
        if min(self.shape, default=0) < 0:
            raise ValueError
        self._start = file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self._is_transposed:
            return self.whole()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def whole(self) -> Array:
        if self._whole is None:
            order = -1 if self._is_transposed else 1
            stored = self._read(0, self.shape[::order])
            self._whole = stored.T if self._is_transposed else stored
        return self._whole

    def require_plain(self) -> None:
        if self.dtype.hasobject:
            raise InputError(
                f"{self._path} holds Python objects, which are never unpickled",
                "Save plain arrays, with a file for each sample if their shapes differ.",
            )

    def _read(self, offset: int, shape: tuple[int, ...]) -> Array:
        self.require_plain()
        with _explained(self._path):
            self._file.seek(self._start + offset * self.dtype.itemsize)
            content = self._file.read(math.prod(shape) * self.dtype.itemsize)
            return np.frombuffer(content, self.dtype).reshape(shape)


def items_of(data: Data) -> Iterator[tuple[str, Any]]:
    """Each file or element of the data, after the words that name it in a message."""
    if isinstance(data, str | os.PathLike):
        for path in files_of(Path(data)):
            with opened(path) as arrays:
                yield str(path), arrays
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


def files_of(path: Path) -> list[Path]:
    """The file itself, or a folder's NumPy files, with 2.npy before 10.npy."""
    if not path.is_dir():
        return [path]
    with _explained(path):
        files = [x for x in path.iterdir() if x.suffix in _SUFFIXES and not x.name.startswith(".")]
    if not files:
        raise InputError(
            f"{path} holds no .npy or .npz files",
            "Save the samples with numpy.save, prepared as the model takes them.",
        )
    return sorted(files, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), x.name))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[dict[str, Stored]]:
    """The arrays of a .npz file by name, or the one of a .npy file as `UNNAMED`."""
    with contextlib.ExitStack() as stack:
        with _explained(path):
            file = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"PK"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = {x: stack.enter_context(archive.open(x)) for x in archive.namelist()}
            else:
                members = {UNNAMED: file}
            arrays = {name.removesuffix(".npy"): Stored(x, path) for name, x in members.items()}
        yield arrays


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}", "Check the path.") from None
    except (ValueError, EOFError, OverflowError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is damaged, or is not a NumPy file",
            "Write it with numpy.save, or with numpy.savez(path, name=array).",
        ) from None
