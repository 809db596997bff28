/* The compiler must keep such a pointer as it is, and reach its elements by constant offsets. */
INLINE void *set_cursor(const void *p)
{
    __asm__("" : "+r"(p));
    return (void *)p;
}

INLINE void *set_word_cursor(const void *p)
{
    return __builtin_assume_aligned(set_cursor(p), 4);
}
