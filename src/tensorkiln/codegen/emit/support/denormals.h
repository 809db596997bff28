/* Many x86 cores take a hundred cycles over a denormal number, unless told that it is zero. */
INLINE unsigned flush_denormals(void)
{
    unsigned mode = 0;
#ifdef __SSE2__
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    const unsigned flushing = mode | 0x8040;
    __asm__ volatile("ldmxcsr %0" : : "m"(flushing) : "memory");
#endif
    return mode;
}

INLINE void restore_float_mode(unsigned mode)
{
#ifdef __SSE2__
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
#endif
    (void)mode;
}
