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
