/* Runs a WAV file through a streamed model, a block at a time.

       tensorkiln compile overdrive.onnx -o net --name net --stream t=64 --target portable
       cc -O2 -Inet process.c net/net*.c -lm -o process
       ./process dry.wav wet.wav
*/
#include <stdio.h>

#include "../wav.h"
#include "net.h"

static _Alignas(NET_ARENA_ALIGN) unsigned char arena[NET_ARENA_BYTES];
static net_state state;

/* Gives the number of samples written, or -1 if the model fails. */
static int64_t process(FILE *input, long samples, FILE *output)
{
    float dry[NET_DRY_CAPACITY], wet[NET_WET_CAPACITY];
    /* The output's first samples are the delay, and its length is known once the input ends. */
    int64_t next = -NET_STREAM_DELAY, length = INT64_MAX;
    for (long done = 0; next < length;) {
        const long count = wav_read(input, samples - done, dry, NET_DRY_CAPACITY);
        done += count;
        if (count < NET_DRY_CAPACITY && length == INT64_MAX) {
            if (net_stream_end(&state, count) != 0) return -1;
            length = net_stream_length_wet(done);
        }
        if (net_run(arena, &state, dry, wet) != 0) return -1;
        for (int i = 0; i < NET_WET_CAPACITY; i++, next++)
            if (next >= 0 && next < length) wav_write(output, wet[i]);
    }
    return length;
}

static int fail(const char *subject, const char *problem)
{
    fprintf(stderr, "%s %s\n", subject, problem);
    return 2;
}

int main(int argc, char **argv)
{
    if (argc != 3) return fail("usage:", "process DRY.wav WET.wav");
    FILE *input = fopen(argv[1], "rb");
    if (!input) return fail(argv[1], "cannot be read");
    uint32_t rate = 0;
    const long samples = wav_find_samples(input, &rate);
    if (samples < 0) return fail(argv[1], "must be a WAV file of 16-bit mono samples");
    FILE *output = fopen(argv[2], "wbx");
    if (!output) return fail(argv[2], "exists already, or cannot be written");

    wav_write_header(output, rate, 0);
    const int64_t length = process(input, samples, output);
    if (length < 0) return fail("the model", "has failed");
    if (ferror(output)) return fail(argv[2], "cannot be written");
    rewind(output);
    wav_write_header(output, rate, (uint32_t)length);
    fclose(input);
    return fclose(output) == 0 ? 0 : fail(argv[2], "cannot be written");
}
