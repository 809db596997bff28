"""Writing files so that a failure leaves what was there before."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorkiln.errors import InputError


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` once all of them are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
            staging = Path(temporary)
            yield staging
            for file in sorted(path for path in staging.rglob("*") if path.is_file()):
                destination = folder / file.relative_to(staging)
                destination.parent.mkdir(parents=True, exist_ok=True)
                file.replace(destination)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror or error}. Choose another place."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success."""
    with staged(path.parent) as staging:
        yield staging / path.name


def refuse_overwriting(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    for source in inputs:
        if source and output.exists() and Path(source).exists() and output.samefile(source):
            raise InputError(f"{output} is also an input. Choose another name for the output.")
