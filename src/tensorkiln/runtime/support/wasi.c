/* The C library's number formatting refers to stderr. These stubs keep its imports out. */
#include <stdint.h>

#define SYSTEM_CALL(name, ...) \
    int32_t __imported_wasi_snapshot_preview1_##name(__VA_ARGS__) { __builtin_trap(); }
#define UNUSED __attribute__((unused))

SYSTEM_CALL(fd_close, UNUSED int32_t file)
SYSTEM_CALL(fd_seek, UNUSED int32_t file, UNUSED int64_t offset, UNUSED int32_t from, UNUSED int32_t result)
SYSTEM_CALL(fd_write, UNUSED int32_t file, UNUSED int32_t parts, UNUSED int32_t count, UNUSED int32_t result)
