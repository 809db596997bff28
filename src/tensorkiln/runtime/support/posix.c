/* A guest that is a program for Linux. */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <time.h>

#include "guest.h"

int guest_read(void *bytes, size_t count)
{
    return fread(bytes, 1, count, stdin) == count;
}

void guest_write(const void *bytes, size_t count)
{
    fwrite(bytes, 1, count, stdout);
    fflush(stdout);
}

double guest_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e9 * (double)now.tv_sec + (double)now.tv_nsec;
}

int main(void)
{
    serve();
    return 0;
}
