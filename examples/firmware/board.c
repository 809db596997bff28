/* A board under QEMU or a debugger. Its microphone is the WAV file that its command line names. */
#include "board.h"

#include <string.h>

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_SEEK = 10 };
enum { SYS_GET_CMDLINE = 0x15, SYS_EXIT_EXTENDED = 0x20, APPLICATION_EXIT = 0x20026 };
enum { READ_BINARY = 1, WRITE_TEXT = 4 };

static int microphone, console;
static size_t bytes_left;

/* A semihosting call. */
static int ask_host(int request, uintptr_t a, uintptr_t b, uintptr_t c)
{
    uintptr_t block[] = {a, b, c};
    register int r0 __asm__("r0") = request;
    register uintptr_t *r1 __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static size_t read_bytes(void *bytes, size_t count)
{
    return count - (size_t)ask_host(SYS_READ, (uintptr_t)microphone, (uintptr_t)bytes, count);
}

/* Goes through the file's chunks up to the samples. */
static int open_microphone(void)
{
    static char path[512];
    struct { char name[4]; uint32_t bytes; } chunk;
    struct { uint16_t encoding, channels; uint32_t rate, byte_rate; uint16_t block, bits; } format = {0};
    ask_host(SYS_GET_CMDLINE, (uintptr_t)path, sizeof path, 0);
    microphone = ask_host(SYS_OPEN, (uintptr_t)path, READ_BINARY, strlen(path));
    for (uintptr_t at = 12; ask_host(SYS_SEEK, (uintptr_t)microphone, at, 0) == 0;) {
        if (read_bytes(&chunk, sizeof chunk) < sizeof chunk || chunk.bytes > INT32_MAX) break;
        if (memcmp(chunk.name, "fmt ", 4) == 0) read_bytes(&format, sizeof format);
        if (memcmp(chunk.name, "data", 4) == 0) {
            bytes_left = chunk.bytes;
            return format.channels == 1 && format.rate == SAMPLE_RATE && format.bits == 16;
        }
        at += sizeof chunk + chunk.bytes + chunk.bytes % 2;
    }
    return 0;
}

size_t board_listen(int16_t *samples, size_t count)
{
    if (!microphone && !open_microphone()) {
        board_print("The sound must be a WAV file of 16-bit samples at 16 kHz, in one channel.\n");
        board_stop(2);
    }
    const size_t wanted = count * sizeof *samples;
    const size_t got = read_bytes(samples, wanted < bytes_left ? wanted : bytes_left);
    bytes_left -= got;
    return got / sizeof *samples;
}

void board_print(const char *text)
{
    if (!console) console = ask_host(SYS_OPEN, (uintptr_t)":tt", WRITE_TEXT, 3);
    ask_host(SYS_WRITE, (uintptr_t)console, (uintptr_t)text, strlen(text));
}

_Noreturn void board_stop(int status)
{
    for (;;) ask_host(SYS_EXIT_EXTENDED, APPLICATION_EXIT, (uintptr_t)status, 0);
}
