"""A model's own copy of its files, which nothing that happens to their folder can change."""

from __future__ import annotations

import mmap
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.manifest import weights_stamp
from tensorkiln.errors import ModelError
from tensorkiln.runtime import cache
from tensorkiln.runtime.publishing import require_files

# A mapping costs a file descriptor, so small files are read.
_SMALLEST_MAPPED = 1 << 20


class Snapshot:
    """The files lie in a cache entry, which never changes but may be removed.

    Their contents are held open too, so that the entry can be written again.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        require_files(folder, manifest.files)
        try:
            self._hold(folder if cache.contains(folder) else _copied(folder, manifest.files))
        except OSError as error:
            raise ModelError(f"{folder} cannot be read: {error}", "Load it again.") from None
        self._check_weights(folder)

    @property
    def folder(self) -> Path:
        if not all((self._folder / file).is_file() for file in self._contents):
            self._hold(_written(self._contents))
        return self._folder

    @property
    def weights(self) -> bytes | mmap.mmap:
        """The contents of the weights file, if there is one."""
        return self._contents.get(f"{self.manifest.name}.weights", b"")

    def __reduce__(self) -> tuple[Any, ...]:
        contents = {file: content[:] for file, content in self._contents.items()}
        return _unpickled, (contents, self.manifest)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _hold(self, entry: Path) -> None:
        cache.hold(entry, self)
        self._contents = {file: _opened(entry / file) for file in self.manifest.files}
        self._folder = entry

    def _check_weights(self, origin: Path) -> None:
        manifest, content = self.manifest, self.weights
        if manifest.weights == "source":
            return
        path, remedy = origin / f"{manifest.name}.weights", "Copy it again, or compile the model."
        if len(content) != manifest.weight_bytes:
            sizes = f"{len(content):,} bytes, and the code needs {manifest.weight_bytes:,}"
            raise ModelError(f"{path} has {sizes}", remedy)
        stamp = weights_stamp(manifest.weight_bytes, manifest.weights_layout)
        if content[len(content) - len(stamp) :] != stamp:
            raise ModelError(f"{path} is damaged, or was packed for another build", remedy)


def _copied(folder: Path, files: list[str]) -> Path:
    def key(place: Path) -> str:
        return cache.fingerprint(part for file in files for part in (file, place / file))

    def fill(place: Path) -> None:
        for file in files:
            (place / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / file, place / file)
        if key(place) != wanted:
            raise ModelError(f"{folder} changed while it was being loaded", "Load it again.")

    wanted = key(folder)
    return cache.entry(wanted, fill)


def _written(contents: Mapping[str, bytes | mmap.mmap]) -> Path:
    def fill(place: Path) -> None:
        for file, content in contents.items():
            (place / file).parent.mkdir(parents=True, exist_ok=True)
            (place / file).write_bytes(content)

    return cache.entry(None, fill)


def _unpickled(contents: Mapping[str, bytes], manifest: Manifest) -> Snapshot:
    return Snapshot(_written(contents), manifest)


def _opened(path: Path) -> bytes | mmap.mmap:
    if path.stat().st_size < _SMALLEST_MAPPED:
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
