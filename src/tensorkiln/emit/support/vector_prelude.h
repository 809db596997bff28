#define INLINE static inline __attribute__((always_inline, unused))
/* A kernel's tile needs every register, so it is kept apart from its caller. */
#define KERNEL __attribute__((noinline, visibility("hidden")))

#ifdef __has_builtin
#define HAS_BUILTIN(name) __has_builtin(name)
#else
#define HAS_BUILTIN(name) 0
#endif
