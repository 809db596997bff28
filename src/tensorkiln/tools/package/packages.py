"""A request for a package, and the writing of it."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.errors import ModelError
from tensorkiln.files import replacing
from tensorkiln.runtime import Model
from tensorkiln.tools.package.binaries import Binaries, toolchain_for
from tensorkiln.tools.package.crate import Crate
from tensorkiln.tools.package.destinations import Destination
from tensorkiln.tools.package.forms import Form
from tensorkiln.tools.package.library import Library
from tensorkiln.tools.package.wheel import Wheel

_FORMS: dict[str, type[Library | Wheel | Crate]] = {
    "library": Library,
    "wheel": Wheel,
    "crate": Crate,
}
_NUMBER = "(0|[1-9][0-9]{0,8})"


@dataclass(frozen=True)
class Package:
    """What cannot be built is refused as this is made, before any model is compiled."""

    kind: str
    name: str
    version: str
    destination: Destination

    def __post_init__(self) -> None:
        if (form := _FORMS.get(self.kind)) is None:
            raise ModelError(f"a package is a {', a '.join(_FORMS)}, not {self.kind!r}")
        if not re.fullmatch(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}", self.version):
            raise ModelError(f"a version is three numbers, such as 1.0.2, not {self.version!r}")
        # Some file systems ignore case, and no package's name may end in an underscore.
        if self.name.strip("_").lower() in map(str.lower, form.reserved) or self.name[-1] == "_":
            raise ModelError(
                f"{form.language} does not allow a {self.kind} named {self.name}",
                f"Choose another with --name, such as {self.name.strip('_')}_model.",
            )
        if form is Wheel and self.destination.system is None:
            raise ModelError(
                f"a wheel is for x86-64 or 64-bit Arm, and {self.destination} is neither",
                "Leave out --target, or package it as a library or a crate.",
            )
        toolchain_for(self.destination)

    def write(self, model: Model, folder: Path) -> list[Path]:
        """Returns the files. It writes all of them or none, and replaces none of the user's."""
        with tempfile.TemporaryDirectory() as scratch:
            form = _FORMS[self.kind](Binaries(model, self.destination, Path(scratch)), self.version)
            earlier = [*form.earlier_files, f"{self.name}.h"]
            earlier += [f"testbench/{x.name}" for x in folder.glob(f"testbench/{self.name}_*")]
            with replacing(folder / form.main_file, form.seal, earlier) as main:
                form.fill(staged := main.parent)
                _add_testbenches(form, staged)
                files = [x.relative_to(staged) for x in staged.rglob("*") if x.is_file()]
        return sorted(folder / file for file in files)


def _add_testbenches(form: Form, folder: Path) -> None:
    """They check the packaged code on the computer that it is for, with nothing installed."""
    system = form.destination.system
    if not (files := [x for x in form.manifest.files if x.startswith("testbench/")]):
        return
    # Without a system there is no program, so the source needs its header.
    header = None if system else f"{form.name}.h"
    for file in filter(None, [*files, form.weights_file, header]):
        if system is None or file.endswith((".bin", ".weights")):
            form.copy(file, folder / file)
        elif file.endswith(".c"):
            suffix = ".exe" * (system.name == "windows")
            form.binaries.program(file, (folder / file).with_suffix(suffix))
