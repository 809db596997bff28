"""The files that describe a compiled folder, which change whenever a file is added to it."""

from __future__ import annotations

from pathlib import Path

from tensorkiln.codegen.emit.manifest import Manifest
from tensorkiln.codegen.emit.rendering import render


def descriptions(manifest: Manifest) -> dict[str, str]:
    """The manifest and the CMake file, which list the other files."""
    return {
        "CMakeLists.txt": render("CMakeLists.txt", manifest.name, manifest=manifest),
        f"{manifest.name}.json": manifest.as_stored(),
    }


def write_texts(folder: Path, texts: dict[str, str]) -> None:
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8", newline="\n")
