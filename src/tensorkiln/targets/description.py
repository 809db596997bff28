from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

KIB = 1024


@dataclass(frozen=True)
class Instruction:
    """A compiler built-in for something that vector types cannot say."""

    builtin: str
    macro: str
    immediate: int | None = None


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    # The value of `platform.machine()` and the processor features that its code needs.
    machine: str | None
    features: frozenset[str] = frozenset()
    flags: tuple[str, ...] = ()
    # 32-bit elements in a vector. With 1, the output is ISO C99.
    lanes: int = 4
    registers: int = 16
    fused_multiply_add: bool = True
    level1_bytes: int = 32 * KIB
    level2_bytes: int = 512 * KIB
    # By operation, for float32 vectors.
    instructions: Mapping[str, Instruction] = field(default_factory=dict, hash=False)

    @property
    def cflags(self) -> list[str]:
        return [*self.flags, *(["-ffp-contract=fast", "-fno-math-errno"] if self.lanes > 1 else [])]
