"""The instructions for float32 vectors that compilers do not find, or find badly, by themselves.

`larger(a, b)` is `a > b ? a : b`, and `max(a, b)` is NaN if either is. `multiply_add(a, b, c)` is
`a * b + c`, and in `scalar_multiply_add` `a` is no vector.
"""

from __future__ import annotations

from tensorkiln.codegen.targets.description import Instruction, Rows, intrinsics

_ROUNDING_MODES = {"rint": 8, "floor": 9, "ceil": 10}


def _builtins(macro: str, **calls: str) -> Rows:
    """These need no header, and the one for x86 takes longer to compile than a small model."""
    return {
        op: Instruction(call, f"defined({macro}) && HAS_BUILTIN({call.partition('(')[0]})")
        for op, call in calls.items()
    }


SSE2 = _builtins(
    "__SSE2__",
    larger="__builtin_ia32_maxps({0}, {1})",
    smaller="__builtin_ia32_minps({0}, {1})",
    sqrt="__builtin_ia32_sqrtps({0})",
)

AVX = _builtins(
    "__AVX__",
    larger="__builtin_ia32_maxps256({0}, {1})",
    smaller="__builtin_ia32_minps256({0}, {1})",
    sqrt="__builtin_ia32_sqrtps256({0})",
    **{op: f"__builtin_ia32_roundps256({{0}}, {mode})" for op, mode in _ROUNDING_MODES.items()},
)

AVX512 = intrinsics(
    "defined(__AVX512F__)",
    "immintrin.h",
    larger="_mm512_max_ps({0}, {1})",
    smaller="_mm512_min_ps({0}, {1})",
    sqrt="_mm512_sqrt_ps({0})",
    **{op: f"_mm512_roundscale_ps({{0}}, {mode})" for op, mode in _ROUNDING_MODES.items()},
)

# `larger` is used only where a NaN in its first operand spoils the result anyway, as in a softmax.
NEON = intrinsics(
    "defined(__aarch64__)",
    "arm_neon.h",
    larger="vmaxq_f32({0}, {1})",
    smaller="vminq_f32({0}, {1})",
    max="vmaxq_f32({0}, {1})",
    min="vminq_f32({0}, {1})",
    sqrt="vsqrtq_f32({0})",
    rint="vrndnq_f32({0})",
    floor="vrndmq_f32({0})",
    ceil="vrndpq_f32({0})",
)

WASM = _builtins(
    "__wasm_simd128__",
    larger="__builtin_wasm_pmax_f32x4({1}, {0})",
    smaller="__builtin_wasm_pmin_f32x4({1}, {0})",
    sqrt="__builtin_wasm_sqrt_f32x4({0})",
    rint="__builtin_wasm_nearest_f32x4({0})",
    floor="__builtin_wasm_floor_f32x4({0})",
    ceil="__builtin_wasm_ceil_f32x4({0})",
)

# gcc 12 compares only the first lanes of two float vectors, and fuses no multiply-add.
# Helium's own "less" is true of NaN, so each comparison is a "greater".
_MASK = "(i32x4)vpselq_s32(vdupq_n_s32(-1), vdupq_n_s32(0), {})"
HELIUM = intrinsics(
    "defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2",
    "arm_mve.h",
    lt=_MASK.format("vcmpgtq_f32({1}, {0})"),
    le=_MASK.format("vcmpgeq_f32({1}, {0})"),
    eq=_MASK.format("vcmpeqq_f32({0}, {1})"),
    larger="vpselq_f32({0}, {1}, vcmpgtq_f32({0}, {1}))",
    smaller="vpselq_f32({0}, {1}, vcmpgtq_f32({1}, {0}))",
    max="vpselq_f32({0}, vpselq_f32({0}, {1}, vcmpgtq_f32({0}, {1})), vcmpneq_f32({0}, {0}))",
    min="vpselq_f32({0}, vpselq_f32({0}, {1}, vcmpgtq_f32({1}, {0})), vcmpneq_f32({0}, {0}))",
    multiply_add="vfmaq_f32({2}, {0}, {1})",
    scalar_multiply_add="vfmaq_n_f32({2}, {1}, {0})",
    rint="vrndnq_f32({0})",
    floor="vrndmq_f32({0})",
    ceil="vrndpq_f32({0})",
)
