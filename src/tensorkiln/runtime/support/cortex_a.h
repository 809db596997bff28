/* 32-bit Cortex-A, with its generic timer. */
#define TRAP "svc 0xab"
#include "arm.h"

static void read_clock(guest_time *now)
{
    __asm__ volatile("mrrc p15, 1, %0, %1, c14" : "=r"(now->fine), "=r"(now->coarse));
}

static uint64_t instructions_between(const guest_time *start, const guest_time *end)
{
    uint32_t hertz;
    __asm__("mrc p15, 0, %0, c14, c0, 0" : "=r"(hertz));
    const uint64_t ticks = ((uint64_t)(end->coarse - start->coarse) << 32) + end->fine - start->fine;
    return instructions_in(ticks * (1000000000 / hertz));
}

/* Until the MMU maps it as normal memory, an unaligned access faults. */
__attribute__((used)) static void map_memory(void)
{
    static uint32_t sections[4096] __attribute__((aligned(16384)));
    for (uint32_t number = 0; number < 4096; number++) sections[number] = number << 20 | 0xC0E;
    uint32_t control;
    __asm__ volatile("mcr p15, 0, %1, c2, c0, 0\n\tmcr p15, 0, %2, c3, c0, 0\n\tmrc p15, 0, %0, c1, c0, 0"
                     : "=r"(control) : "r"(sections), "r"(1) : "memory");
    __asm__ volatile("mcr p15, 0, %0, c1, c0, 0\n\tisb" : : "r"(control | 1) : "memory");
}

/* The cause of a fault is the status register, which names the kind of exception. */
__asm__(
    "    .pushsection .vectors, \"ax\"\n"
    "    .arm\n"
    "    .global reset\n"
    "reset:\n"
    "    b 2f\n"
    "    .rept 7\n"
    "    b 1f\n"
    "    .endr\n"
    "1:  ldr sp, =stack_top\n"
    "    mov r0, lr\n"
    "    mrs r1, cpsr\n"
    "    blx report_fault\n"
    "2:  ldr sp, =stack_top\n"
    "    adr r0, reset\n"
    "    mcr p15, 0, r0, c12, c0, 0 @ the vectors\n"
    "    mov r0, #0xF00000\n"
    "    mcr p15, 0, r0, c1, c0, 2 @ access to the FPU\n"
    "    isb\n"
    "    mov r0, #0x40000000\n"
    "    vmsr fpexc, r0\n"
    "    blx map_memory\n"
    "    blx start\n"
    "    .ltorg\n"
    "    .thumb\n"
    "    .popsection");
