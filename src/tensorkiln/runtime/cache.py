"""The build cache. An entry appears whole or not at all, however many processes want it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs
from filelock import FileLock

from tensorkiln.errors import ModelError, ToolchainError

_SECONDS_KEPT_UNUSED = 14 * 24 * 3600
_OWN_SUFFIXES = (".py", ".jinja", ".c", ".h", ".ld", ".mjs")
_OURS = re.compile(r"[0-9a-f]{32}(\.lock|\.partial-\w+)?")


def cache_folder() -> Path:
    chosen = os.environ.get("TENSORKILN_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("tensorkiln")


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
    """Changes with any of Tensorkiln's own files, so that no entry outlives its compiler."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return fingerprint(file for file in files if file.suffix in _OWN_SUFFIXES)


def entry(key: str, fill: Callable[[Path], object]) -> Path:
    """The folder for a key. If there is none yet, `fill` is given an empty one."""
    root = cache_folder()
    folder = root / key
    try:
        if not folder.is_dir():
            root.mkdir(parents=True, exist_ok=True)
            _forget_unused(root)
            with FileLock(root / f"{key}.lock"):
                if not folder.is_dir():
                    _create(folder, fill)
    except OSError as error:
        raise ToolchainError(
            f"the build cache in {root} cannot be written: {error.strerror or error}. "
            "Set TENSORKILN_CACHE to another folder."
        ) from error
    with contextlib.suppress(OSError):
        os.utime(folder)
    return folder


def made_from(
    folder: Path, files: Iterable[str], purpose: str, fill: Callable[[Path], object]
) -> Path:
    """The entry for something that is built from the files of a compiled folder."""
    paths = [folder / file for file in files]
    if missing := [path for path in paths if not path.is_file()]:
        raise ModelError(f"{missing[0]} is missing. Compile the model again.")
    ours = folder.parent == cache_folder()
    return entry(
        fingerprint([own_fingerprint(), purpose, *([folder.name] if ours else paths)]), fill
    )


def _forget_unused(root: Path) -> None:
    for path in root.iterdir():
        with contextlib.suppress(OSError):
            if (
                _OURS.fullmatch(path.name)
                and time.time() - path.stat().st_mtime > _SECONDS_KEPT_UNUSED
            ):
                if path.is_dir():
                    # Renamed first, so that nobody finds half an entry.
                    shutil.rmtree(path.rename(root / f"{path.name[:32]}.partial-{os.getpid()}"))
                else:
                    path.unlink()


def _create(folder: Path, fill: Callable[[Path], object]) -> None:
    staging = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f"{folder.name}.partial-"))
    try:
        fill(staging)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
