"""Building a compiled folder for a destination, as libraries and as programs."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tensorkiln.codegen.emit.wrappers import public_functions
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import Model, cache
from tensorkiln.runtime.platforms import platform_for
from tensorkiln.runtime.toolchain import Toolchain, find_toolchain, first_compiler, ziglang
from tensorkiln.tools.package.destinations import Destination

_STACK_PROBE = Path(__file__).with_name("stack_probe.c")


def toolchain_for(destination: Destination) -> Toolchain:
    """Zig has the headers and the libraries of every system, in their old versions too."""
    if not ziglang():
        raise ToolchainError("packages are built with Zig", "Run `pip install ziglang`.")
    if destination.system is None:
        platform = platform_for(destination.target)
        return platform.toolchain if platform else find_toolchain()
    triple = f"{destination.machine}-{destination.system.triple}"
    found = first_compiler("TENSORKILN_CC_PACKAGE", ziglang("-target", triple))
    assert found is not None
    return found


class Binaries:
    def __init__(self, model: Model, destination: Destination, scratch: Path) -> None:
        self.model, self.manifest, self.destination = model, model.manifest, destination
        self._toolchain, self._scratch = toolchain_for(destination), scratch
        self._system = destination.system.name if destination.system else None

    @cached_property
    def _objects(self) -> list[str]:
        folder, manifest, toolchain = self.model.folder, self.manifest, self._toolchain
        flags = toolchain.flags_for(manifest) + ["-fPIC"] * (not self.destination.target.is_bare)

        def fill(place: Path) -> None:
            toolchain.compile(folder, manifest.sources, flags, place)
            if self._system == "windows" and self.destination.machine == "x86_64":
                toolchain.compile(_STACK_PROBE.parent, [_STACK_PROBE.name], [], place)

        place = cache.made_from(folder, manifest.files, f"package by {toolchain}", fill)
        return [str(path) for path in sorted(place.glob("*.o"))]

    def static(self, path: Path) -> None:
        form = {"windows": "coff", "macos": "darwin"}.get(self._system or "", "gnu")
        path.parent.mkdir(parents=True, exist_ok=True)
        archiver = [sys.executable, "-m", "ziglang", "ar", f"--format={form}", "rcsD"]
        done = subprocess.run([*archiver, path, *self._objects], capture_output=True, text=True)
        if done.returncode != 0:
            raise ToolchainError(f"Zig's archiver failed:\n{done.stderr}")

    def shared(self, path: Path, stub: Path | None = None) -> None:
        """`stub` is where the import library of a DLL goes."""
        functions, exports = public_functions(self.manifest), self._scratch / "exports.def"
        if self._system == "windows":
            exports.write_text("\n".join(["EXPORTS", *functions, ""]))
            flags = [exports.name, "-Wl,--out-implib,stub.lib"]
        elif self._system == "macos":
            flags = ["-install_name", f"@rpath/{path.name}", "-headerpad_max_install_names"]
        else:
            exports.write_text(f"{{ global: {'; '.join(functions)}; local: *; }};\n")
            flags = [f"-Wl,-soname,{path.name}", f"-Wl,--version-script={exports.name}"]
        self._link(["-shared", *flags], path)
        if stub is not None and self._system == "windows":
            _move(self._scratch / "stub.lib", stub)

    def program(self, source: str, path: Path) -> None:
        """`source` is the file of the compiled folder that has `main`."""
        self._link([str(self.model.folder / source)], path)

    def _link(self, inputs: Sequence[str], path: Path) -> None:
        """In the scratch folder, since the linker leaves other files beside its result."""
        libraries = ["-lm", "-pthread"] * (self._system == "linux")
        arguments = ["-O2", "-s", *inputs, *self._objects, *libraries, "-o", path.name]
        self._toolchain.run(arguments, self._scratch)
        _move(self._scratch / path.name, path)


def _move(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, path)
