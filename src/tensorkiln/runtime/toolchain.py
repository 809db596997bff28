"""Finding a C compiler, and running it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.codegen.emit import Manifest
from tensorkiln.errors import ToolchainError

_LINES_OF_DIAGNOSTICS = 20
_WINDOWS = os.name == "nt"


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    version: str
    # The environment variable that overrides this compiler.
    variable: str = "CC"

    @property
    def is_zig(self) -> bool:
        return "ziglang" in self.command or Path(self.command[0]).stem == "zig"

    @property
    def is_microsofts(self) -> bool:
        """Whether it is cl.exe, or a clang that stands in for it."""
        return Path(self.command[0]).stem.lower() == "cl" or "-windows-msvc" in self.version

    def flags_for(self, manifest: Manifest) -> list[str]:
        return _zig_flags(manifest.cflags) if self.is_zig else manifest.cflags

    def build(
        self,
        folder: Path,
        manifest: Manifest,
        output: Path,
        flags: Sequence[str] = (),
        main: str | None = None,
    ) -> None:
        """Build a compiled folder as a shared library, or as a program if `main` is given."""
        sources = [*manifest.sources, *([main] if main else [])]
        options = [*["-fPIC"] * (not _WINDOWS), *self.flags_for(manifest), *flags]
        with tempfile.TemporaryDirectory() as scratch:
            objects = self.compile(folder, sources, options, Path(scratch))
            # Zig would first build a C library of its own; the process has one already.
            bare = self.is_zig and not main and sys.platform == "linux"
            posix = ["-lm", *["-pthread"] * (manifest.threads > 1)]
            libraries = ["-nostdlib"] if bare else [] if _WINDOWS else posix
            kind = [] if main else ["-shared"]
            # Hashing the weights would take most of the linker's time.
            kind += ["-Wl,--build-id=none"] * (sys.platform == "linux" and not main)
            self.run([*kind, *options, *objects, *libraries, "-o", str(output.resolve())], folder)

    def compile(
        self, folder: Path, sources: Sequence[str], flags: Sequence[str], place: Path
    ) -> list[str]:
        """Compile sources in parallel, into objects of the same names in `place`."""
        level = [] if any(word.startswith("-O") for word in self.command) else ["-O2"]
        options = [*level, *flags, *["-g0"] * self.is_zig]
        objects = [str(place.resolve() / f"{Path(source).stem}.o") for source in sources]

        def compile_one(source: str, result: str) -> None:
            self.run([*options, "-c", f"./{source}", "-o", result], folder)

        # The largest go first, so that no core is left waiting for one at the end.
        jobs = sorted(
            zip(sources, objects, strict=True), key=lambda x: -(folder / x[0]).stat().st_size
        )
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda job: compile_one(*job), jobs))
        return objects

    def disassemble(self, program: Path) -> str:
        asked = self.run(["-print-prog-name=objdump"], program.parent).strip()
        command = [
            shutil.which(asked) or asked,
            "--disassemble",
            "--no-show-raw-insn",
            str(program),
        ]
        try:
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise ToolchainError(f"{asked} cannot read what {self.command[0]} builds.") from None

    def run(self, arguments: Sequence[str], folder: Path) -> str:
        done = subprocess.run(
            [*self.command, *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode != 0:
            diagnostics = "\n".join(done.stderr.splitlines()[:_LINES_OF_DIAGNOSTICS])
            raise ToolchainError(
                f"the C compiler ({shlex.join(self.command)}) failed:\n{diagnostics}",
                f"Set {self.variable} to use another.",
            )
        return done.stdout


def _zig_flags(cflags: Sequence[str]) -> list[str]:
    """Zig's default is the host's processor. Folders of version 1 have a `-march` that it lacks."""
    arm = re.compile(r"-march=arm(v\d+)\.(\d+)-a")
    spelled = [arm.sub(r"-mcpu=baseline+\1_\2a", flag) for flag in cflags]
    return ["-mcpu=baseline", *spelled]


def find_toolchain() -> Toolchain:
    """`$CC`, else the system's compiler, else the one in the `ziglang` package."""
    # On Windows `clang` links as Microsoft's compilers do, so its libraries would export nothing.
    names = ["cc", "gcc", *["clang"] * (not _WINDOWS)]
    found = first_compiler("CC", *([name] for name in names), ziglang())
    if found is None:
        raise ToolchainError(
            "no C compiler was found", "Install gcc or clang, set CC, or run `pip install ziglang`."
        )
    if found.is_microsofts:
        raise ToolchainError(
            f"Python cannot call what {found.command[0]} builds",
            "Set CC to MinGW's gcc or clang, or unset it and run `pip install ziglang`.",
        )
    return found


def ziglang(*flags: str) -> list[str]:
    """The command for the compiler in the `ziglang` package, or none."""
    present = importlib.util.find_spec("ziglang")
    return [sys.executable, "-m", "ziglang", "cc", *flags] if present else []


def first_compiler(variable: str, *commands: Sequence[str]) -> Toolchain | None:
    """The compiler that the environment variable names, else the first that is installed."""
    if chosen := os.environ.get(variable, "").strip():
        commands = ([chosen] if shutil.which(chosen) else _words(chosen),)
    extra = _words(os.environ.get("TENSORKILN_CFLAGS", ""))
    for words in commands:
        if words and (program := shutil.which(words[0])):
            return _identify((str(Path(program).absolute()), *words[1:], *extra), variable)
    if chosen:
        raise ToolchainError(
            f"{variable} is {chosen!r}, which was not found", "Correct or unset it."
        )
    return None


def _words(command: str) -> list[str]:
    """On Windows a backslash is part of a path, and escapes nothing."""
    return shlex.split(command.replace("\\", "\\\\") if _WINDOWS else command)


@functools.cache
def _identify(command: tuple[str, ...], variable: str) -> Toolchain:
    try:
        done = subprocess.run(
            [*command, "--version"], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise ToolchainError(
            f"{command[0]} does not start: {error}", f"Set {variable} to another."
        ) from None
    return Toolchain(command, " ".join(done.stdout.splitlines()[:2]), variable)
