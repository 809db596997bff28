"""The instructions for quantized arithmetic, by the name of the C function that they stand for.

`dot(a, b, c)` and `rescale(a, b, c)` are those of `te.fixed`, and `accumulate_pairs(a, b, c)` adds
its `pairs(a, b)` to `c`. `matrix_dot(a, b, c)` is that of `loops.matrix_dots`. `widen(p)` reads
small integers into 32-bit lanes, and `narrow(p, x)` writes them back, saturating.

Every dot product is exact: AVX2's `vpmaddubsw` is used only for weights with which it cannot
saturate.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.codegen.targets.description import Instruction, MultiplyAdd, in_place, intrinsics
from tensorkiln.dtypes import INT8, INT16, INT32, UINT4, UINT8


def _x86(bits: int) -> dict[str, str]:
    """What AVX2 and AVX-512 spell alike."""
    mm, lanes = f"_mm{bits}", bits // 32
    a, b, c = (f"(__m{bits}i){{{number}}}" for number in range(3))
    vector = f"(i32x{lanes})"

    def blend(even: str, odd: str) -> str:
        if bits == 256:
            return f"{mm}_blend_epi32({even}, {odd}, 0xAA)"
        return f"{mm}_mask_blend_epi32(0xAAAA, {even}, {odd})"

    def upper_halves(to_even: str, to_odd: str) -> str:
        even = f"{mm}_mul_epi32({a}, {b}) + {to_even}"
        odd = f"{mm}_mul_epi32({mm}_srli_epi64({a}, 32), {mm}_srli_epi64({b}, 32)) + {to_odd}"
        if bits == 256:
            return blend(f"{mm}_srli_epi64({even}, 32)", odd)
        return f"{mm}_mask_shuffle_epi32({odd}, 0x5555, {even}, _MM_PERM_DDBB)"

    half, quarter = (f"{mm}_set1_epi64{'x' * (bits == 256)}(1LL << {n})" for n in (31, 30))
    # The rows of a tile share these 64-bit addends.
    halved = upper_halves(blend(quarter, f"{mm}_slli_epi64({c}, 32)"), blend(quarter, c))
    read = {
        8: "_mm_loadl_epi64((const void *){0})",
        16: "_mm_loadu_si128((const void *){0})",
        32: "_mm256_loadu_si256((const void *){0})",
    }
    return {
        f"rescale_i32x{lanes}": f"{vector}{mm}_add_epi32({upper_halves(half, half)}, {c})",
        f"scale_down_i32x{lanes}": f"{vector}{mm}_srav_epi32({halved}, (__m{bits}i){{3}})",
        f"round_shift_i32x{lanes}": f"{vector}{mm}_srai_epi32("
        f"{mm}_add_epi32({mm}_srav_epi32({a}, {b}), {c}), 1)",
        f"min_i32x{lanes}": f"{vector}{mm}_min_epi32({a}, {b})",
        f"max_i32x{lanes}": f"{vector}{mm}_max_epi32({a}, {b})",
        **{
            f"widen_{kind}x{lanes}": f"{vector}{mm}_cvtep{kind}_epi32({read[lanes * size]})"
            for kind, size in (("i8", 1), ("u8", 1), ("i16", 2), ("u16", 2))
        },
    }


def _pairs(lanes: int, cost: float, *tiles: tuple[int, int]) -> MultiplyAdd:
    return MultiplyAdd(INT32, 1, lanes, tiles, weight=INT32, cost=cost)


_SSE2_WEIGHTS = "_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_set1_epi64x((long long){1}))"
SSE2 = intrinsics(
    "defined(__SSE2__)",
    "emmintrin.h",
    dot_i16x2_i32x4="(i32x4)_mm_add_epi32((__m128i){2}, "
    f"_mm_madd_epi16(_mm_set1_epi32((int){{0}}), _mm_srai_epi16({_SSE2_WEIGHTS}, 8)))",
    accumulate_pairs_i32x4="{2} + (i32x4)_mm_madd_epi16((__m128i){0}, (__m128i){1})",
)
SSE2_DOTS = (
    MultiplyAdd(INT16, depth=2, lanes=4, tiles=((5, 2), (3, 3), (1, 8)), cost=2),
    # Floats take two instructions here too.
    _pairs(4, 1, (5, 2), (3, 3), (1, 8)),
)

_HALVES = "_mm256_castsi256_si128((__m256i){1}), _mm256_extracti128_si256((__m256i){1}, 1)"
_SHORTS = f"_mm_packs_epi32({_HALVES})"
AVX2 = intrinsics(
    "defined(__AVX2__)",
    "immintrin.h",
    **_x86(256),
    dot_i16x2_i32x8="(i32x8)_mm256_add_epi32((__m256i){2}, "
    "_mm256_madd_epi16(_mm256_set1_epi32((int){0}), _mm256_cvtepi8_epi16((__m128i){1})))",
    dot_u8x4_i32x8="(i32x8)_mm256_add_epi32((__m256i){2}, _mm256_madd_epi16("
    "_mm256_maddubs_epi16(_mm256_set1_epi32((int){0}), (__m256i){1}), _mm256_set1_epi16(1)))",
    narrow_i8x8=f"_mm_storel_epi64((void *){{0}}, _mm_packs_epi16({_SHORTS}, {_SHORTS}))",
    narrow_u8x8=f"_mm_storel_epi64((void *){{0}}, _mm_packus_epi16({_SHORTS}, {_SHORTS}))",
    narrow_i16x8=f"_mm_storeu_si128((void *){{0}}, {_SHORTS})",
    narrow_u16x8=f"_mm_storeu_si128((void *){{0}}, _mm_packus_epi32({_HALVES}))",
)
AVX2["accumulate_pairs_i32x8"] = Instruction(
    in_place(r"vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0", "i32x8", spare=True),
    "defined(__AVX2__) && !defined(__clang__)",
    otherwise=Instruction(
        "{2} + (i32x8)_mm256_madd_epi16((__m256i){0}, (__m256i){1})",
        "defined(__AVX2__) && defined(__clang__)",
        "immintrin.h",
    ),
)
_BROADCAST = "_mm256_set1_epi32((int){0})"
AVX2 |= intrinsics(
    "defined(__AVX2__)",
    "immintrin.h",
    short_dot_i32x8=f"(i32x8)_mm256_maddubs_epi16((__m256i){{1}}, {_BROADCAST})",
    # Given intrinsics, compilers reorder the additions, and spill the products.
    accumulate_short_dot_i32x8="__extension__({{ i32x8 t; __asm__("
    r'"vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"({2}), "=&x"(t) : '
    f'"x"({{1}}), "x"({_BROADCAST})); {{2}}; }}}})',
)
AVX2_DOTS = (
    # 8 steps * 2 products * 128 * 15 fits in 16 bits.
    MultiplyAdd(INT8, 4, 8, ((6, 2), (1, 8)), weight=UINT4, cost=1.25, unroll=8, is_short=True),
    # 255 * 128 fits in 16 bits.
    MultiplyAdd(
        UINT8, depth=4, lanes=8, tiles=((8, 1), (5, 2), (3, 3), (1, 8)), cost=3, pair_limit=128
    ),
    MultiplyAdd(INT16, depth=2, lanes=8, tiles=((8, 1), (6, 2), (3, 3), (1, 8)), cost=2),
    # Its two instructions have three or four ports between them.
    _pairs(8, 4 / 3, (8, 1), (6, 2), (3, 3), (1, 8)),
)

_ON_VNNI = "defined(__AVXVNNI__)"
AVX_VNNI = AVX2 | intrinsics(
    _ON_VNNI,
    "immintrin.h",
    dot_u8x4_i32x8="(i32x8)_mm256_dpbusd_avx_epi32((__m256i){2}, "
    "_mm256_set1_epi32((int){0}), (__m256i){1})",
    dot_i8x4_u8_i32x8="(i32x8)_mm256_dpbusd_avx_epi32((__m256i){2}, "
    "(__m256i){1}, _mm256_set1_epi32((int){0}))",
    dot_i16x2_i32x8="(i32x8)_mm256_dpwssd_avx_epi32((__m256i){2}, "
    "_mm256_set1_epi32((int){0}), _mm256_cvtepi8_epi16((__m128i){1}))",
)
# Without the prefix, and with a register above the sixteenth, this is AVX-512's instruction.
AVX_VNNI["accumulate_pairs_i32x8"] = Instruction(
    in_place("%{{vex%}} vpdpwssd %2, %1, %0", "i32x8", registers="x"),
    f"{_ON_VNNI} && !defined(__clang__)",
    otherwise=Instruction(
        "(i32x8)_mm256_dpwssd_avx_epi32((__m256i){2}, (__m256i){0}, (__m256i){1})",
        f"{_ON_VNNI} && defined(__clang__)",
        "immintrin.h",
    ),
)
_VNNI_TILES = ((8, 1), (6, 2), (3, 3), (1, 8))
AVX_VNNI_DOTS = (
    MultiplyAdd(INT8, 4, 8, ((5, 2), (1, 8)), weight=UINT4),
    MultiplyAdd(UINT8, 4, 8, _VNNI_TILES),
    MultiplyAdd(INT16, 2, 8, _VNNI_TILES),
    _pairs(8, 1, *_VNNI_TILES),
)

_POSITIVE = "_mm512_max_epi32((__m512i){1}, _mm512_setzero_si512())"
AVX512 = intrinsics(
    "defined(__AVX512BW__) && defined(__AVX512VNNI__)",
    "immintrin.h",
    **_x86(512),
    dot_u8x4_i32x16="(i32x16)_mm512_dpbusd_epi32((__m512i){2}, "
    "_mm512_set1_epi32((int){0}), (__m512i){1})",
    dot_i8x4_u8_i32x16="(i32x16)_mm512_dpbusd_epi32((__m512i){2}, "
    "(__m512i){1}, _mm512_set1_epi32((int){0}))",
    dot_i16x2_i32x16="(i32x16)_mm512_dpwssd_epi32((__m512i){2}, "
    "_mm512_set1_epi32((int){0}), _mm512_cvtepi8_epi16((__m256i){1}))",
    narrow_i8x16="_mm_storeu_si128((void *){0}, _mm512_cvtsepi32_epi8((__m512i){1}))",
    narrow_u8x16=f"_mm_storeu_si128((void *){{0}}, _mm512_cvtusepi32_epi8({_POSITIVE}))",
)
_VNNI_BUILTIN = "HAS_BUILTIN(__builtin_ia32_vpdpwssd_v16si)"
AVX512["accumulate_pairs_i32x16"] = Instruction(
    in_place("vpdpwssd %2, %1, %0", "i32x16"),
    f"defined(__AVX512VNNI__) && {_VNNI_BUILTIN}",
    otherwise=Instruction(
        "(i32x16)_mm512_dpwssd_epi32((__m512i){2}, (__m512i){0}, (__m512i){1})",
        f"defined(__AVX512VNNI__) && !{_VNNI_BUILTIN}",
        "immintrin.h",
    ),
)
_LARGE_TILES = ((8, 2), (6, 4), (1, 8))
AVX512_DOTS = (
    MultiplyAdd(INT8, 4, 16, ((8, 2), (6, 3), (1, 4)), weight=UINT4),
    MultiplyAdd(UINT8, 4, 16, _LARGE_TILES),
    MultiplyAdd(INT16, 2, 16, _LARGE_TILES),
    _pairs(16, 1, *_LARGE_TILES),
)

_A, _B, _C = (f"(int32x4_t){{{number}}}" for number in range(3))
_WORD = "vdup_n_s32((int32_t)*(const i8x4 *){0})"
_HALF = f"vqmovn_s32({_B})"
NEON = intrinsics(
    "defined(__ARM_NEON)",
    "arm_neon.h",
    rescale_i32x4=f"(i32x4)vaddq_s32(vqrdmulhq_s32({_A}, vshrq_n_s32({_B}, 1)), {_C})",
    min_i32x4=f"(i32x4)vminq_s32({_A}, {_B})",
    max_i32x4=f"(i32x4)vmaxq_s32({_A}, {_B})",
    dot_i8x2_i32x4=f"(i32x4)vpadalq_s16({_C}, "
    "vmull_s8((int8x8_t)vdup_n_s16((int16_t){0}), (int8x8_t){1}))",
    # Of vdup_lane, gcc makes a scalar load for each lane, and runs out of core registers.
    **{
        f"dot_i8x2_lane{n}": f"(i32x4)vpadalq_s16({_C}, "
        f"vmull_s8((int8x8_t)SHUFFLE((i16x4){{0}}, (i16x4){{0}}, {n}, {n}, {n}, {n}), "
        "(int8x8_t){1}))"
        for n in range(4)
    },
    widen_i8x4=f"(i32x4)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t){_WORD})))",
    widen_u8x4=f"(i32x4)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t){_WORD})))",
    **{
        f"narrow_{kind}x4": f"*({kind}x4 *){{0}} = "
        f"({kind}x4)vget_lane_s32((int32x2_t){narrow}(vcombine_s16({_HALF}, {_HALF})), 0)"
        for kind, narrow in (("i8", "vqmovn_s16"), ("u8", "vqmovun_s16"))
    },
)
_NEON_TILES = ((8, 2), (4, 4), (1, 8))
NEON_DOTS = (
    MultiplyAdd(INT8, depth=2, lanes=4, tiles=_NEON_TILES, cost=2, unroll=4, by_lane=True),
)

ARMV7_DOTS = (dataclasses.replace(NEON_DOTS[0], tiles=((4, 2), (1, 8))),)

DOTPROD = NEON | intrinsics(
    "defined(__ARM_FEATURE_DOTPROD)",
    "arm_neon.h",
    dot_i8x4_i32x4=f"(i32x4)vdotq_s32({_C}, (int8x16_t){{1}}, "
    "(int8x16_t)vdupq_n_s32((int32_t){0}))",
    **{
        f"dot_i8x4_lane{n}": f"(i32x4)vdotq_laneq_s32({_C}, "
        f"(int8x16_t){{1}}, (int8x16_t){{0}}, {n})"
        for n in range(4)
    },
)
DOTPROD_DOTS = (MultiplyAdd(INT8, depth=4, lanes=4, tiles=_NEON_TILES, unroll=4, by_lane=True),)

I8MM = DOTPROD | intrinsics(
    "defined(__ARM_FEATURE_MATMUL_INT8)",
    "arm_neon.h",
    matrix_dot_i32x4=f"(i32x4)vmmlaq_s32({_C}, (int8x16_t){{0}}, (int8x16_t){{1}})",
)

_PRODUCTS = [
    f"wasm_i64x2_add(wasm_i64x2_extmul_{half}_i32x4({{0}}, {{1}}), wasm_i64x2_splat(1LL << 31))"
    for half in ("low", "high")
]
_WASM_SHORTS = "wasm_i16x8_narrow_i32x4({1}, {1})"
WASM = intrinsics(
    "defined(__wasm_simd128__)",
    "wasm_simd128.h",
    rescale_i32x4=f"wasm_i32x4_add(wasm_i32x4_shuffle({', '.join(_PRODUCTS)}, 1, 3, 5, 7), {{2}})",
    min_i32x4="wasm_i32x4_min({0}, {1})",
    max_i32x4="wasm_i32x4_max({0}, {1})",
    accumulate_pairs_i32x4="wasm_i32x4_add({2}, wasm_i32x4_dot_i16x8({0}, {1}))",
    dot_i16x2_i32x4="wasm_i32x4_add({2}, wasm_i32x4_dot_i16x8(wasm_i32x4_splat((int){0}), "
    "(v128_t)__builtin_convertvector({1}, __i16x8)))",
    **{
        f"narrow_{kind}x4": "wasm_v128_store32_lane({0}, "
        f"wasm_{kind}x16_narrow_i16x8({_WASM_SHORTS}, {_WASM_SHORTS}), 0)"
        for kind in ("i8", "u8")
    },
)
WASM_DOTS = (
    MultiplyAdd(INT16, depth=2, lanes=4, tiles=((4, 2), (1, 8)), cost=2),
    _pairs(4, 1, (4, 2), (1, 8)),
)


# It is the plain C, and its row says that it is cheaper than `rescale`.
ROUND_SHIFT = "(({0} >> {1}) + {2}) >> 1"
_LONG = "__builtin_convertvector({{{}}}, i64x8)"
RVV = intrinsics(
    "defined(__riscv_vector)",
    "",
    rescale_i32x8=f"__builtin_convertvector(({_LONG.format(0)} * {_LONG.format(1)} "
    "+ (1LL << 31)) >> 32, i32x8) + {2}",
    round_shift_i32x8=ROUND_SHIFT,
)
