/* What Arm's two profiles have in common. TRAP is the instruction that calls the host. */

/* The clobbers make this come after whatever the function pushes. */
#define COPY_STACK_POINTER(to) __asm__ volatile("mov %0, sp" : "=r"(to) : : "lr", "memory")

static uintptr_t semihost(uintptr_t request, const uintptr_t *block)
{
    register uintptr_t r0 __asm__("r0") = request;
    register const uintptr_t *r1 __asm__("r1") = block;
    __asm__ volatile(TRAP : "+r"(r0) : "r"(r1) : "lr", "memory");
    return r0;
}

static uint64_t instructions_in(uint64_t nanoseconds)
{
    return (nanoseconds + (1 << ICOUNT_SHIFT) / 2) >> ICOUNT_SHIFT;
}
