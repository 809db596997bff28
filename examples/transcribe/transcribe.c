/* Prints the speech in a WAV file as it is decoded, a line for each 30 seconds. transcribe.py builds
   it.
*/
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"
#include "vocabulary.h"

enum { RATE = 16000, WINDOW = NET_ENCODE_SOUND_CAPACITY };

/* The two entries take turns in one arena. The encoder fills the part of the state that the decoder
   reads, and the decoder keeps its own cache there too. */
static _Alignas(NET_ARENA_ALIGN) unsigned char arena[NET_ARENA_BYTES];
static net_state state;
static float sound[WINDOW], scores[NET_DECODE_SCORES_CAPACITY];

typedef struct {
    float *samples;
    long count, rate;
} recording;

static void fail(const char *message)
{
    fprintf(stderr, "%s\n", message);
    exit(1);
}

/* All channels are mixed into one. Like the model, it needs a little-endian processor. */
static recording read_wav(FILE *file)
{
    struct { char name[4]; uint32_t bytes; } chunk;
    struct { uint16_t kind, channels; uint32_t rate, speed; uint16_t frame, bits; } format = {0};
    char start[12];
    if (!fread(start, sizeof start, 1, file) || memcmp(start + 8, "WAVE", 4)) fail("This is no WAV file.");
    for (;;) {
        if (!fread(&chunk, sizeof chunk, 1, file)) fail("The file holds no sound.");
        if (!memcmp(chunk.name, "data", 4)) break;
        const long end = ftell(file) + chunk.bytes + chunk.bytes % 2;
        if (!memcmp(chunk.name, "fmt ", 4) && !fread(&format, sizeof format, 1, file)) break;
        fseek(file, end, SEEK_SET);
    }
    if (format.bits != 16 || !format.channels || !format.rate) {
        fail("The samples must have 16 bits: ffmpeg -i FILE -c:a pcm_s16le NEW.wav");
    }
    const long most = chunk.bytes / 2 / format.channels;
    recording read = {calloc(most + 1, sizeof(float)), 0, format.rate};
    if (!read.samples) fail("The recording does not fit in memory.");
    int16_t sample;
    for (long n = 0; n < most * format.channels && fread(&sample, 2, 1, file); n++) {
        read.count = n / format.channels + 1;
        read.samples[read.count - 1] += sample / 32768.f / format.channels;
    }
    return read;
}

/* Sample n at the model's rate, through a windowed sinc that stops what either rate cannot hold. */
static float resampled(const recording *from, long n)
{
    if (from->rate == RATE) return n < from->count ? from->samples[n] : 0;
    const double pi = acos(-1), place = (double)n * from->rate / RATE;
    const double cutoff = fmin(1, (double)RATE / from->rate), reach = 8 / cutoff;
    double sum = 0;
    for (long k = (long)fmax(ceil(place - reach), 0); k <= place + reach && k < from->count; k++) {
        const double angle = pi * cutoff * (k - place), window = cos(pi / 2 * (k - place) / reach);
        sum += from->samples[k] * (angle ? sin(angle) / angle : 1) * window * window;
    }
    return (float)(sum * cutoff);
}

/* Fills `scores` for the token after this one. It is false once the cache is full. */
static bool feed(int64_t token)
{
    net_decode_dims dims;
    const int status = net_decode_run(arena, &dims, &state, &token, scores);
    if (status && status != NET_ERROR_CAPACITY) fail("The decoder failed.");
    return !status;
}

static int likeliest(int first, int last)
{
    int best = first;
    for (int token = first; token <= last; token++) {
        if (scores[token] > scores[best]) best = token;
    }
    return best;
}

static void forbid(const int *tokens, size_t count)
{
    for (size_t i = 0; i < count; i++) scores[tokens[i]] = -INFINITY;
}

static void transcribe(void)
{
    net_reset(&state);
    if (net_encode_run(arena, &state, sound)) fail("The encoder failed.");
    feed(START);
    feed(likeliest(FIRST_LANGUAGE, LAST_LANGUAGE));
    feed(TRANSCRIBE);
    feed(NO_TIMESTAMPS);
    forbid(NEVER_FIRST, sizeof NEVER_FIRST / sizeof *NEVER_FIRST);
    int token;
    do {
        forbid(NEVER, sizeof NEVER / sizeof *NEVER);
        token = likeliest(0, END_OF_TEXT);
        fputs(token == END_OF_TEXT ? "" : PIECES[token], stdout);
        fflush(stdout);
    } while (token != END_OF_TEXT && feed(token));
    putchar('\n');
}

int main(int argc, char **argv)
{
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file) fail("Usage: transcribe FILE.wav");
    if (!net_supported()) fail("This program was built for another processor.");
    const recording speech = read_wav(file);
    for (long start = 0; start < (double)speech.count * RATE / speech.rate; start += WINDOW) {
        for (long n = 0; n < WINDOW; n++) sound[n] = resampled(&speech, start + n);
        transcribe();
    }
    return 0;
}
