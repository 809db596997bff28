"""The float instructions that compilers do not find by themselves, by their C function's name.

`larger(a, b)` is `a > b ? a : b`, and `max(a, b)` is NaN if either is. `multiply_add(a, b, c)` is
`a * b + c`, and in `scalar_multiply_add` `a` is a scalar. `ldexp(x, n)` is `x * 2**n`.
`accumulate` is `multiply_add` as a step of a sum. `load_part(p, n)` reads only `n` lanes, and
`store_part(p, x, n)` writes as many.
"""

from __future__ import annotations

from tensorkiln.codegen.targets.description import (
    Instruction,
    MultiplyAdd,
    Rows,
    in_place,
    intrinsics,
)
from tensorkiln.dtypes import FLOAT32, FLOAT64, DType

_ROUNDING_MODES = {"rint": 8, "floor": 9, "ceil": 10}


def multiply_add(lanes: int, registers: int, spare: int = 1, dtype: DType = FLOAT32) -> MultiplyAdd:
    """A tile keeps its sums and a row of the panel in registers, and `spare` more values."""
    shapes = ((rows, (registers - spare) // (rows + (rows > 1))) for rows in range(1, 9))
    tiles = tuple((rows, min(vectors, 8)) for rows, vectors in shapes)
    return MultiplyAdd(dtype, 1, lanes, tiles, weight=dtype)


def of_doubles(lanes: int, registers: int, spare: int = 1) -> MultiplyAdd:
    return multiply_add(lanes, registers, spare, FLOAT64)


# Each row takes a register too, and over four steps at once gcc needs a few to spare.
NEON_MULTIPLY_ADD = MultiplyAdd(
    FLOAT32, 1, 4, ((8, 2), (6, 3), (4, 4), (3, 6), (2, 8)), FLOAT32, unroll=4, by_lane=True
)
ARMV7_MULTIPLY_ADD = MultiplyAdd(FLOAT32, 1, 4, ((4, 2), (1, 8)), FLOAT32, unroll=4, by_lane=True)
# Helium has eight vectors, and takes the rows' factors from core registers.
HELIUM_MULTIPLY_ADD = MultiplyAdd(FLOAT32, 1, 4, ((4, 1), (3, 2), (1, 7)), FLOAT32)


def _on_vectors(lanes: int, rows: Rows) -> Rows:
    return {f"{op}_f32x{lanes}": row for op, row in rows.items()}


def _x86(macro: str, result: str = "", /, **calls: tuple[str, str]) -> Rows:
    """A builtin, or else an intrinsic: its header takes longer to compile than a small model."""
    rows = {}
    for op, (builtin, intrinsic) in calls.items():
        known = f"HAS_BUILTIN(__builtin_ia32_{builtin.partition('(')[0]})"
        otherwise = Instruction(result + intrinsic, f"defined({macro}) && !{known}", "immintrin.h")
        condition = f"defined({macro}) && {known}"
        rows[op] = Instruction(f"{result}__builtin_ia32_{builtin}", condition, otherwise=otherwise)
    return rows


SCALAR = {
    "multiply_add_f32": Instruction(
        "__builtin_fmaf({0}, {1}, {2})",
        "defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)",
    ),
    "multiply_add_f64": Instruction(
        "__builtin_fma({0}, {1}, {2})",
        "defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__)",
    ),
}

# The instruction gives the lowest integer for whatever is out of range.
_TRUNCATED = (
    "__extension__({{ const int64_t r = "
    "__builtin_ia32_cvttss2si64((float __attribute__((vector_size(16)))){{{0}}}); "
    "__builtin_expect(r != INT64_MIN, 1) || {0} < 0 ? r : {0} > 0 ? INT64_MAX : 0; }})"
)
X86 = {"cast_f32_i64": Instruction(_TRUNCATED, "HAS_BUILTIN(__builtin_ia32_cvttss2si64)")}

SSE2 = X86 | _on_vectors(
    4,
    _x86(
        "__SSE2__",
        larger=("maxps({0}, {1})", "_mm_max_ps({0}, {1})"),
        smaller=("minps({0}, {1})", "_mm_min_ps({0}, {1})"),
        sqrt=("sqrtps({0})", "_mm_sqrt_ps({0})"),
    ),
)

AVX2 = (
    SCALAR
    | X86
    | _on_vectors(
        8,
        _x86(
            "__AVX2__",
            multiply_add=("vfmaddps256({0}, {1}, {2})", "_mm256_fmadd_ps({0}, {1}, {2})"),
            larger=("maxps256({0}, {1})", "_mm256_max_ps({0}, {1})"),
            smaller=("minps256({0}, {1})", "_mm256_min_ps({0}, {1})"),
            **{
                # The mask of a NaN is a NaN.
                op: (
                    f"orps256(__builtin_ia32_{op}ps256({{0}}, {{1}}), "
                    "__builtin_ia32_cmpps256({0}, {0}, 3))",
                    f"_mm256_or_ps(_mm256_{op}_ps({{0}}, {{1}}), _mm256_cmp_ps({{0}}, {{0}}, 3))",
                )
                for op in ("max", "min")
            },
            sqrt=("sqrtps256({0})", "_mm256_sqrt_ps({0})"),
            **{
                op: (f"roundps256({{0}}, {mode})", f"_mm256_round_ps({{0}}, {mode})")
                for op, mode in _ROUNDING_MODES.items()
            },
        ),
    )
)
AVX2["accumulate_f32x8"] = Instruction(
    in_place("vfmadd231ps %2, %1, %0", "f32x8"), "defined(__FMA__) && !defined(__clang__)"
)
_SHORTS = "(short __attribute__((vector_size({}))))"
AVX2 |= _x86(
    "__F16C__",
    cast_float16x8_f32x8=(
        f"vcvtph2ps256({_SHORTS.format(16)}{{0}})",
        "_mm256_cvtph_ps((__m128i){0})",
    ),
)
AVX2 |= _x86(
    "__F16C__", "(u16x8)", cast_f32x8_float16x8=("vcvtps2ph256({0}, 8)", "_mm256_cvtps_ph({0}, 8)")
)
_FIRST_LANES = "((i32x8){{0, 1, 2, 3, 4, 5, 6, 7}} < (int){1})"
AVX2 |= _x86(
    "__AVX2__",
    multiply_add_f64x4=("vfmaddpd256({0}, {1}, {2})", "_mm256_fmadd_pd({0}, {1}, {2})"),
    load_part_f32x8=(
        f"maskloadps256((const void *){{0}}, {_FIRST_LANES})",
        f"_mm256_maskload_ps({{0}}, (__m256i){_FIRST_LANES})",
    ),
)

# The builtins end in a mask of all lanes, and the current rounding mode.
AVX512 = SCALAR | _on_vectors(
    16,
    _x86(
        "__AVX512F__",
        multiply_add=("vfmaddps512_mask({0}, {1}, {2}, -1, 4)", "_mm512_fmadd_ps({0}, {1}, {2})"),
        larger=("maxps512_mask({0}, {1}, {0}, -1, 4)", "_mm512_max_ps({0}, {1})"),
        smaller=("minps512_mask({0}, {1}, {0}, -1, 4)", "_mm512_min_ps({0}, {1})"),
        sqrt=("sqrtps512_mask({0}, {0}, -1, 4)", "_mm512_sqrt_ps({0})"),
        ldexp=("scalefps512_mask({0}, {1}, {0}, -1, 4)", "_mm512_scalef_ps({0}, {1})"),
        **{
            op: (
                f"rndscaleps_mask({{0}}, {mode}, {{0}}, -1, 4)",
                f"_mm512_roundscale_ps({{0}}, {mode})",
            )
            for op, mode in _ROUNDING_MODES.items()
        },
    ),
)
AVX512["accumulate_f32x16"] = Instruction(
    in_place("vfmadd231ps %2, %1, %0", "f32x16"),
    "defined(__AVX512F__) && HAS_BUILTIN(__builtin_ia32_vfmaddps512_mask) && !defined(__clang__)",
)
AVX512 |= _x86(
    "__AVX512F__",
    cast_float16x16_f32x16=(
        f"vcvtph2ps512_mask({_SHORTS.format(32)}{{0}}, (f32x16){{{{0}}}}, -1, 4)",
        "_mm512_cvtph_ps((__m256i){0})",
    ),
    multiply_add_f64x8=("vfmaddpd512_mask({0}, {1}, {2}, -1, 4)", "_mm512_fmadd_pd({0}, {1}, {2})"),
    load_part_f32x16=(
        "loadups512_mask({0}, (f32x16){{0}}, (1 << {1}) - 1)",
        "_mm512_maskz_loadu_ps((1 << {1}) - 1, {0})",
    ),
)
# AVX2 has a masked store too, but AMD takes longer for it than for a copy.
AVX512 |= _x86(
    "__AVX512VL__",
    **{
        f"store_part_f32x{bits // 32}": (
            f"storeups{bits}_mask((void *){{0}}, {{1}}, (1 << {{2}}) - 1)",
            f"_mm{bits}_mask_storeu_ps({{0}}, (1 << {{2}}) - 1, {{1}})",
        )
        for bits in (256, 512)
    },
)
AVX512 |= _x86(
    "__AVX512F__",
    "(u16x16)",
    cast_f32x16_float16x16=(
        f"vcvtps2ph512_mask({{0}}, 8, {_SHORTS.format(32)}{{{{0}}}}, -1)",
        "_mm512_cvtps_ph({0}, 8)",
    ),
)

# `larger` is used only where a NaN in its first operand spoils the result anyway, as in a softmax.
NEON = SCALAR | _on_vectors(
    4,
    intrinsics(
        "defined(__aarch64__)",
        "arm_neon.h",
        multiply_add="vfmaq_f32({2}, {0}, {1})",
        larger="vmaxq_f32({0}, {1})",
        smaller="vminq_f32({0}, {1})",
        max="vmaxq_f32({0}, {1})",
        min="vminq_f32({0}, {1})",
        sqrt="vsqrtq_f32({0})",
        rint="vrndnq_f32({0})",
        floor="vrndmq_f32({0})",
        ceil="vrndpq_f32({0})",
    ),
)
NEON |= intrinsics(
    "defined(__aarch64__)",
    "arm_neon.h",
    cast_float16x4_f32x4="vcvt_f32_f16((float16x4_t){0})",
    cast_f32x4_float16x4="(u16x4)vcvt_f16_f32({0})",
    multiply_add_f64x2="vfmaq_f64({2}, {0}, {1})",
)

# These vectors take denormal numbers for zero, so gcc uses them only through intrinsics.
ARMV7 = _on_vectors(
    4,
    intrinsics(
        "defined(__ARM_NEON)",
        "arm_neon.h",
        add="vaddq_f32({0}, {1})",
        sub="vsubq_f32({0}, {1})",
        mul="vmulq_f32({0}, {1})",
        lt="(i32x4)vcltq_f32({0}, {1})",
        le="(i32x4)vcleq_f32({0}, {1})",
        eq="(i32x4)vceqq_f32({0}, {1})",
        multiply_add="vmlaq_f32({2}, {0}, {1})",
        scalar_multiply_add="vmlaq_n_f32({2}, {1}, {0})",
        larger="vmaxq_f32({0}, {1})",
        smaller="vminq_f32({0}, {1})",
        max="vmaxq_f32({0}, {1})",
        min="vminq_f32({0}, {1})",
    ),
)

# RISC-V's intrinsics take only vectors of unknown length, but clang's own functions take any.
RVV = SCALAR | {
    f"{op}_f32x8": Instruction(
        f"__builtin_elementwise_{name}({operands})",
        f"defined(__riscv_vector) && HAS_BUILTIN(__builtin_elementwise_{name})",
    )
    for op, name, operands in (
        ("multiply_add", "fma", "{0}, {1}, {2}"),
        ("sqrt", "sqrt", "{0}"),
        ("rint", "roundeven", "{0}"),
        ("floor", "floor", "{0}"),
        ("ceil", "ceil", "{0}"),
    )
}

WASM = _on_vectors(
    4,
    intrinsics(
        "defined(__wasm_simd128__)",
        "",
        larger="__builtin_wasm_pmax_f32x4({1}, {0})",
        smaller="__builtin_wasm_pmin_f32x4({1}, {0})",
        sqrt="__builtin_wasm_sqrt_f32x4({0})",
        rint="__builtin_wasm_nearest_f32x4({0})",
        floor="__builtin_wasm_floor_f32x4({0})",
        ceil="__builtin_wasm_ceil_f32x4({0})",
    ),
)

# gcc 12 compares only the first lanes of two float vectors.
# Helium's own "less" is true of NaN, so each comparison is a "greater".
_MASK = "(i32x4)vpselq_s32(vdupq_n_s32(-1), vdupq_n_s32(0), {})"
HELIUM = SCALAR | _on_vectors(
    4,
    intrinsics(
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
    ),
)
