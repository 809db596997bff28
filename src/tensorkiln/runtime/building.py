"""Building a compiled folder for this process."""

from __future__ import annotations

from tensorkiln.runtime import cache
from tensorkiln.runtime.snapshot import Snapshot
from tensorkiln.runtime.toolchain import find_toolchain
from tensorkiln.runtime.workspace import Library


def library_of(files: Snapshot) -> Library:
    folder, manifest, toolchain = files.folder, files.manifest, find_toolchain()
    built = cache.made_from(
        folder,
        manifest.files,
        repr(toolchain),
        lambda place: toolchain.build(folder, manifest, place / "model.so"),
    )
    return Library(manifest, built / "model.so", files.weights)
