"""Headers and libraries, in the folders where CMake and pkg-config look for them."""

from __future__ import annotations

from pathlib import Path

from tensorkiln import seals
from tensorkiln.tools.package.destinations import SYSTEMS
from tensorkiln.tools.package.forms import Form

# The package's folders are searched before the system's, so it would hide these.
_SYSTEM_LIBRARIES = "c dl gcc gcc_s kernel32 m msvcrt pthread rt ucrt util System"
_SYSTEM_HEADERS = """
alloca assert ctype endian fcntl features fenv inttypes io limits locale malloc math memory process
sched setjmp signal stdarg stdatomic stdbool stddef stdint stdio stdlib string strings threads time
unistd wchar wctype windows
"""


class Library(Form):
    reserved = frozenset(f"{_SYSTEM_LIBRARIES} {_SYSTEM_HEADERS}".split())
    language = "the C library"
    seal = seals.HTML

    @property
    def main_file(self) -> str:
        return f"{self.name}.md"

    @property
    def earlier_files(self) -> list[str]:
        libraries = [file for x in SYSTEMS.values() for file in (x.shared, x.static, x.stub)]
        return [file.format(self.name) for file in (*libraries, "include/{}_pool.h")]

    def fill(self, folder: Path) -> None:
        name, system = self.name, self.destination.system
        files = {"static": (system or SYSTEMS["linux"]).static.format(name)}
        self.binaries.static(folder / files["static"])
        if system is not None:
            files |= {"shared": system.shared.format(name), "stub": system.stub.format(name)}
            self.binaries.shared(folder / files["shared"], folder / files["stub"])
        for header in {f"{name}.h", f"{name}_pool.h"} & set(self.manifest.files):
            self.copy(header, folder / "include" / header)
        if self.weights_file:
            self.copy(self.weights_file, folder / self.weights_file)

        is_linux = system.name == "linux" if system else not self.destination.target.is_bare
        needs = ["-lm"] * (is_linux or not system)
        needs += ["-pthread"] * (is_linux and self.manifest.threads > 1)
        for file, template in {
            f"lib/cmake/{name}/{name}Config.cmake": "Config.cmake",
            f"lib/cmake/{name}/{name}ConfigVersion.cmake": "ConfigVersion.cmake",
            f"lib/pkgconfig/{name}.pc": "library.pc",
            self.main_file: "library.md",
        }.items():
            self.write(folder / file, template, files=files, needs=needs)
