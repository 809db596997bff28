"""How code for another machine is compiled, linked and started."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.targets import Target
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import cache
from tensorkiln.runtime.boards import BOARDS, Tools
from tensorkiln.runtime.toolchain import Toolchain, first_compiler, ziglang

SUPPORT = Path(__file__).with_name("support")
# The oldest core that has the target's features, so that any other instruction traps.
_OLDEST_CORES = {"aarch64": "cortex-a53", "aarch64-dotprod": "cortex-a76"}
_ADDRESS_SPACE = 1 << 32
# WASI supplies the C headers and libm. None of its system calls is linked.
_WASI = "--target=wasm32-wasi"


class Platform(ABC):
    """Runs a driver for the model, and gives it the three functions of `support/guest.h`."""

    tools: Tools
    runner: str
    get_runner: str
    # Whether a guest's clock counts instructions, and not nanoseconds.
    counts_instructions = False
    # A note that is shown with its measurements.
    caveat = ""
    # Whether its measurements can rank two kernels.
    can_tune = True
    # Without threads, the parts of a kernel run in turn.
    has_threads = False

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def toolchain(self) -> Toolchain:
        return self._find(self.tools)

    def _find(self, tools: Tools) -> Toolchain:
        if found := first_compiler(tools.variable, *tools.compilers):
            return found
        raise ToolchainError(
            f"no C compiler for {self.target.name} was found",
            f"Run {tools.how_to_get}, or set {tools.variable}.",
        )

    @property
    def program(self) -> str:
        """The path of QEMU or Node.js."""
        if found := shutil.which(self.runner):
            return found
        raise ToolchainError(
            f"running code for {self.target.name} here takes {self.runner}, which was not found",
            f"Run {self.get_runner}.",
        )

    @property
    def is_installed(self) -> bool:
        with contextlib.suppress(ToolchainError):
            return bool(self.toolchain and self.program)
        return False

    def objects(self, folder: Path, manifest: Manifest) -> list[Path]:
        """The model's sources, compiled. A profile's clock is left for the driver to supply."""
        toolchain, flags = self.toolchain, manifest.cflags
        parts = ["profile"] if self.has_threads else ["profile", "pool"]
        left_out = [f"{manifest.name}_{part}.c" for part in parts]
        sources = [file for file in manifest.sources if file not in left_out]
        place = cache.made_from(
            folder,
            manifest.files,
            f"objects by {toolchain}",
            lambda place: toolchain.compile(folder, sources, flags, place),
        )
        return sorted(place.glob("*.o"))

    @abstractmethod
    def link(self, inputs: Sequence[str], manifest: Manifest, image: Path) -> None:
        """Make a program of a driver and the model. `inputs` are files and flags."""

    @abstractmethod
    def command(self, image: Path) -> list[str]: ...


class ArmLinux(Platform):
    tools = Tools(
        "TENSORKILN_CC_AARCH64",
        (("aarch64-linux-gnu-gcc",), ("aarch64-none-linux-gnu-gcc",)),
        "`apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross`",
    )
    runner, get_runner = "qemu-aarch64", "`apt install qemu-user`"
    caveat = "This is the emulator's time, which says little about a real processor."
    can_tune = False
    has_threads = True

    def link(self, inputs: Sequence[str], manifest: Manifest, image: Path) -> None:
        port = str(SUPPORT / "posix.c")
        flags = ["-static", "-lm", "-pthread", "-o", str(image)]
        self.toolchain.run([*inputs, port, *flags], image.parent)

    def command(self, image: Path) -> list[str]:
        return [self.program, "-cpu", _OLDEST_CORES.get(self.target.name, "max"), str(image)]


class BareBoard(Platform):
    counts_instructions = True
    caveat = "The count is exact, but it is not one of cycles."

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.board = board = BOARDS[target.name]
        self.tools = board.tools
        self.runner, self.get_runner = board.emulator, f"`apt install {board.package}`"

    @property
    def linker(self) -> Toolchain:
        return _with_flags(self._find(self.tools), *self.board.flags)

    @property
    def toolchain(self) -> Toolchain:
        if self.board.model_tools is None:
            return self.linker
        return _with_flags(self._find(self.board.model_tools), *_in_place_of(self.linker))

    def placement(self, room: int = _ADDRESS_SPACE - 1) -> list[str]:
        """The linker's flags for a program of at most `room` bytes."""
        places = {"vectors": self.board.vectors, "memory": self.board.memory, "bytes": room}
        symbols = (f"-Wl,--defsym=board_{name}={value:#x}" for name, value in places.items())
        return [*symbols, "-T", str(SUPPORT / "board.ld"), "-nostartfiles"]

    def link(self, inputs: Sequence[str], manifest: Manifest, image: Path) -> None:
        board = self.board
        macros = "GUEST_ON_A_BOARD", f'PROCESSOR="{board.processor}"', f"ICOUNT_SHIFT={board.shift}"
        sources = [*(f"-D{macro}" for macro in macros), *inputs, str(SUPPORT / "board.c")]
        arguments = [*sources, "-lm", "-o", str(image)]
        try:
            self.linker.run([*self.placement(board.megabytes << 20), *arguments], image.parent)
        except ToolchainError:
            # This fails too, unless size was the only problem.
            self.linker.run([*self.placement(), *arguments], image.parent)
            raise ToolchainError(
                f"the model does not fit the {board.megabytes} MB of the emulated board "
                f"({board.machine})",
                "Quantize it, or compile it for smaller sizes.",
            ) from None

    def command(self, image: Path) -> list[str]:
        board = self.board
        return [
            *[self.program, "-machine", board.machine, *board.options],
            *["-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"],
            *["-semihosting-config", "enable=on,target=native"],
            *["-icount", f"shift={board.shift},align=off,sleep=off", "-kernel", str(image)],
        ]


