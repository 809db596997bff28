/* RISC-V in machine mode, which counts its own instructions. */
#define WITH_CSRS(text) ".option push\n.option arch, +zicsr\n" text "\n.option pop"
#define READ(name, to) __asm__ volatile(WITH_CSRS("csrr %0, " name) : "=r"(to))
#define COPY_STACK_POINTER(to) __asm__ volatile("mv %0, sp" : "=r"(to) : : "memory")

/* The host knows the call by these three instructions, uncompressed and in one page. */
static uintptr_t semihost(uintptr_t request, const uintptr_t *block)
{
    register uintptr_t a0 __asm__("a0") = request;
    register const uintptr_t *a1 __asm__("a1") = block;
    __asm__ volatile(".balign 16\n.option push\n.option norvc\n"
                     "slli zero, zero, 31\nebreak\nsrai zero, zero, 7\n.option pop"
                     : "+r"(a0) : "r"(a1) : "memory");
    return a0;
}

static void read_clock(guest_time *now)
{
#if __riscv_xlen == 32
    uint32_t again;
    do {
        READ("minstreth", now->coarse);
        READ("minstret", now->fine);
        READ("minstreth", again);
    } while (again != now->coarse);
#else
    uint64_t count;
    READ("minstret", count);
    *now = (guest_time){(uint32_t)count, (uint32_t)(count >> 32)};
#endif
}

static uint64_t instructions_between(const guest_time *start, const guest_time *end)
{
    return ((uint64_t)(end->coarse - start->coarse) << 32) + end->fine - start->fine;
}

/* picolibc keeps errno in thread-local storage. */
__asm__(WITH_CSRS(
    "    .pushsection .vectors, \"ax\"\n"
    "    .global reset\n"
    "reset:\n"
    "    la sp, stack_top\n"
    "    la tp, thread_storage\n"
    "    la t0, 1f\n"
    "    csrw mtvec, t0\n"
    "    li t0, 0x2200 # float and vector registers\n"
    "    csrs mstatus, t0\n"
    "    tail start\n"
    "    .balign 4\n"
    "1:  csrr a0, mepc\n"
    "    csrr a1, mcause\n"
    "    tail report_fault\n"
    "    .popsection"));
