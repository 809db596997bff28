/* A guest on a bare board of QEMU's. It reaches the host by semihosting. */
#include "guest.h"

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT_EXTENDED = 0x20 };
enum { MODE_INPUT = 0, MODE_OUTPUT = 4, MODE_ERRORS = 8, APPLICATION_EXIT = 0x20026 };

#define PAINT 0xC5ACCE55u

extern uint32_t stack_bottom[], stack_top[];
static uintptr_t input, output;
static uint64_t clock_cost;

void start(void);
void report_fault(uint32_t address, uint32_t cause);

/* It gives `reset`, which calls `start`, and `semihost`, `read_clock`, `instructions_between` and
   COPY_STACK_POINTER. */
#include PROCESSOR

static uintptr_t ask_host(uintptr_t request, uintptr_t a, uintptr_t b, uintptr_t c)
{
    const uintptr_t block[] = {a, b, c};
    return semihost(request, block);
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
    read_clock(now);
}

uint64_t guest_elapsed(const guest_time *start, const guest_time *end)
{
    return instructions_between(start, end) - clock_cost;
}

/* The stack pointer of the caller, before the call. */
#define CALLERS_STACK ((uint32_t *)__builtin_dwarf_cfa())

void guest_paint_stack(void)
{
    uint32_t *in_use;
    COPY_STACK_POINTER(in_use);
    for (volatile uint32_t *word = stack_bottom; word < in_use; word++) *word = PAINT;
}

uint32_t guest_stack_used(void)
{
    const uint32_t *word = stack_bottom;
    while (*word == PAINT) word++;
    return (uint32_t)((uintptr_t)CALLERS_STACK - (uintptr_t)word);
}

/* QEMU has loaded the data, and its memory starts as zeros. */
__attribute__((noinline)) void start(void)
{
    guest_time first, second;
    guest_clock(&first);
    guest_clock(&second);
    clock_cost = guest_elapsed(&first, &second);
    input = open_stream(MODE_INPUT);
    output = open_stream(MODE_OUTPUT);
    serve();
    ask_host(SYS_EXIT_EXTENDED, APPLICATION_EXIT, 0, 0);
}

static void write_hex(char *digits, uint32_t number)
{
    for (int i = 7; i >= 0; i--, number >>= 4) digits[i] = "0123456789abcdef"[number & 15];
}

void report_fault(uint32_t address, uint32_t cause)
{
    static char message[] = "fault at 0x00000000, cause 0x00000000\n";
    write_hex(message + 11, address);
    write_hex(message + 29, cause);
    transfer(SYS_WRITE, open_stream(MODE_ERRORS), (uintptr_t)message, sizeof message - 1);
    ask_host(SYS_EXIT_EXTENDED, APPLICATION_EXIT, 1, 0);
}
