"""Finding a C compiler, and running it."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.emit import Manifest
from tensorkiln.errors import ToolchainError

_LINES_OF_DIAGNOSTICS = 20


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    version: str

    @property
    def is_zig(self) -> bool:
        return "ziglang" in self.command

    def build(
        self,
        folder: Path,
        manifest: Manifest,
        output: Path,
        flags: Sequence[str] = (),
        main: str | None = None,
    ) -> None:
        """Make a shared library of a compiled folder, or with the source `main` a program."""
        sources = [*manifest.sources, *([main] if main else [])]
        level = [] if any(word.startswith("-O") for word in self.command) else ["-O2"]
        options = [*level, "-fPIC", *manifest.cflags, *flags]
        if self.is_zig:
            options += ["-g0", "-mcpu=native"]
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [str(Path(scratch, f"{number}.o")) for number in range(len(sources))]

            def compile_one(source: str, result: str) -> None:
                self.run([*options, "-c", f"./{source}", "-o", result], folder)

            list(pool.map(compile_one, sources, objects))
            # Zig would first build a C library of its own; the process has one already.
            bare = self.is_zig and not main and sys.platform == "linux"
            libraries = ["-nostdlib"] if bare else ["-lm", "-pthread"]
            kind = [] if main else ["-shared"]
            self.run([*kind, *flags, *objects, *libraries, "-o", str(output.resolve())], folder)

    def run(self, arguments: Sequence[str], folder: Path) -> None:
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
                f"the C compiler ({shlex.join(self.command)}) failed. Set CC to use another.\n"
                + diagnostics
            )


def find_toolchain() -> Toolchain:
    """`$CC`, else the system's compiler, else the one in the `ziglang` package."""
    if chosen := os.environ.get("CC", "").strip():
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if (program := shutil.which(words[0])) is None:
            raise ToolchainError(f"CC is {chosen!r}, which was not found. Correct or unset it.")
        return _identify((str(Path(program).absolute()), *words[1:]))
    for name in ("cc", "gcc", "clang"):
        if program := shutil.which(name):
            return _identify((program,))
    if importlib.util.find_spec("ziglang"):
        return _identify((sys.executable, "-m", "ziglang", "cc"))
    raise ToolchainError(
        "no C compiler was found. Install gcc or clang, set CC, or run `pip install ziglang`."
    )


@functools.cache
def _identify(command: tuple[str, ...]) -> Toolchain:
    try:
        done = subprocess.run([*command, "--version"], capture_output=True, text=True)
    except OSError as error:
        raise ToolchainError(f"{command[0]} does not start: {error}. Set CC to another.") from None
    return Toolchain(command, done.stdout.partition("\n")[0])
