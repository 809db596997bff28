"""Writing outputs without losing anything: the user's files, or on failure the earlier output."""

from __future__ import annotations

import logging
import math
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorkiln import seals
from tensorkiln.errors import InputError

log = logging.getLogger("tensorkiln")
_CHUNK_BYTES = 1 << 20


@contextmanager
def replacing(
    path: Path, form: seals.Format = seals.DUMP, earlier: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, along with the files written beside it.

    Every output goes through here. It replaces only what Tensorkiln wrote and nobody has changed,
    and a failure undoes all of it. `earlier` names the last output's files: those that are not
    written again are removed, under the same rule.
    """
    folder = path.parent
    if path.name in ("", ".."):
        raise InputError(f"{path} is a folder", "Name a file for the output.")
    try:
        with _staging(folder) as temporary:
            new, old = temporary / "new", temporary / "old"
            new.mkdir()
            old.mkdir()
            yield new / path.name
            files = sorted(x.relative_to(new).as_posix() for x in new.rglob("*") if x.is_file())
            replaced, unverified = _replaceable(path, form, new, files, earlier)
            companions = (new / file for file in files if file != path.name)
            seals.append(new / path.name, form, [x for x in companions if not seals.is_intact(x)])
            _back_up(folder, unverified)
            _swap(folder, sorted({*files, *replaced, *unverified}), new, old)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror or error}", "Choose another place."
        ) from error


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """On Windows, a file made in a folder of `tempfile` stays private even after it is moved."""
    is_new = not folder.exists()
    (place := folder / f".partial-{uuid.uuid4().hex[:8]}").mkdir(parents=True)
    try:
        yield place
    finally:
        shutil.rmtree(place, ignore_errors=True)
        if is_new:
            # It is empty only after a failure.
            with suppress(OSError):
                folder.rmdir()


def _replaceable(
    main: Path, form: seals.Format, new: Path, files: list[str], earlier: Collection[str]
) -> tuple[list[str], list[str]]:
    """The existing files that may go: those known to be unchanged, and those with no checksum."""
    folder, seal = main.parent, seals.read(main)
    unsealed = seal is None and any(form.is_signed(folder / x) for x in [main.name, *earlier])
    unchanged, unverified = [], []
    for file in sorted({*files, *earlier}):
        place, is_written = folder / file, file in files
        if place.is_symlink() or not place.is_file():
            if is_written and os.path.lexists(place):
                cause = f"{place} is a folder, a link or a device"
                raise InputError(cause, "Name a file for the output.")
        elif (
            (seal is not None and seal.covers(place))
            or (is_written and _starts_with(new / file, place))
            or seals.is_intact(place)
        ):
            unchanged.append(file)
        elif unsealed and (file in earlier or form.is_signed(place)):
            unverified.append(file)
        elif is_written:
            raise InputError(
                f"{place} was not written by Tensorkiln, or has been changed since, and would be "
                "replaced",
                "Move or delete it, or choose another name for the output.",
            )
    return unchanged, unverified


def _starts_with(path: Path, prefix: Path) -> bool:
    """Nothing is lost by replacing a file that is equal, cut short or empty."""
    with path.open("rb") as whole, prefix.open("rb") as part:
        chunks = iter(lambda: part.read(_CHUNK_BYTES), b"")
        return all(whole.read(len(chunk)) == chunk for chunk in chunks)


def _back_up(folder: Path, files: list[str]) -> None:
    """Into an archive, where a build that takes every C file of a tree does not find them."""
    if not files:
        return
    backup = folder / f".replaced-{uuid.uuid4().hex[:8]}.zip"
    with zipfile.ZipFile(backup, "x", strict_timestamps=False) as archive:
        for file in files:
            archive.write(folder / file, file)
    log.warning("The earlier output has no checksums to show edits, so a copy is in %s", backup)


def _swap(folder: Path, files: list[str], new: Path, old: Path) -> None:
    for place in (folder / file for file in files):
        place.parent.mkdir(parents=True, exist_ok=True)
    if len(files) == 1 and (new / files[0]).exists():
        (new / files[0]).replace(folder / files[0])
        return
    backups = {
        file: old / str(number)
        for number, file in enumerate(files)
        if os.path.lexists(folder / file)
    }
    try:
        # Move all old files out first, so that even a kill cannot mix old and new files.
        for file, backup in backups.items():
            (folder / file).replace(backup)
        for file in files:
            if (new / file).exists():
                (new / file).replace(folder / file)
    except BaseException:
        for file in files:
            with suppress(FileNotFoundError):
                if file in backups:
                    backups[file].replace(folder / file)
                else:
                    (folder / file).unlink()
        raise


def refuse_overwriting(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    for source in inputs:
        if source and output.exists() and Path(source).exists() and output.samefile(source):
            raise InputError(f"{output} is also an input", "Choose another name for the output.")


def bytes_in(text: str) -> int | None:
    """The number in "65536", "64K" or "1.5 GiB", or None if it is not written like those."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([KMG]?)(?:I?B)?", text.strip().upper())
    return int(float(match[1]) * 1024 ** ["", "K", "M", "G"].index(match[2])) if match else None


def json_safe(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
