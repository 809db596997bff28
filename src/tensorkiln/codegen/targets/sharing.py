"""How the targets of one build read one copy of its integer weights.

VNNI and `sdot` take four terms of each column side by side, and older instructions take two. Beside
a newer target, an older one takes the fours apart, at the cost of a shuffle for each vector.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorkiln.codegen.targets.description import (
    Instruction,
    MultiplyAdd,
    Rows,
    Target,
    intrinsics,
)
from tensorkiln.dtypes import INT8, INT16


class _X86(NamedTuple):
    """The spellings for vectors of one width."""

    mm: str
    vector: str
    lanes: int

    def pairs(self, operand: str) -> tuple[str, str]:
        """The even bytes and the odd ones, as int16."""
        mm = self.mm
        shifted = f"{mm}_srai_epi16({mm}_slli_epi16({operand}, 8), 8)"
        multiplied = f"{mm}_maddubs_epi16({mm}_set1_epi16(1), {operand})"
        return shifted if self.lanes == 4 else multiplied, f"{mm}_srai_epi16({operand}, 8)"

    def dot(self, rows: Iterable[str], weights: Iterable[str]) -> str:
        total = f"({self.vector}){{2}}"
        for row, weight in zip(rows, weights, strict=True):
            total = f"{self.mm}_add_epi32({total}, {self.mm}_madd_epi16({row}, {weight}))"
        return f"(i32x{self.lanes}){total}"

    def dot_of_bytes(self) -> str:
        """The row is taken apart like the weights, which costs less if there are few rows."""
        operands = f"{self.mm}_set1_epi32((int){{0}})", f"({self.vector}){{1}}"
        return self.dot(*map(self.pairs, operands))

    @property
    def forms(self) -> tuple[MultiplyAdd, ...]:
        return (
            MultiplyAdd(INT8, 4, self.lanes, ((2, 4), (1, 8)), cost=4, unpacking=2, most_rows=2),
            MultiplyAdd(INT16, 4, self.lanes, ((4, 2), (1, 4)), cost=4, most_rows=math.inf),
        )


_AVX2, _SSE2 = _X86("_mm256", "__m256i", 8), _X86("_mm", "__m128i", 4)
# With the middle bytes of each four exchanged, the even ones are the first two terms.
_MIDDLES = ", ".join(str(n // 4 % 4 * 4 + (0, 2, 1, 3)[n % 4]) for n in range(32))
_AVX2_DOT = _AVX2.dot(
    (f"_mm256_set1_epi32(((i32x2){{0}})[{half}])" for half in (0, 1)),
    _AVX2.pairs(f"_mm256_shuffle_epi8((__m256i){{1}}, _mm256_setr_epi8({_MIDDLES}))"),
)
# clang would take each half of a row through an integer register. So it broadcasts the whole, in
# which odd columns meet the last two terms first.
_ROW = "_mm256_set1_epi64x((long long){0})"
_IN_TURNS = ", ".join(str(n % 16 // 8 * 8 + (0, 2, 1, 3, 6, 4, 7, 5)[n % 8]) for n in range(32))
_CLANG_DOT = _AVX2.dot(
    (_ROW, f"_mm256_shuffle_epi32({_ROW}, 0xB1)"),
    _AVX2.pairs(f"_mm256_shuffle_epi8((__m256i){{1}}, _mm256_setr_epi8({_IN_TURNS}))"),
)
# SSE2 cannot shuffle bytes, and shuffles a row to broadcast it anyway.
_SSE2_ROW = "_mm_shufflelo_epi16(_mm_set_epi64x(0, (long long){0}), 0xD8)"
_SSE2_DOT = _SSE2.dot(
    (f"_mm_shuffle_epi32({_SSE2_ROW}, {lanes})" for lanes in ("0x00", "0x55")),
    _SSE2.pairs("(__m128i){1}"),
)


def _neon(row: str, lane: int) -> str:
    halves = "vmovn_s32((int32x4_t){1})", "vshrn_n_s32((int32x4_t){1}, 16)"
    total = "(int32x4_t){2}"
    for half, weights in enumerate(halves):
        terms = f"SHUFFLE({row}, {row}, {', '.join([str(2 * lane + half)] * 8)})"
        product = f"vmull_s8(vget_low_s8((int8x16_t){terms}), (int8x8_t){weights})"
        total = f"vpadalq_s16({total}, {product})"
    return f"(i32x4){total}"


# By the name of the target: its further multiply-adds, and their instructions.
_BY_FOURS: dict[str, tuple[tuple[MultiplyAdd, ...], Rows]] = {
    "x86-64-v3": (
        _AVX2.forms,
        intrinsics("defined(__AVX2__)", "immintrin.h", dot_i8x4_i32x8=_AVX2.dot_of_bytes())
        | {
            "dot_i16x4_i32x8": Instruction(
                _CLANG_DOT,
                "defined(__AVX2__) && defined(__clang__)",
                "immintrin.h",
                otherwise=Instruction(_AVX2_DOT, "defined(__AVX2__)", "immintrin.h"),
            )
        },
    ),
    "x86-64": (
        _SSE2.forms,
        intrinsics(
            "defined(__SSE2__)",
            "emmintrin.h",
            dot_i16x4_i32x4=_SSE2_DOT,
            dot_i8x4_i32x4=_SSE2.dot_of_bytes(),
        ),
    ),
    "aarch64": (
        (
            MultiplyAdd(
                INT8,
                4,
                4,
                ((8, 2), (4, 4), (1, 8)),
                cost=4,
                unroll=4,
                by_lane=True,
                most_rows=math.inf,
            ),
        ),
        intrinsics(
            "defined(__aarch64__)",
            "arm_neon.h",
            dot_i8x4_i32x4=_neon("(i16x8)vdupq_n_s32((int32_t){0})", 0),
            **{f"dot_i8x4_lane{n}": _neon("(i16x8){0}", n) for n in range(4)},
        ),
    ),
}


def among(target: Target, others: Sequence[Target]) -> Target:
    """The target as it is in a build with the others."""
    takes_fours = any(x.depth == 4 and x.weight is INT8 for y in others for x in y.multiply_adds)
    if target.name not in _BY_FOURS or not takes_fours:
        return target
    forms, rows = _BY_FOURS[target.name]
    deep = [each for each in target.multiply_adds if each.depth == 4]
    rest = [each for each in target.multiply_adds if each.depth != 4]
    return dataclasses.replace(
        target, multiply_adds=(*deep, *forms, *rest), instructions={**target.instructions, **rows}
    )
