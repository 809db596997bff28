"""Copying a compiled model into a folder that may hold other models and the user's own files."""

from __future__ import annotations

import filecmp
import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tensorkiln import seals
from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.descriptions import descriptions
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.errors import InputError, ModelError
from tensorkiln.files import replacing

# All the models of a folder share it.
_BUILD_FILE = "CMakeLists.txt"


def publish(source: Path, manifest: Manifest, folder: Path) -> None:
    """Replace the earlier build of the model, except for files that the user has changed."""
    require_files(source, manifest.files)
    main, record = folder / f"{manifest.name}.c", folder / tuning_record(manifest)
    copies = {file: source / file for file in manifest.files if file != _BUILD_FILE}
    if (folder / _BUILD_FILE).exists() and all(_same(x, folder / y) for y, x in copies.items()):
        # A model that is saved where it was loaded from must not seal the user's edits.
        return
    with replacing(main, seals.C, _earlier_files(folder, manifest)) as staged:
        models = _models_in(folder)
        _refuse_shared_files(manifest, models, folder)
        if record.is_file() and _same_record(record, copies.get(record.name, record)):
            # Measurements are kept. They stay in the seal, so that the next --tune may renew them.
            copies.pop(record.name, None)
            if (seal := seals.read(main)) is None or seal.covers(record):
                copies[record.name] = record
        for file, original in copies.items():
            (staged.parent / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, staged.parent / file)
        if _needs_build_file(folder / _BUILD_FILE, manifest, models):
            models[manifest.name] = manifest
            text = "\n".join(_library(models[name]) for name in sorted(models))
            staged.with_name(_BUILD_FILE).write_text(text, encoding="utf-8", newline="\n")
            seals.append(staged.with_name(_BUILD_FILE), seals.CMAKE)


def tuning_record(manifest: Manifest) -> str:
    return f"{manifest.name}_tuning.json"


def require_files(folder: Path, files: Iterable[str]) -> None:
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise ModelError(f"{folder / missing[0]} is missing", "Compile the model again.")


def _models_in(folder: Path) -> dict[str, Manifest]:
    models = {}
    for source in filter(seals.C.is_signed, folder.glob("*.c")):
        with suppress(ModelError):
            models[source.stem] = Manifest.read(source.with_suffix(".json"))
    return {name: manifest for name, manifest in models.items() if manifest.name == name}


def _refuse_shared_files(manifest: Manifest, models: Mapping[str, Manifest], folder: Path) -> None:
    for name, other in models.items():
        shared = set(manifest.files) & set(other.files) - {_BUILD_FILE}
        if shared and name != manifest.name:
            raise InputError(
                f"{folder / min(shared)} belongs to the model {name}",
                "Choose another folder or --name.",
            )


def _earlier_files(folder: Path, manifest: Manifest) -> list[str]:
    """The files of the last build of this name, without C that the user wrote in their place."""
    record = folder / f"{manifest.name}.json"
    try:
        listed = Manifest.read(record).files
    except ModelError:
        listed = manifest.files if seals.C.is_signed(record.with_suffix(".h")) else []
    own_c = {x for x in listed if x.endswith((".c", ".h")) and not seals.C.is_signed(folder / x)}
    kept = {_BUILD_FILE} | ({tuning_record(manifest)} - set(manifest.files))
    return sorted(set(listed) - own_c - kept)


def _needs_build_file(path: Path, manifest: Manifest, models: Mapping[str, Manifest]) -> bool:
    """The user's own build file stays, and so does an edited one that still builds the model."""
    if not path.is_file() or seals.is_intact(path):
        return True
    if not seals.CMAKE.is_signed(path):
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    if any(text in (_library(each), _version_1_library(each)) for each in models.values()):
        return True
    if set(_library(manifest).splitlines()) <= set(text.splitlines()):
        return False
    raise InputError(
        f"{path} has been changed, and this build needs a new one",
        "Move it away, or delete its first line to maintain it yourself.",
    )


def _library(manifest: Manifest) -> str:
    return descriptions(manifest)[_BUILD_FILE]


def _version_1_library(manifest: Manifest) -> str:
    testbench = any(file.startswith("testbench/") for file in manifest.files)
    bare = targets.resolve(manifest.target).is_bare
    values = {"manifest": manifest, "testbench": testbench, "bare": bare}
    return render("CMakeLists.v1.txt", manifest.name, **values)


def _same(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


def _same_record(first: Path, second: Path) -> bool:
    with suppress(ValueError):
        return first == second or json.loads(first.read_bytes()) == json.loads(second.read_bytes())
    return False
