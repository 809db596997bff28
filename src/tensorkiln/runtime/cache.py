"""The build cache. Entries are created atomically, and processes can share it."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import platform
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from tensorkiln.errors import ToolchainError
from tensorkiln.files import bytes_in
from tensorkiln.runtime.publishing import require_files

_DEFAULT_CAPACITY = "5G"
# Another process may be about to read an entry that it used this recently.
_SECONDS_SPARED = 300
# Adding up a full cache takes longer than building a small model.
_SECONDS_BETWEEN_TRIMS = 60
_BYTES_WORTH_A_TRIM = 1 << 24

_KEY = "[0-9a-f]{32}"
_LEFTOVER = rf"{_KEY}\.partial-(lock|[0-9a-f]{{8}})"
# Lists the size of each file of an entry, to detect damage.
_INVENTORY = ".inventory"
_LAST_TRIM = ".trimmed"

_held: weakref.WeakKeyDictionary[object, Path] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, order=True)
class Entry:
    last_use: float
    folder: Path
    size: int


def cache_folder() -> Path:
    chosen = os.environ.get("TENSORKILN_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("tensorkiln")


def capacity() -> int:
    chosen = os.environ.get("TENSORKILN_CACHE_SIZE") or _DEFAULT_CAPACITY
    if (count := bytes_in(chosen)) is None:
        raise ToolchainError(f"TENSORKILN_CACHE_SIZE takes bytes, such as 500M, not {chosen!r}")
    return count


def fingerprint(parts: Iterable[bytes | str | Path]) -> str:
    """A hash of bytes, texts and the contents of files."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        else:
            content = part.encode(errors="backslashreplace") if isinstance(part, str) else part
            digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()[:32]


@functools.cache
def own_fingerprint() -> str:
    """A hash of Tensorkiln's own files, so that an upgrade invalidates every entry."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return fingerprint(file for file in files if file.is_file() and file.suffix != ".pyc")


def entry(key: str | None, fill: Callable[[Path], object]) -> Path:
    """The folder for a key. If there is none yet, `fill` is given an empty one.

    Without a key, `fill` always runs, and the key is a hash of what it writes.
    """
    root = cache_folder()
    try:
        if key is not None and _is_complete(root / key):
            return _used(root / key)
        with _locked_draft(root, key or uuid.uuid4().hex) as draft:
            if key is not None and _is_complete(root / key):
                return _used(root / key)
            fill(draft)
            folder = root / (key or fingerprint(_names_and_contents(draft)))
            size = _install(draft, folder)
    except OSError as error:
        raise ToolchainError(
            f"the build cache in {root} cannot be written: {error.strerror or error}",
            "Run `tensorkiln cache --clear`, or set TENSORKILN_CACHE to another folder.",
        ) from error
    _used(folder)
    with suppress(OSError):
        _trim(root, size)
    return folder


def made_from(
    folder: Path, files: Sequence[str], purpose: str, fill: Callable[[Path], object]
) -> Path:
    """The entry for something that is built from the files of a compiled folder."""
    require_files(folder, files)
    # An entry never changes, so its key stands for its contents.
    cached = contains(folder)
    contents: list[str | Path] = [folder.name] if cached else [folder / file for file in files]
    return entry(fingerprint([own_fingerprint(), platform.machine(), purpose, *contents]), fill)


def contains(folder: Path) -> bool:
    return folder.parent == cache_folder() and _is_entry(folder)


def hold(folder: Path, owner: object) -> None:
    """This process does not evict the entry while `owner` lives."""
    _held[owner] = folder


def entries() -> list[Entry]:
    """All entries, least recently used first."""
    found = []
    for folder in filter(_is_entry, cache_folder().glob("*")):
        with suppress(OSError):
            found.append(Entry(folder.stat().st_mtime, folder, sum(_sizes(folder).values())))
    return sorted(found)


def clear() -> None:
    """Remove every entry. The user's files stay, and so does an entry that holds one."""
    _remove_abandoned()
    for folder in filter(_is_entry, cache_folder().glob("*")):
        _remove(folder)


@contextmanager
def _locked_draft(root: Path, key: str) -> Iterator[Path]:
    """An empty folder to build in. Its lock makes other builders wait, and marks it as in use."""
    root.mkdir(parents=True, exist_ok=True)
    lock, draft = _lock(root / key), _partial(root / key)
    with FileLock(lock):
        try:
            draft.mkdir()
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            # At worst another process builds the entry again, and `_install` keeps the first.
            with suppress(OSError):
                lock.unlink()


def _install(draft: Path, folder: Path) -> int:
    sizes = _sizes(draft)
    (draft / _INVENTORY).write_text(json.dumps(sizes))
    if folder.exists() and not _is_complete(folder):
        if _has_users_files(folder):
            folder.rename(folder.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))
        _remove(folder)
    try:
        draft.rename(folder)
    except OSError:
        if not _is_complete(folder):
            raise
    return sum(sizes.values())


def _is_entry(folder: Path) -> bool:
    """The name is not enough: the user's own folders may be named by a hash too."""
    return bool(re.fullmatch(_KEY, folder.name)) and any(folder.glob(_INVENTORY))


def _inventory(folder: Path) -> dict[str, int]:
    return dict(json.loads((folder / _INVENTORY).read_text()))


def _is_complete(folder: Path) -> bool:
    try:
        sizes = _inventory(folder)
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _used(folder: Path) -> Path:
    with suppress(OSError):
        os.utime(folder)
    return folder


def _trim(root: Path, added: int) -> None:
    stamp, now, room = root / _LAST_TRIM, time.time(), capacity()
    recent = stamp.exists() and now - stamp.stat().st_mtime < _SECONDS_BETWEEN_TRIMS
    if recent and added < _BYTES_WORTH_A_TRIM:
        return
    stamp.touch()
    _remove_abandoned()
    found, held = entries(), set(_held.values())
    excess = sum(each.size for each in found) - room
    for each in found:
        if excess > 0 and now - each.last_use > _SECONDS_SPARED and each.folder not in held:
            _remove(each.folder)
            excess -= each.size


def _remove_abandoned() -> None:
    """Remove the locks and drafts that killed processes left."""
    for path in cache_folder().glob("*"):
        if not re.fullmatch(_LEFTOVER, path.name):
            continue
        lock = _lock(path)
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(path, ignore_errors=True)
            lock.unlink()


def _has_users_files(folder: Path) -> bool:
    """`Model.folder` is an entry, so a user may have worked in it."""
    try:
        return not _sizes(folder).keys() <= {_INVENTORY, *_inventory(folder)}
    except (OSError, ValueError):
        return False


def _remove(folder: Path) -> None:
    if _has_users_files(folder):
        return
    # Renamed first, so that nobody finds half an entry.
    with suppress(FileNotFoundError, PermissionError):
        shutil.rmtree(folder.rename(_partial(folder)), ignore_errors=True)


def _partial(folder: Path) -> Path:
    return folder.with_suffix(f".partial-{uuid.uuid4().hex[:8]}")


def _lock(folder: Path) -> Path:
    return folder.with_suffix(".partial-lock")


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _names_and_contents(folder: Path) -> Iterator[str | Path]:
    for name in _sizes(folder):
        yield from (name, folder / name)
