"""Adding the .wasm file to a folder that was compiled for WebAssembly."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from pathlib import Path

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.descriptions import descriptions, write_texts
from tensorkiln.codegen.emit.wrappers import public_functions
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import cache
from tensorkiln.runtime.platforms import WebAssembly


def packaged(folder: Path, manifest: Manifest) -> tuple[Path, Manifest]:
    """The folder to save. For wasm32 it is a copy that also has the built module."""
    file, target = f"{manifest.name}.wasm", targets.resolve(manifest.target)
    if target.machine != "wasm32" or file in manifest.files:
        return folder, manifest
    platform = WebAssembly(target)
    try:
        toolchain = platform.toolchain
    except ToolchainError as error:
        logging.getLogger("tensorkiln").warning("%s is not written, since %s", file, error)
        return folder, manifest
    fuller = dataclasses.replace(manifest, files=sorted([*manifest.files, file]))

    def fill(place: Path) -> None:
        for each in manifest.files:
            (place / each).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / each, place / each)
        write_texts(place, descriptions(fuller))
        objects = map(str, platform.objects(folder, manifest))
        platform.link_module([*manifest.cflags, *objects], public_functions(manifest), place / file)

    return cache.made_from(folder, manifest.files, f"module by {toolchain}", fill), fuller
