"""What every kind of package has in common."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensorkiln import seals
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.tools.package.binaries import Binaries


class Form(ABC):
    # The names that a package cannot have, and whose they are.
    reserved: Collection[str]
    language: str
    # How the main file holds the checksums of all.
    seal: seals.Format

    def __init__(self, binaries: Binaries, version: str) -> None:
        self.binaries, self.version = binaries, version
        self.manifest, self.destination = binaries.manifest, binaries.destination
        self.name = self.manifest.name

    @property
    @abstractmethod
    def main_file(self) -> str: ...

    @property
    def earlier_files(self) -> list[str]:
        """What an earlier package of this kind and name may have left in the folder."""
        return []

    @abstractmethod
    def fill(self, folder: Path) -> None: ...

    @property
    def weights_file(self) -> str | None:
        return f"{self.name}.weights" if "weights" in self.manifest.context else None

    def copy(self, file: str, path: Path) -> None:
        """Copy a file of the compiled folder."""
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.binaries.model.folder / file, path)

    def write(self, path: Path, template: str, **values: Any) -> None:
        values |= {"manifest": self.manifest, "version": self.version}
        text = render(template, self.name, __package__, destination=self.destination, **values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")
