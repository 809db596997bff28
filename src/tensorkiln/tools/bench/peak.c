/* What one core can do at best, in the vectors of the target. LANES and CHAINS come as options. */
#include <stddef.h>

typedef float vector __attribute__((vector_size(4 * LANES), may_alias));

static float total(const vector *sums, int count)
{
    float result = 0;
    for (int i = 0; i < count; i++) {
        for (int lane = 0; lane < LANES; lane++) result += sums[i][lane];
    }
    return result;
}

/* 2 * LANES * CHAINS operations a step. The chains are independent, so no unit waits. */
float multiply_and_add(ptrdiff_t steps, float factor)
{
    vector sums[CHAINS];
    for (int i = 0; i < CHAINS; i++) sums[i] = (vector){0} + (float)i;
    for (ptrdiff_t step = 0; step < steps; step++) {
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    }
    return total(sums, CHAINS);
}

/* The memory is aligned, and its size a multiple of eight vectors. */
float read_through(const vector *memory, ptrdiff_t bytes, ptrdiff_t passes)
{
    vector sums[8] = {{0}};
    for (ptrdiff_t pass = 0; pass < passes; pass++) {
        for (const vector *next = memory; next < memory + bytes / sizeof(vector); next += 8) {
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) sums[i] += next[i];
        }
    }
    return total(sums, 8);
}
