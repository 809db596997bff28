"""How code for another machine is compiled, linked and started."""

from __future__ import annotations

import contextlib
import functools
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.targets import Target
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import cache
from tensorkiln.runtime.toolchain import Toolchain, first_compiler, ziglang

SUPPORT = Path(__file__).with_name("support")
# QEMU's clock advances by 2^7 ns with each instruction, which is several ticks of any counter.
_ICOUNT_SHIFT = 7
_ADDRESS_SPACE = 1 << 32
# WASI supplies the C headers and libm. None of its system calls is linked.
_WASI = "--target=wasm32-wasi"


class Platform(ABC):
    """Runs a driver for the model, and gives it the three functions of `support/guest.h`."""

    variable: str
    compilers: Sequence[Sequence[str]]
    get_compiler: str
    runner: str
    get_runner: str
    # Whether a guest's clock counts instructions, and not nanoseconds.
    counts_instructions = False
    # A note that is shown with its measurements.
    caveat = ""
    # Whether its measurements can rank two kernels.
    can_tune = True

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def toolchain(self) -> Toolchain:
        if found := first_compiler(self.variable, *self.compilers):
            return found
        raise ToolchainError(
            f"no C compiler for {self.target.name} was found",
            f"Run {self.get_compiler}, or set {self.variable}.",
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
        sources = [file for file in manifest.sources if file != f"{manifest.name}_profile.c"]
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
    variable = "TENSORKILN_CC_AARCH64"
    compilers = (["aarch64-linux-gnu-gcc"], ["aarch64-none-linux-gnu-gcc"])
    get_compiler = "`apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross`"
    runner, get_runner = "qemu-aarch64", "`apt install qemu-user`"
    caveat = "This is the emulator's time, which says little about a real processor."
    can_tune = False

    def link(self, inputs: Sequence[str], manifest: Manifest, image: Path) -> None:
        port = str(SUPPORT / "posix.c")
        flags = ["-static", "-lm", "-pthread", "-o", str(image)]
        self.toolchain.run([*inputs, port, *flags], image.parent)

    def command(self, image: Path) -> list[str]:
        # The oldest core that has the target's features, so that any other instruction traps.
        core = {"aarch64": "cortex-a53", "aarch64-dotprod": "cortex-a76"}.get(
            self.target.name, "max"
        )
        return [self.program, "-cpu", core, str(image)]


@dataclass(frozen=True)
class _Board:
    name: str
    memory: int
    megabytes: int
    # The address of the FPGA's registers, and the rate of the counter among them.
    registers: int
    hertz: int


_BOARDS = {
    "cortex-m4": _Board("mps2-an386", 0x21000000, 16, 0x40028000, 25_000_000),
    "cortex-m7": _Board("mps2-an500", 0x60000000, 16, 0x40028000, 25_000_000),
    "cortex-m55": _Board("mps3-an547", 0x60000000, 256, 0x49302000, 20_000_000),
}


class CortexM(Platform):
    variable = "TENSORKILN_CC_CORTEX_M"
    compilers = (["arm-none-eabi-gcc"],)
    get_compiler = "`apt install gcc-arm-none-eabi libnewlib-arm-none-eabi`"
    runner, get_runner = "qemu-system-arm", "`apt install qemu-system-arm`"
    counts_instructions = True
    caveat = "The count is exact, but it is not one of cycles."

    def link(self, inputs: Sequence[str], manifest: Manifest, image: Path) -> None:
        board = _BOARDS[self.target.name]
        flags = [
            f"-DFPGA={board.registers:#x}",
            f"-DNANOSECONDS_PER_TICK={10**9 // board.hertz}",
            f"-DICOUNT_SHIFT={_ICOUNT_SHIFT}",
            f"-Wl,--defsym=board_memory={board.memory:#x}",
            *["-T", str(SUPPORT / "cortex_m.ld"), "-nostartfiles", "--specs=nosys.specs"],
        ]
        arguments = [*inputs, str(SUPPORT / "cortex_m.c"), *flags, "-lm", "-o", str(image)]

        def link_within(size: int) -> None:
            self.toolchain.run([f"-Wl,--defsym=board_bytes={size:#x}", *arguments], image.parent)

        try:
            link_within(board.megabytes << 20)
        except ToolchainError:
            # This fails too, unless size was the only problem.
            link_within(_ADDRESS_SPACE - 1)
            raise ToolchainError(
                f"the model does not fit the {board.megabytes} MB of the emulated board "
                f"({board.name})",
                "Quantize it, or compile it for smaller sizes.",
            ) from None

    def command(self, image: Path) -> list[str]:
        return [
            *[self.program, "-machine", _BOARDS[self.target.name].name],
            *["-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"],
            *["-semihosting-config", "enable=on,target=native"],
            *["-icount", f"shift={_ICOUNT_SHIFT},align=off,sleep=off", "-kernel", str(image)],
        ]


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
    variable = "TENSORKILN_CC_WASM32"
    get_compiler = (
        "`pip install ziglang` or `apt install clang lld wasi-libc libclang-rt-dev-wasm32`"
    )
    runner, get_runner = "node", "`apt install nodejs`"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.compilers = (_clang_for_wasi(), ziglang(_WASI))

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


_PLATFORMS: dict[str | None, type[ArmLinux | CortexM | WebAssembly]] = {
    "aarch64": ArmLinux,
    "cortex-m": CortexM,
    "wasm32": WebAssembly,
}


def platform_for(target: Target) -> Platform | None:
    """Where a target's code runs if this processor cannot run it."""
    kind = None if targets.host_can_run(target) else _PLATFORMS.get(target.machine)
    return kind(target) if kind else None
