"""The instructions of `integers`, for Cortex-M and 32-bit RISC-V.

`accumulate(a, b, c)` is `a * b + c` as a step of a sum. `load(p, i)` reads the vector at `p[i]`,
and `load_words` does where that is known to start a word.
"""

from __future__ import annotations

from tensorkiln.codegen.targets.description import Instruction, MultiplyAdd, intrinsics
from tensorkiln.codegen.targets.integers import ROUND_SHIFT
from tensorkiln.dtypes import INT8, INT16, UINT8, DType

_A, _B, _C = (f"(int32x4_t){{{number}}}" for number in range(3))


def _assembly(text: str, *operands: str) -> str:
    """For instructions that gcc has no intrinsic for."""
    inputs = ", ".join(f'"r"({operand})' for operand in operands)
    return f'__extension__({{{{ int32_t r; __asm__("{text}" : "=r"(r) : {inputs}); r; }}}})'


def _at_an_offset(
    code: str, condition: str, reach: int, otherwise: Instruction | None = None
) -> Instruction:
    """Assembly that accesses `p[i]`. gcc would often add `i` with an instruction of its own."""
    near = f"const int near = __builtin_constant_p(i) && i >= -{reach} && i <= {reach}"
    by_gcc = f"{condition} && defined(__OPTIMIZE__) && !defined(__clang__)"
    return Instruction(f"__extension__({{{{ {near}; {code}; }}}})", by_gcc, otherwise=otherwise)


def _place(registers: str) -> str:
    """The operands of `_at_an_offset`'s address."""
    return f'"{registers}"(near ? p : {{0}}), "i"(near ? i * (int)sizeof *p : 0)'


def _memory(elements: int) -> str:
    return f"*(__typeof__(*p) (*)[{elements}]){{0}}"


def _saturated(call: str, dtype: DType) -> str:
    """Unless it is told the range, gcc extends the result again."""
    promise = f"if (r < {dtype.lowest} || r > {dtype.highest}) __builtin_unreachable()"
    return f"__extension__({{{{ const int32_t r = {call}; {promise}; ({dtype.name}_t)r; }}}})"


_WORDS = ["(int32_t){0}", "(int32_t){1}", "(int32_t)SHUFFLE({1}, {1}, 0, 2, 1, 3)"]
_EVEN = [f"__sxtb16({word})" for word in _WORDS]
_ODD = [_assembly("sxtb16 %0, %1, ror #8", word) for word in _WORDS]
DSP = intrinsics(
    "defined(__ARM_FEATURE_DSP)",
    "arm_acle.h",
    dot_i8x4_i32=f"__smlad({', '.join(_ODD[:2])}, __smlad({', '.join(_EVEN[:2])}, {{2}}))",
    # The weights were interleaved in memory, so compilers cancel this shuffle.
    dot_i16x4_i32=f"__smlad((int32_t)((uint64_t){{0}} >> 32), {_ODD[2]}, "
    f"__smlad((int32_t)(uint64_t){{0}}, {_EVEN[2]}, {{2}}))",
    # In each byte, adding 0x78 and flipping the top bit takes 8 away and borrows nothing.
    nibbles_i8x4="(i8x4)((((uint32_t){0} >> {1} & 0x0F0F0F0F) + 0x78787878) ^ 0x80808080)",
    rescale_i32=_assembly("smmlar %0, %1, %2, %3", "{0}", "{1}", "{2}"),
    saturate_i8=_saturated("__ssat({0}, 8)", INT8),
    saturate_u8=_saturated("__usat({0}, 8)", UINT8),
    saturate_i16=_saturated("__ssat({0}, 16)", INT16),
)
DSP["load_words_i16x4"] = _at_an_offset(
    'uint32_t low, high; __asm__("ldrd %0, %1, [%2, %3]" : "=r"(low), "=r"(high) : '
    f'{_place("r")}, "m"({_memory(4)})); (i16x4)((uint64_t)high << 32 | low)',
    "defined(__thumb2__)",
    510,
)
DSP_DOTS = (
    MultiplyAdd(INT16, 4, 1, ((2, 2), (1, 4)), cost=2, unpacking=1, unroll=8, interleaves=True),
    MultiplyAdd(INT8, depth=4, lanes=1, tiles=((2, 2), (1, 4)), cost=2, unpacking=2, unroll=4),
)


