/* Cortex-M on an MPS board, whose FPGA has the counters. */
#define TRAP "bkpt 0xab"
#include "arm.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CCR REGISTER(0xE000ED14)
#define CFSR REGISTER(0xE000ED28)
#define CPACR REGISTER(0xE000ED88)
#define HUNDREDTHS REGISTER(FPGA + 0x14)
#define TICKS REGISTER(FPGA + 0x18)

/* The fine counter wraps within minutes, and the coarse one counts the wraps. */
static void read_clock(guest_time *now)
{
    now->fine = TICKS;
    now->coarse = HUNDREDTHS;
}

static uint64_t instructions_between(const guest_time *start, const guest_time *end)
{
    const uint64_t roughly = (uint64_t)(end->coarse - start->coarse) * (10000000 / NANOSECONDS_PER_TICK);
    const uint64_t ticks = roughly + (uint64_t)(int32_t)(end->fine - start->fine - (uint32_t)roughly);
    return instructions_in(ticks * NANOSECONDS_PER_TICK);
}

void reset(void)
{
#ifdef __ARM_ARCH_6M__
    /* The board has a Cortex-M3, which must be told to refuse an unaligned access. */
    CCR |= 1u << 3;
#else
    CPACR |= 0xFu << 20;
#endif
    __asm__ volatile("dsb\n\tisb" : : : "memory");
    start();
}

__attribute__((used)) static void read_fault(const uint32_t *stacked)
{
    report_fault(stacked[6], CFSR);
}

__attribute__((naked)) static void fault(void)
{
    __asm__("mov r0, sp\n\tbl read_fault");
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
