"""The class of each sample."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.tools.archives import read_array, read_inputs
from tensorkiln.tools.data.reading import FOLDERS, TABLES
from tensorkiln.tools.data.tables import Table


def read_labels(
    source: Any, within: Sequence[Array], classes: Sequence[str], note: Callable[[str], None]
) -> Array:
    """From numbers, names or one-hot rows. `within` has what the data holds under that name."""
    try:
        if within:
            labels = np.concatenate(within)
        elif isinstance(source, str | os.PathLike):
            labels = _stored(Path(source), note)
        else:
            labels = np.asarray(source)
    except (TypeError, ValueError):
        labels = np.array(None)
    if labels.dtype.kind == "U":
        labels = _numbered(labels.ravel().tolist(), classes)
    if labels.dtype.kind not in "biuf" or not np.array_equal(labels, np.rint(labels).clip(0)):
        raise InputError("the labels must be the numbers of classes, from 0")
    if labels.ndim == 2 and labels.shape[1] > 1 and (labels.sum(1) == 1).all():
        note("the labels are taken as one-hot rows")
        return np.asarray(labels.argmax(1))
    return labels.astype(np.int64).ravel()


def _stored(path: Path, note: Callable[[str], None]) -> Array:
    """In a file that holds the samples too, they are the only list of whole numbers."""
    if not path.is_file():
        raise InputError(
            f"--labels {path} is no file, and no array or column of the scored data",
            f"--labels {FOLDERS} takes each file's subfolder, if the data has those.",
        )
    if path.suffix.lower() in TABLES:
        table = Table(path, note)
        return table.numbers(table.columns)
    arrays = read_inputs(path, {})
    lists = [x for x in arrays.values() if np.ndim(x) == 1 and np.asarray(x).dtype.kind in "iu"]
    if len(arrays) > 1 and len(lists) != 1:
        raise InputError(
            f"{path} holds {', '.join(arrays)}", "Give --labels the name of one of them."
        )
    labels = np.asarray(lists[0]) if lists else read_array(path)
    return labels.astype(str) if labels.dtype.hasobject else labels


def _numbered(names: list[str], classes: Sequence[str]) -> Array:
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    if unknown := sorted({name for name in names if name.casefold() not in numbers}):
        if classes:
            raise InputError(f"the label {unknown[0]!r} is not among --classes")
        try:
            return np.array(names, float)
        except ValueError:
            raise InputError(
                "the labels are names, and nothing says which of the model's scores each has",
                f"List them in the scores' order: --classes {','.join(unknown[:20])}.",
            ) from None
    return np.array([numbers[name.casefold()] for name in names])
