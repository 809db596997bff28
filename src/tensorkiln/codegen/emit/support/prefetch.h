/* Through an integer, because the address may lie past the end of the object. */
INLINE void prefetch(const void *near, ptrdiff_t bytes)
{
    __builtin_prefetch((const void *)((uintptr_t)near + (uintptr_t)bytes), 0, 2);
}