def _with_flags(toolchain: Toolchain, *flags: str) -> Toolchain:
    return dataclasses.replace(toolchain, command=(*toolchain.command, *flags))


@functools.cache
def _in_place_of(gcc: Toolchain) -> list[str]:
    """The flags with which clang compiles what this gcc can link."""
    machine = gcc.run(["-dumpmachine"], SUPPORT).strip()
    read = gcc.run(["-M", "-include", "math.h", "-xc", os.devnull], SUPPORT).split()
    headers = next(Path(file).parent for file in read if Path(file).name == "math.h")
    models = [flag for flag in gcc.command if flag.startswith("-mcmodel")]
    return [f"--target={machine}", f"-isystem{headers}", *models]


def _clang_for_wasi() -> list[str]:
    """The command, if this clang has the linker and the libraries."""
    clang = shutil.which("clang")
    return ["clang", _WASI] if clang and _has_wasi(clang) else []


@functools.cache
def _has_wasi(clang: str) -> bool:
    questions = ("-print-prog-name=wasm-ld", "-print-file-name=libc.a", "-print-libgcc-file-name")
    toolchain = Toolchain((clang, _WASI), "")
    with contextlib.suppress(ToolchainError, OSError):
        answers = [Path(toolchain.run([each], SUPPORT).strip()) for each in questions]
        return all(path.is_absolute() and path.is_file() for path in answers)
    return False


class WebAssembly(Platform):
    runner, get_runner = "node", "`apt install nodejs`"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.tools = Tools(
            "TENSORKILN_CC_WASM32",
            (tuple(_clang_for_wasi()), tuple(ziglang(_WASI))),
            "`pip install ziglang` or `apt install clang lld wasi-libc libclang-rt-dev-wasm32`",
        )

    def link(self, inputs: Sequence[str], manifest: Manifest, image: Path) -> None:
        self.link_module(inputs, ["serve"], image)

    def link_module(self, inputs: Sequence[str], exports: Sequence[str], module: Path) -> None:
        flags = [*inputs, "-O2", "-Wl,--no-entry", "-Wl,--strip-all"]
        # Make a stack overflow trap. Zig does this by default.
        flags += ["-Wl,--stack-first"] * (not self.toolchain.is_zig)
        flags += ["-Wl,-z,stack-size=262144", *(f"-Wl,--export={name}" for name in exports)]
        flags += ["-o", str(module)]
        try:
            # Most models need no C library, and Zig would first have to build one.
            self.toolchain.run([*flags, "-nostdlib"], module.parent)
        except ToolchainError:
            library = [str(SUPPORT / "wasi.c"), "-mexec-model=reactor", "-lm"]
            self.toolchain.run([*flags, *library], module.parent)

    def command(self, image: Path) -> list[str]:
        # Skip V8's baseline compiler, so that the first call runs optimized code.
        return [self.program, "--no-liftoff", str(SUPPORT / "node.mjs"), str(image)]


_PLATFORMS: dict[str | None, type[ArmLinux | WebAssembly]] = {
    "aarch64": ArmLinux,
    "wasm32": WebAssembly,
}


def platform_for(target: Target) -> Platform | None:
    """Where a target's code runs if this processor cannot run it."""
    if targets.host_can_run(target):
        return None
    kind = BareBoard if target.name in BOARDS else _PLATFORMS.get(target.machine)
    return kind(target) if kind else None
