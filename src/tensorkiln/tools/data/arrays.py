"""NumPy's files, read a piece at a time. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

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
        raise unreadable(path, error) from None
    except (ValueError, EOFError, OverflowError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is damaged, or is not a NumPy file",
            "Write it with numpy.save, or with numpy.savez(path, name=array).",
        ) from None


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read: {error.strerror}", "Check the path.")
