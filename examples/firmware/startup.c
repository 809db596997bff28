/* From reset to main. */
#include <stdint.h>
#include <string.h>

#include "board.h"

#define CPACR (*(volatile uint32_t *)0xE000ED88)

extern char stack_top[], data_in_flash[], data_start[], data_end[], bss_start[], bss_end[];
int main(void);

void reset(void)
{
    /* The FPU and Helium are off until coprocessors 10 and 11 are allowed. */
    CPACR |= 0xFu << 20;
    __asm__ volatile("dsb\n\tisb" : : : "memory");
    memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    board_stop(main());
}

static void fault(void)
{
    board_print("fault\n");
    board_stop(1);
}

/* No interrupt is enabled, so the table ends after NMI and HardFault. */
__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
