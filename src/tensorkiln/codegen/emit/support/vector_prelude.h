#if defined(_MSC_VER) && !defined(__clang__)
#error "cl.exe has no vector types. Build this with clang-cl, link what `tensorkiln package --as library` builds, or compile the model for the target portable."
#endif

#define INLINE static inline __attribute__((always_inline, unused))
/* A kernel's tile needs every register, so it is kept apart from its caller. */
#if defined(_WIN32) || defined(__CYGWIN__)
#define KERNEL __attribute__((noinline))
#else
#define KERNEL __attribute__((noinline, visibility("hidden")))
#endif

#ifdef __has_builtin
#define HAS_BUILTIN(name) __has_builtin(name)
#else
#define HAS_BUILTIN(name) 0
#endif

#if HAS_BUILTIN(__builtin_shufflevector)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__((a) == (b))){__VA_ARGS__})
#endif

/* gcc would carry a window's elements from step to step, or load them all before it adds any, in
   registers that the tile needs. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-predictive-commoning", "no-tree-ter", "no-tree-reassoc")
/* These find nothing in scheduled code on a core that reorders, and take a quarter of the build. */
#ifdef __x86_64__
#pragma GCC optimize("no-tree-bit-ccp", "no-tree-vrp", "no-tree-dse", "no-tree-loop-ivcanon")
#pragma GCC optimize("no-gcse", "no-ipa-icf", "no-schedule-insns2")
#endif
/* On Arm and RISC-V it would start all of a tile's loads at once. */
#if defined(__aarch64__) || defined(__arm__) || defined(__riscv)
#pragma GCC optimize("no-schedule-insns")
#endif
/* Allocating registers loop by loop, it would exchange a tile's sums through the stack. */
#if defined(__aarch64__) || defined(__AVX512F__)
#pragma GCC optimize("ira-region=one")
#endif
#endif

/* In a kernel of several phases, it would hold the constants of each through all the others. */
#if defined(__aarch64__) && !defined(__clang__)
#define PHASED __attribute__((optimize("no-move-loop-invariants")))
#else
#define PHASED
#endif
