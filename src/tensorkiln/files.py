"""Writing files so that a failure leaves what was there before."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorkiln.errors import InputError


@contextmanager
def staged(folder: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` once all of them are written.

    The `obsolete` files go in the same step. If that step fails, all of it is undone.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
            new, old = Path(temporary, "new"), Path(temporary, "old")
            new.mkdir()
            old.mkdir()
            yield new
            files = sorted(path.relative_to(new) for path in new.rglob("*") if path.is_file())
            _swap(folder, [*files, *map(Path, obsolete)], new, old)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror or error}. Choose another place."
        ) from error


def _swap(folder: Path, files: list[Path], new: Path, old: Path) -> None:
    for place in (folder / file for file in files):
        if place.exists() and not place.is_file():
            raise InputError(f"{place} is a folder or a device. Name a file for the output.")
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
        # All leave before any arrives, so that not even a kill can mix two sets of files.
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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success."""
    if path.name in ("", ".."):
        raise InputError(f"{path} is a folder. Name a file for the output.")
    with staged(path.parent) as staging:
        yield staging / path.name


def refuse_overwriting(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    for source in inputs:
        if source and output.exists() and Path(source).exists() and output.samefile(source):
            raise InputError(f"{output} is also an input. Choose another name for the output.")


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
