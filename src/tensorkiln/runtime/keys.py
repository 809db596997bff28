"""The cache key of a compilation: a hash of everything that decides its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensorkiln.importers.entries import Sources
from tensorkiln.importers.onnx_file import external_files
from tensorkiln.runtime import cache


def key_of(source: Sources, settings: object, consts: Mapping[str, Any]) -> str | None:
    try:
        return cache.fingerprint(_parts(source, settings, consts))
    except (OSError, ValueError, TypeError, AttributeError):
        # Build without a key. If the source is at fault, compiling reports it.
        return None


def _stable_repr(value: object) -> str:
    """Like `repr`, with sets sorted so that the text is the same in every process."""
    if dataclasses.is_dataclass(value):
        shown = [field.name for field in dataclasses.fields(value) if field.repr]
        return _stable_repr({name: getattr(value, name) for name in shown})
    if isinstance(value, Mapping):
        return repr([(key, _stable_repr(item)) for key, item in value.items()])
    if isinstance(value, tuple | list):
        return repr([*map(_stable_repr, value)])
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_stable_repr, value)))
    return repr(value)


def _parts(
    source: Sources, settings: object, consts: Mapping[str, Any]
) -> Iterator[bytes | str | Path]:
    yield cache.own_fingerprint()
    yield f"onnx {onnx.__version__}, numpy {np.__version__}"
    yield _stable_repr(settings)
    for name, value in consts.items():
        array = np.asarray(value)
        yield repr((name, array.dtype, array.shape))
        yield repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    yield from _contents(source)


def _contents(source: Sources) -> Iterator[bytes | str | Path]:
    if isinstance(source, Mapping):
        for entry, each in source.items():
            yield repr(entry)
            yield from _contents(each)
    elif isinstance(source, onnx.ModelProto):
        yield source.SerializeToString()
    elif isinstance(source, bytes):
        yield source
    else:
        others = external_files(Path(source))
        yield from (Path(source), *others)
