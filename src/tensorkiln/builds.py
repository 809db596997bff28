"""Compiling through the cache."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

from tensorkiln import ops
from tensorkiln.compiler import Observer, Options, compile_graph
from tensorkiln.emit import Manifest
from tensorkiln.emit.text import identifier
from tensorkiln.errors import ModelError
from tensorkiln.frontends import ModelSource, load_model
from tensorkiln.frontends.onnx_file import external_files
from tensorkiln.runtime import Model, cache

log = logging.getLogger("tensorkiln")
_NOTES = "notes.txt"


def model_name(source: ModelSource | None, name: str | None) -> str:
    if name is None:
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else "model"
        return identifier(stem, "model")
    if identifier(name, "model") != name:
        raise ModelError(f"the name must be a C identifier, such as {identifier(name, 'model')}")
    return name


def generate(source: ModelSource, options: Options, observer: Observer) -> Model:
    """The model as a folder of C in the cache. It is built when it is first called."""

    def fill(folder: Path) -> None:
        notes: list[str] = []
        observer.progress("Reading the model")
        listener = dataclasses.replace(observer, note=notes.append)
        compile_graph(load_model(source), options, folder, listener)
        (folder / _NOTES).write_text(json.dumps(notes))

    key = None if observer.dump or _is_extended() else _key(source, options)
    folder = by_content(fill) if key is None else cache.entry(key, fill)
    for note in json.loads((folder / _NOTES).read_text()):
        observer.note(note)
    return Model(folder, Manifest.find(folder))


def by_content(fill: Callable[[Path], object]) -> Path:
    """The cache entry for what `fill` writes, when nothing short of writing it identifies it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        fill(folder)
        key = cache.fingerprint(sorted(folder.iterdir()))
        return cache.entry(key, lambda entry: shutil.copytree(folder, entry, dirs_exist_ok=True))


def _is_extended() -> bool:
    """Whether a user's code takes part, which can change without any file that we know of."""
    modules = (definition.function.__module__ or "" for definition in ops.definitions())
    return not all(module.startswith("tensorkiln.") for module in modules)


def _key(source: ModelSource, options: Options) -> str | None:
    try:
        return cache.fingerprint(_ingredients(source, options))
    except (OSError, ValueError, TypeError, AttributeError):
        # Compiling will say what is wrong.
        return None


def _ingredients(source: ModelSource, options: Options) -> Iterator[bytes | str | Path]:
    yield cache.own_fingerprint()
    bindings = dataclasses.replace(options.bindings, consts={})
    yield repr(dataclasses.replace(options, bindings=bindings))
    for name, value in options.bindings.consts.items():
        array = np.asarray(value)
        yield repr((name, array.dtype, array.shape))
        yield repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    if isinstance(source, onnx.ModelProto):
        yield source.SerializeToString()
    elif isinstance(source, bytes):
        yield source
    else:
        yield (content := Path(source).read_bytes())
        yield from external_files(Path(source), content)
