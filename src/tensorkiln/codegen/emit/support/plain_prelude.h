#define INLINE static inline
#define KERNEL

/* cl.exe has this keyword only from /std:c11 on. */
#if defined(_MSC_VER) && !defined(__clang__)
#define restrict __restrict
#endif
