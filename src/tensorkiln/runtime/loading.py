"""Opening a compiled folder, which needs no part of the compiler."""

from __future__ import annotations

import os
from pathlib import Path

from tensorkiln.codegen.emit import Manifest
from tensorkiln.errors import ModelError
from tensorkiln.runtime.model import Model


def load(folder: str | os.PathLike[str]) -> Model:
    """Open what `Model.save` or `tensorkiln compile` wrote: the folder, or its .json file.

    The model takes a copy of the files, so the folder may then change or go.
    """
    path = Path(folder).absolute()
    if not path.exists():
        raise ModelError(f"{folder} does not exist", "Check the path.")
    manifest = Manifest.read(path) if path.is_file() else Manifest.find(path)
    model = Model(path.parent if path.is_file() else path, manifest)
    if Manifest.find(model.folder) != manifest:
        raise ModelError(f"{folder} changed while it was being loaded", "Load it again.")
    return model
