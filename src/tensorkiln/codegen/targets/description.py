from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tensorkiln.dtypes import INT8, DType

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


def in_place(text: str, vector: str, spare: bool = False, registers: str = "v") -> str:
    """x86 assembly that adds to its third operand where it is. `spare` asks for the register %1.

    Given an intrinsic, gcc moves the sums of a full tile from register to register, and spills.
    """
    declared, temporary = (f"{vector} t; ", f', "=&{registers}"(t)') if spare else ("", "")
    inputs = f'"{registers}"({{0}}), "{registers}m"({{1}})'
    statement = f'__asm__("{text}" : "+{registers}"({{2}}){temporary} : {inputs})'
    return f"__extension__({{{{ {declared}{statement}; {{2}}; }}}})"


def intrinsics(condition: str, header: str, **calls: str) -> Rows:
    return {name: Instruction(call, condition, header) for name, call in calls.items()}


@dataclass(frozen=True)
class MultiplyAdd:
    """An instruction that adds, to each of `lanes` sums, `depth` products of a row and a weight."""

    operand: DType
    depth: int
    lanes: int
    # The largest tiles that fit in registers, as rows and vectors.
    tiles: tuple[tuple[int, int], ...]
    weight: DType = INT8
    # The machine instructions that it takes, and those that each operand takes once it is loaded.
    cost: float = 1
    unpacking: int = 0
    # The most steps of a sum that are worth writing out.
    unroll: int = 1
    # Whether it takes a row's terms from any lane of a vector, so that one load serves all.
    by_lane: bool = False
    # If it could saturate: the magnitude within which each two neighbouring weights must sum.
    pair_limit: int | None = None
    # Whether its sums have 16 bits, and so must be widened after `unroll` steps.
    is_short: bool = False
    # If it serves only constant weights: the most rows that their product may have.
    most_rows: float | None = None
    # Whether its four weights lie in the order 0, 2, 1, 3. Its rows are then widened beforehand,
    # which pays only if they meet many columns, and takes RAM.
    interleaves: bool = False
    # If its sums are scalars on a target that has vectors: how many fit in registers. A tile then
    # takes its columns in turns, and finishes them as a vector.
    sums_at_once: int | None = None


def plain_multiply_add(*tiles: tuple[int, int], unroll: int = 1) -> MultiplyAdd:
    return MultiplyAdd(INT8, 1, 1, tiles, cost=2, unroll=unroll)


_PLAIN = plain_multiply_add((4, 2), (1, 8))


@dataclass(frozen=True)
class Reach:
    """The offsets, in elements, that a load or a store can add to its pointer."""

    scalars: range
    vectors: range


@dataclass(frozen=True)
class Core:
    """How a processor runs instructions, as far as the schedules care."""

    # The multiply-adds, or the loads, that start in one cycle, and the instructions of all kinds.
    ports: int = 2
    issued: int = 4
    # The cycles until a multiply-add's result can be added to.
    latency: float = 4.5
    # Whether arithmetic can read an operand from memory, which makes a spilled register cheap.
    has_memory_operands: bool = True
    # The multiply-adds that a loop should hold, for its counting and branching to cost little.
    unrolled: int = 0
    prefetches: bool = True
    divides: bool = True
    # With it, kernels do their own addressing, which pays where every instruction takes a cycle.
    reach: Reach | None = None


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
    # Likewise, for the flags that a build may do without.
    optional_macros: tuple[str, ...] = ()
    # 32-bit elements in a vector. With 1, the output has no vector types.
    lanes: int = 4
    # Whether `instructions` has rows for vectors of half as many lanes too.
    has_half_vectors: bool = False
    registers: int = 16
    # Where there are no vectors: the registers that are left for integer values.
    core_registers: int = 10
    # For integer operands that no instruction suits. Its types and lanes are filled in.
    plain: MultiplyAdd = _PLAIN
    core: Core = Core()
    level1_bytes: int = 32 * KIB
    level2_bytes: int = 512 * KIB
    # The columns that lie side by side in packed weights. Targets that agree can share weights.
    # With None they are those of the tile, which saves a core with few registers its pointers.
    strip: int | None = 16
    # The best come first.
    multiply_adds: tuple[MultiplyAdd, ...] = ()
    address_bits: int = 64
    # Whether it has no operating system to give it threads.
    is_bare: bool = False
    # Whether RAM is so scarce that no plan may spend it on speed.
    is_microcontroller: bool = False
    # By the name of the C function that each stands for.
    instructions: Mapping[str, Instruction] = field(default_factory=dict, hash=False)

    @property
    def is_iso_c(self) -> bool:
        """Whether the output must do without the extensions of gcc and clang."""
        return self.machine is None

    def multiplies(self, dtype: DType) -> MultiplyAdd | None:
        """The instruction for two operands of a float type, or for pairs of int16 in an int32."""
        return next((x for x in self.multiply_adds if x.operand is x.weight is dtype), None)

    @property
    def converts_float16(self) -> bool:
        return f"cast_float16x{self.lanes}_f32x{self.lanes}" in self.instructions

    @property
    def multiplies_matrices(self) -> bool:
        return "matrix_dot_i32x4" in self.instructions

    @property
    def scales_down(self) -> bool:
        return f"scale_down_i32x{self.lanes}" in self.instructions

    @property
    def shifts_by_multiplying(self) -> bool:
        """Whether `rescale` is the cheapest way to shift each lane by its own count, and round."""
        name = "i32" if self.lanes == 1 else f"i32x{self.lanes}"
        return (
            f"rescale_{name}" in self.instructions
            and f"round_shift_{name}" not in self.instructions
        )

    @property
    def sparing_ram(self) -> Target:
        """Without the instructions that have their rows copied to be faster."""
        kept = tuple(each for each in self.multiply_adds if not each.interleaves)
        return replace(self, multiply_adds=kept)

    @property
    def cflags(self) -> list[str]:
        return [*self.flags, *([] if self.is_iso_c else ["-ffp-contract=off", "-fno-math-errno"])]
