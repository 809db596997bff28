"""Compiling through the cache."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from tensorkiln import rewrite
from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.text import library_name
from tensorkiln.codegen.schedules import Machine
from tensorkiln.compiler import Observer, Options, compile_graph, compile_program
from tensorkiln.errors import ModelError
from tensorkiln.importers import ModelSource, load_model, pytorch
from tensorkiln.importers.onnx_file import external_files
from tensorkiln.loops.program import Program
from tensorkiln.lower import ops
from tensorkiln.runtime import Model, cache

log = logging.getLogger("tensorkiln")
_NOTES = "notes.txt"
_MOST_THREADS = 256


def model_name(source: object, name: str | None) -> str:
    if name is None:
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else "model"
        return library_name(stem)
    if library_name(name) != name:
        raise ModelError(
            "the name must be a C identifier that neither C nor CMake reserves, "
            f"such as {library_name(name)}"
        )
    return name


def machine_for(target: str, threads: int, exact: bool) -> Machine:
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise ModelError(f"threads must be a whole number from 1 to {_MOST_THREADS}")
    chosen = targets.resolve(target)
    if threads > 1 and chosen.is_bare:
        raise ModelError(f"{chosen.name} has no threads", "Compile for one.")
    return Machine(chosen, threads, exact)


def generate(source: ModelSource, options: Options, observer: Observer) -> Model:
    """Generate the model's C in the cache. The C compiler runs at the first call."""

    def fill(folder: Path) -> None:
        notes: list[str] = []
        observer.progress("Reading the model")
        listener = dataclasses.replace(observer, note=notes.append)
        compile_graph(load_model(source), options, folder, listener)
        (folder / _NOTES).write_text(json.dumps(notes))

    key = None if observer.dump or _has_plugins(options) else _key(source, options)
    folder = cache.entry(key, fill)
    for note in json.loads((folder / _NOTES).read_text()):
        observer.note(note)
    return Model(folder, Manifest.find(folder))


def generate_program(program: Program, options: Options, observer: Observer) -> Model:
    folder = cache.entry(None, lambda place: compile_program(program, options, place, observer))
    return Model(folder, Manifest.find(folder))


def _has_plugins(options: Options) -> bool:
    """Whether a plugin is loaded. The cache key cannot cover its code."""
    own_patterns = options.patterns not in (None, rewrite.BUILT_IN)
    if own_patterns or pytorch.has_users_translations():
        return True
    return any(definition.is_users for definition in ops.definitions())


def _key(source: ModelSource, options: Options) -> str | None:
    try:
        return cache.fingerprint(_key_parts(source, options))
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
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_stable_repr, value)))
    return repr(value)


def _key_parts(source: ModelSource, options: Options) -> Iterator[bytes | str | Path]:
    yield cache.own_fingerprint()
    yield f"onnx {onnx.__version__}, numpy {np.__version__}"
    bindings = dataclasses.replace(options.bindings, consts={})
    yield _stable_repr(dataclasses.replace(options, bindings=bindings, patterns=None))
    for name, value in options.bindings.consts.items():
        array = np.asarray(value)
        yield repr((name, array.dtype, array.shape))
        yield repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    if isinstance(source, onnx.ModelProto):
        yield source.SerializeToString()
    elif isinstance(source, bytes):
        yield source
    else:
        others = external_files(Path(source))
        yield from (Path(source), *others)
