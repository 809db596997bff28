"""The bare boards that QEMU counts instructions on, and the compilers for them, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tools:
    """A cross compiler, and the environment variable that overrides it."""

    variable: str
    compilers: tuple[tuple[str, ...], ...]
    how_to_get: str


@dataclass(frozen=True)
class Board:
    # gcc, with the flags that it compiles and links with there.
    tools: Tools
    flags: tuple[str, ...]
    # The header in `support` that starts its processor and reads its clock.
    processor: str
    emulator: str
    package: str
    machine: str
    # Where the vector table and the program go, and the room for the program.
    vectors: int
    memory: int
    megabytes: int
    options: tuple[str, ...] = ()
    # The clock advances by 2^shift ns with each instruction.
    shift: int = 0
    # The compiler of the model itself, if gcc will not do. It gets gcc's headers.
    model_tools: Tools | None = None


_ARM_GCC = Tools(
    "TENSORKILN_CC_CORTEX_M",
    (("arm-none-eabi-gcc",),),
    "`apt install gcc-arm-none-eabi libnewlib-arm-none-eabi`",
)
_RISCV_GCC = Tools(
    "TENSORKILN_CC_RISCV",
    (("riscv64-unknown-elf-gcc",),),
    "`apt install gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf`",
)
# Older versions of clang, and gcc before 14, make scalars of vector types.
_RISCV_CLANG = Tools(
    "TENSORKILN_CC_RISCV_VECTORS",
    tuple((f"clang-{version}",) for version in range(24, 17, -1)),
    "`apt install clang-19`",
)
_NEWLIB = "--specs=nosys.specs"
# An instruction must take several ticks of any of the Arm boards' counters.
_ARM_SHIFT = 7


def _mps(machine: str, vectors: int, memory: int, megabytes: int, fpga: int, hertz: int) -> Board:
    """`fpga` is the address of the FPGA's registers, and `hertz` the rate of its counter."""
    flags = _NEWLIB, f"-DFPGA={fpga:#x}", f"-DNANOSECONDS_PER_TICK={10**9 // hertz}"
    emulator = "qemu-system-arm"
    place = vectors, memory, megabytes
    return Board(
        _ARM_GCC, flags, "cortex_m.h", emulator, emulator, machine, *place, shift=_ARM_SHIFT
    )


def _riscv(bits: int, cpu: str, model_tools: Tools | None = None) -> Board:
    return Board(
        _RISCV_GCC,
        ("--specs=picolibc.specs", "-mcmodel=medany"),
        "riscv.h",
        f"qemu-system-riscv{bits}",
        "qemu-system-misc",
        "virt",
        vectors=0x80000000,
        memory=0x80001000,
        megabytes=1024,
        options=("-cpu", f"rv{bits},{cpu}", "-m", "1088", "-bios", "none"),
        model_tools=model_tools,
    )


BOARDS = {
    "cortex-m0plus": _mps("mps2-an385", 0, 0x21000000, 16, 0x40028000, 25_000_000),
    "cortex-m33": _mps("mps2-an505", 0x10000000, 0x80000000, 16, 0x50302000, 20_000_000),
    "cortex-m4": _mps("mps2-an386", 0, 0x21000000, 16, 0x40028000, 25_000_000),
    "cortex-m7": _mps("mps2-an500", 0, 0x60000000, 16, 0x40028000, 25_000_000),
    "cortex-m55": _mps("mps3-an547", 0, 0x60000000, 256, 0x49302000, 20_000_000),
    "armv7-neon": Board(
        replace(_ARM_GCC, variable="TENSORKILN_CC_ARMV7"),
        (_NEWLIB, "-mthumb", "-mfloat-abi=hard"),
        "cortex_a.h",
        "qemu-system-arm",
        "qemu-system-arm",
        "virt",
        # QEMU puts a device tree at the start of memory.
        vectors=0x40200000,
        memory=0x40201000,
        megabytes=1024,
        options=("-cpu", "cortex-a7", "-m", "1088"),
        shift=_ARM_SHIFT,
    ),
    "rv32imc": _riscv(32, "a=false,f=false,d=false"),
    "rv64gcv": _riscv(64, "v=true,vlen=128,vext_spec=v1.0", _RISCV_CLANG),
}
