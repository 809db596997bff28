/* All but the vector table lies in the board's largest memory, so that large models run too. */
ENTRY(reset)

PHDRS { vectors PT_LOAD; code PT_LOAD; data PT_LOAD; }

SECTIONS
{
    .vectors board_vectors : { KEEP(*(.vectors)) } :vectors
    .text board_memory : { *(.text*) *(.rodata* .srodata*) } :code
    .ARM.exidx : { *(.ARM.exidx*) } :code
    /* QEMU is slow to write to a page that has code in it. */
    .data ALIGN(4096) : { *(.data* .sdata*) } :data
    .tdata : { thread_storage = .; *(.tdata*) } :data
    .tbss : { *(.tbss*) } :NONE
    . += SIZEOF(.tbss);
    .bss (NOLOAD) : { *(.bss* .sbss*) *(COMMON) } :NONE
    /* newlib's conversions between numbers and text allocate. */
    end = ALIGN(8);
    stack_bottom = end + 16K;
    stack_top = stack_bottom + 64K;
    ASSERT(stack_top - board_memory <= board_bytes, "the model exceeds the board")
}
