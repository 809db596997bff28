"""A compiled model that Python can call, whether it runs in this process or in an emulator.

What only some uses need is imported late, so that loading a model does not import the compiler.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.runtime.building import library_of
from tensorkiln.runtime.calling import Caller
from tensorkiln.runtime.publishing import publish
from tensorkiln.runtime.snapshot import Snapshot
from tensorkiln.runtime.workspace import Library

if TYPE_CHECKING:
    from tensorkiln.runtime.guest import Image


class Model(Caller):
    """A compiled model. Several threads may call it at once.

    Calls take turns if it has states or draws random numbers.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        """With the manifest of an entry, it is that entry of a new model."""
        self._open(Snapshot(folder, manifest.whole), manifest.entry)

    def _open(self, files: Snapshot, entry: str) -> None:
        self._files = files
        super().__init__(files.manifest, functools.cache(functools.partial(_built, files)))
        if entry:
            vars(self).update(vars(self[entry]))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the model's files and what it remembers, and builds its own code."""
        with (memory := self._memory).lock:
            remembered = {"state": memory.written(), "seed": (memory.seed, memory.counter)}
            return {"files": self._files, "entry": self._manifest.entry, **remembered}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        self._open(saved["files"], saved["entry"])
        self.reset(saved["state"])
        self.seed(*saved["seed"])

    def __repr__(self) -> str:
        return f"<tensorkiln.Model {'; '.join(map(_signature, self._manifest.functions))}>"

    def _repr_html_(self) -> str:
        from tensorkiln.runtime import notebook

        return "".join(map(notebook.summary, self._manifest.functions))

    @property
    def folder(self) -> Path:
        """The model's own copy of its files, in the cache. It must not be changed."""
        return self._files.folder

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the C, which `tensorkiln.load` also reads, and for wasm32 the built module."""
        from tensorkiln.runtime import webassembly

        publish(*webassembly.packaged(self.folder, self._manifest.whole), Path(folder))


def _built(files: Snapshot) -> Library | Image:
    if targets.host_can_run(targets.resolve(files.manifest.target)):
        return library_of(files)
    from tensorkiln.runtime.guest import Image

    return Image(files)


def _signature(function: Manifest) -> str:
    inputs, outputs = (
        ", ".join(f"{port.name}: {port.dtype}{port.shape}" for port in ports)
        for ports in (function.inputs, function.outputs)
    )
    return f"{function.prefix}({inputs}) -> {outputs}"