_IN_HALVES = (
    "const int32_t xl = {0} & 0xFFFF, xh = {0} >> 16, ml = {1} & 0xFFFF, mh = {1} >> 16, "
    "t = xh * ml + (int32_t)((uint32_t)xl * (uint32_t)ml >> 16), u = xl * mh + (t & 0xFFFF); "
    "(int32_t)((uint32_t)(xh * mh + (t >> 16) + (((u >> 15) + 1) >> 1)) + (uint32_t){2});"
)
THUMB_1 = intrinsics(
    "defined(__thumb__)",
    "",
    # Only an addition can use the high registers, and gcc would rather keep a sum on the stack.
    accumulate_i32='__extension__({{ __asm__("add %0, %1" : "+h"({2}) : '
    '"l"((uint32_t){0} * (uint32_t){1})); {2}; }})',
    # No instruction gives a product's upper half, and the library's function computes all of it.
    rescale_i32=f"__extension__({{{{ {_IN_HALVES} }}}})",
    round_shift_i32=ROUND_SHIFT,
)
RV32 = intrinsics(
    "defined(__riscv_mul)",
    "",
    rescale_i32="(int32_t)((uint32_t)((int64_t){0} * {1} >> 32) "
    "+ ((uint32_t){0} * (uint32_t){1} >> 31) + (uint32_t){2})",
    round_shift_i32=ROUND_SHIFT,
)


def _fenced(access: str) -> str:
    """gcc 12 takes these loads and stores to touch one byte, and would move others across them."""
    return f'__extension__({{{{ __asm__("" ::: "memory"); {access}; }}}})'


def _stored(call: str) -> str:
    return _fenced(f'{call}; __asm__("" ::: "memory")')


def _clamped(dtype: DType) -> str:
    return f"vminq_s32(vmaxq_s32({_B}, vdupq_n_s32({dtype.lowest})), vdupq_n_s32({dtype.highest}))"


def _widening(mnemonic: str, intrinsic: str) -> Instruction:
    inputs = f'{_place("l")}, "m"({_memory(4)})'
    code = f'i32x4 r; __asm__("{mnemonic} %q0, [%1, %2]" : "=w"(r) : {inputs}); r'
    plain = Instruction(_fenced(f"(i32x4){intrinsic}({{0}})"), _MVE, "arm_mve.h")
    return _at_an_offset(code, _MVE, 127, plain)


def _narrowing(mnemonic: str, intrinsic: str, dtype: DType, *saturating: str) -> Instruction:
    text = r"\n\t".join([*(f"{x} %q1, %q1" for x in saturating), f"{mnemonic} %q1, [%2, %3]"])
    code = f'__asm__("{text}" : "=m"({_memory(4)}), "+w"({{1}}) : {_place("l")})'
    plain = Instruction(
        _stored(f"{intrinsic}((void *){{0}}, {_clamped(dtype)})"), _MVE, "arm_mve.h"
    )
    return _at_an_offset(code, _MVE, 127, plain)


_MVE = "defined(__ARM_FEATURE_MVE)"
HELIUM = DSP | intrinsics(
    _MVE,
    "arm_mve.h",
    dot_i8x16_i32="vmladavaq_s8({2}, (int8x16_t){0}, (int8x16_t){1})",
    rescale_i32x4=f"(i32x4)vaddq_s32(vrmulhq_s32({_A}, {_B}), {_C})",
    min_i32x4=f"(i32x4)vminq_s32({_A}, {_B})",
    max_i32x4=f"(i32x4)vmaxq_s32({_A}, {_B})",
)
HELIUM |= {
    "load_i8x16": _at_an_offset(
        f'i8x16 r; __asm__("vldrb.8 %q0, [%1, %2]" : "=w"(r) : {_place("r")}, '
        f'"m"({_memory(16)})); r',
        _MVE,
        127,
    ),
    "widen_i8x4": _widening("vldrb.s32", "vldrbq_s32"),
    "widen_u8x4": _widening("vldrb.u32", "vldrbq_u32"),
    "widen_i16x4": _widening("vldrh.s32", "vldrhq_s32"),
    "narrow_i8x4": _narrowing("vstrb.32", "vstrbq_s32", INT8, "vqmovnb.s32", "vqmovnb.s16"),
    "narrow_u8x4": _narrowing("vstrb.32", "vstrbq_s32", UINT8, "vqmovunb.s32", "vqmovnb.u16"),
    "narrow_i16x4": _narrowing("vstrh.32", "vstrhq_s32", INT16, "vqmovnb.s32"),
}
HELIUM_DOTS = (MultiplyAdd(INT8, depth=16, lanes=1, tiles=((2, 4),), unroll=9, sums_at_once=4),)
