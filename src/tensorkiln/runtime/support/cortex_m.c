/* A guest on one of QEMU's MPS boards. It reaches the host by semihosting. */
#include "guest.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define CFSR REGISTER(0xE000ED28)
#define HUNDREDTHS REGISTER(FPGA + 0x14)
#define TICKS REGISTER(FPGA + 0x18)

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT_EXTENDED = 0x20 };
enum { MODE_INPUT = 0, MODE_OUTPUT = 4, MODE_ERRORS = 8, APPLICATION_EXIT = 0x20026 };

#define PAINT 0xC5ACCE55u

extern uint32_t stack_bottom[], stack_top[];
static uintptr_t input, output;
static uint64_t clock_cost;

static uintptr_t ask_host(uintptr_t request, uintptr_t a, uintptr_t b, uintptr_t c)
{
    const uintptr_t block[] = {a, b, c};
    register uintptr_t r0 __asm__("r0") = request;
    register const uintptr_t *r1 __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static uintptr_t open_stream(uintptr_t mode)
{
    return ask_host(SYS_OPEN, (uintptr_t)":tt", mode, 3);
}

static int transfer(uintptr_t request, uintptr_t stream, uintptr_t address, size_t count)
{
    while (count) {
        const size_t left = ask_host(request, stream, address, count);
        if (left >= count) return 0;
        address += count - left;
        count = left;
    }
    return 1;
}

int guest_read(void *bytes, size_t count)
{
    return transfer(SYS_READ, input, (uintptr_t)bytes, count);
}

void guest_write(const void *bytes, size_t count)
{
    transfer(SYS_WRITE, output, (uintptr_t)bytes, count);
}

__attribute__((noipa)) void guest_clock(guest_time *now)
{
    now->ticks = TICKS;
    now->hundredths = HUNDREDTHS;
}

uint64_t guest_elapsed(const guest_time *start, const guest_time *end)
{
    const uint64_t roughly = (uint64_t)(end->hundredths - start->hundredths) * (10000000 / NANOSECONDS_PER_TICK);
    const uint64_t ticks = roughly + (uint64_t)(int32_t)(end->ticks - start->ticks - (uint32_t)roughly);
    return ((ticks * NANOSECONDS_PER_TICK + (1 << ICOUNT_SHIFT) / 2) >> ICOUNT_SHIFT) - clock_cost;
}

/* The stack pointer of the caller, before the call. */
#define CALLERS_STACK ((uint32_t *)__builtin_dwarf_cfa())

void guest_paint_stack(void)
{
    uint32_t *in_use;
    /* The clobbers make this come after whatever the function pushes. */
    __asm__ volatile("mov %0, sp" : "=r"(in_use) : : "lr", "memory");
    for (volatile uint32_t *word = stack_bottom; word < in_use; word++) *word = PAINT;
}

uint32_t guest_stack_used(void)
{
    const uint32_t *word = stack_bottom;
    while (*word == PAINT) word++;
    return (uint32_t)((uintptr_t)CALLERS_STACK - (uintptr_t)word);
}

static void __attribute__((noinline)) start(void)
{
    guest_time first, second;
    guest_clock(&first);
    guest_clock(&second);
    clock_cost = guest_elapsed(&first, &second);
    input = open_stream(MODE_INPUT);
    output = open_stream(MODE_OUTPUT);
    serve();
}

/* QEMU has loaded the data, and its memory starts as zeros. */
void reset(void)
{
    CPACR |= 0xFu << 20;
    __asm__ volatile("dsb\n\tisb" : : : "memory");
    start();
    ask_host(SYS_EXIT_EXTENDED, APPLICATION_EXIT, 0, 0);
}

static void write_hex(char *digits, uint32_t number)
{
    for (int i = 7; i >= 0; i--, number >>= 4) digits[i] = "0123456789abcdef"[number & 15];
}

__attribute__((used)) static void report_fault(const uint32_t *stacked)
{
    static char message[] = "fault at 0x00000000, CFSR 0x00000000\n";
    write_hex(message + 11, stacked[6]);
    write_hex(message + 28, CFSR);
    transfer(SYS_WRITE, open_stream(MODE_ERRORS), (uintptr_t)message, sizeof message - 1);
    ask_host(SYS_EXIT_EXTENDED, APPLICATION_EXIT, 1, 0);
}

__attribute__((naked)) static void fault(void)
{
    __asm__("mov r0, sp\n\tb report_fault");
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
