/* A part with 512 KB of flash and 256 KB of RAM. QEMU's three boards all have memory here. */
MEMORY
{
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 256K
}

ENTRY(reset)

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH

    /* First, so that an overflow faults and spoils nothing. `tensorkiln compile` prints each
       model's share of it. */
    .stack (NOLOAD) : { . += 4K; stack_top = .; } > RAM

    .data : ALIGN(4) { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    data_in_flash = LOADADDR(.data);
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > RAM AT > RAM
}
