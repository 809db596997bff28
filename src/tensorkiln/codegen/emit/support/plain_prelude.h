#define INLINE static inline
#define KERNEL
