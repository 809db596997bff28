from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.dtypes import DType

KIB = 1024


@dataclass(frozen=True)
class Instruction:
    """Intrinsics for something that vector types cannot say."""

    # A C expression, with `{0}` and so on for the operands.
    call: str
    # For the preprocessor. Where it does not hold, the operation is written out in plain C.
    condition: str
    header: str = ""
    # Another spelling, for compilers that lack this one.
    otherwise: Instruction | None = None


Rows = dict[str, Instruction]


def intrinsics(condition: str, header: str, **calls: str) -> Rows:
    return {name: Instruction(call, condition, header) for name, call in calls.items()}


@dataclass(frozen=True)
class Dot:
    """An instruction that adds, to each of `lanes` sums, `depth` products with int8 weights."""

    operand: DType
    depth: int
    lanes: int
    # The largest tiles that fit in registers, as rows and vectors.
    tiles: tuple[tuple[int, int], ...]
    # The machine instructions that it takes, and those that each operand takes once it is loaded.
    cost: int = 1
    unpacking: int = 0
    # The most steps of a sum that are worth writing out.
    unroll: int = 1
    # If it could saturate: the magnitude within which each two neighbouring weights must sum.
    pair_limit: int | None = None


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    # The family, as `platform.machine()` spells it, and the features of it that the code needs.
    machine: str | None
    features: frozenset[str] = frozenset()
    flags: tuple[str, ...] = ()
    # What a compiler defines if it was given the flags.
    macros: tuple[str, ...] = ()
    # 32-bit elements in a vector. With 1, the output has no vector types.
    lanes: int = 4
    registers: int = 16
    fused_multiply_add: bool = True
    # Whether a multiply-add can take one factor from any lane of a vector.
    multiplies_by_lane: bool = False
    level1_bytes: int = 32 * KIB
    level2_bytes: int = 512 * KIB
    # The best come first.
    dots: tuple[Dot, ...] = ()
    # By the name of the C function that each stands for.
    instructions: Mapping[str, Instruction] = field(default_factory=dict, hash=False)

    @property
    def is_iso_c(self) -> bool:
        """Whether the output must do without the extensions of gcc and clang."""
        return self.machine is None

    @property
    def is_microcontroller(self) -> bool:
        return self.machine == "cortex-m"

    @property
    def is_bare(self) -> bool:
        """Whether it has 32-bit addresses, and no operating system to give it threads."""
        return self.machine in ("cortex-m", "wasm32")

    @property
    def shares_cores(self) -> bool:
        """Whether a core may run two threads at once."""
        return self.machine == "x86_64"

    @property
    def prefetches(self) -> bool:
        return not self.is_iso_c and not self.is_bare

    @property
    def cflags(self) -> list[str]:
        return [*self.flags, *([] if self.is_iso_c else ["-ffp-contract=off", "-fno-math-errno"])]
