/* AVX-512's intrinsics on AVX2: SIMDe's, and the conversions that its version 0.7 lacks. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define VECTOR(element) element __attribute__((vector_size(16 * sizeof(element))))
#define CONVERTED(x, from, to) __builtin_convertvector((VECTOR(from))(x), VECTOR(to))

#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) (__m512i) CONVERTED(x, int8_t, int32_t)
#endif
#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(x) (__m512i) CONVERTED(x, uint8_t, int32_t)
#endif
#ifndef _mm512_cvtepi16_epi32
#define _mm512_cvtepi16_epi32(x) (__m512i) CONVERTED(x, int16_t, int32_t)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) (__m512i) CONVERTED(x, uint16_t, int32_t)
#endif
#ifndef _mm512_cvtusepi32_epi8
#define _mm512_cvtusepi32_epi8(x) \
    (__m128i) CONVERTED(_mm512_min_epu32(x, _mm512_set1_epi32(255)), uint32_t, uint8_t)
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) \
    (__m512) __builtin_shufflevector(_mm256_cvtph_ps(_mm256_extracti128_si256(x, 0)), \
                                     _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)), \
                                     0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#endif
#ifndef _mm512_cvtps_ph
#define HALF(x, n) __builtin_shufflevector(x, x, n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7)
#define _mm512_cvtps_ph(x, mode) \
    _mm256_set_m128i(_mm256_cvtps_ph(HALF(x, 8), mode), _mm256_cvtps_ph(HALF(x, 0), mode))
#endif
#ifndef _mm512_maskz_loadu_ps
static inline __m512 load_first_lanes(unsigned mask, const float *p)
{
    __m512 x = {0};
    return __builtin_memcpy(&x, p, __builtin_popcount(mask) * sizeof *p), x;
}
#define _mm512_maskz_loadu_ps load_first_lanes
#endif
#ifndef _mm512_mask_storeu_ps
#define STORE_FIRST_LANES(p, mask, x) __builtin_memcpy(p, &(x), __builtin_popcount(mask) * sizeof(float))
#define _mm512_mask_storeu_ps STORE_FIRST_LANES
#define _mm256_mask_storeu_ps STORE_FIRST_LANES
#endif
#ifndef _mm512_mask_shuffle_epi32
/* Only in the order _MM_PERM_DDBB. */
#define _mm512_mask_shuffle_epi32(kept, mask, x, order) \
    _mm512_mask_blend_epi32(mask, kept, _mm512_srli_epi64(x, 32))
#endif
