/* What a platform gives to the driver that serves calls of a model. */
#include <stddef.h>
#include <stdint.h>

void serve(void);

#ifdef __wasm__
#define FROM_HOST(name) __attribute__((import_module("host"), import_name(#name)))
#else
#define FROM_HOST(name)
#endif

/* All of the bytes, from standard input or to standard output. Reading gives 0 at the end. */
FROM_HOST(read) int guest_read(void *bytes, size_t count);
FROM_HOST(write) void guest_write(const void *bytes, size_t count);

#ifdef GUEST_ON_A_BOARD

typedef struct {
    uint32_t fine, coarse;
} guest_time;

void guest_clock(guest_time *now);
/* The instructions between two calls of guest_clock, excluding those calls. */
uint64_t guest_elapsed(const guest_time *start, const guest_time *end);

/* The most stack that the caller's other calls used between these two. */
void guest_paint_stack(void);
uint32_t guest_stack_used(void);

#else

typedef double guest_time;

FROM_HOST(nanoseconds) double guest_nanoseconds(void);

#define guest_clock(now) (*(now) = guest_nanoseconds())
#define guest_elapsed(start, end) ((uint64_t)(*(end) - *(start)))
#define guest_paint_stack()
#define guest_stack_used() 0

#endif
