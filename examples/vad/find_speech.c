/* Prints the start and the end, in seconds, of each stretch of speech in a WAV file.

   The model is silero_vad/data/silero_vad.onnx, from `pip install --no-deps silero-vad`:

       tensorkiln compile silero_vad.onnx -o vad --name vad --target portable --const sr=16000 \
           --shape input=1x576 --shape state=2x1x128 --state stateN=state
       cc -O2 -Ivad find_speech.c vad/vad*.c -lm -o find_speech
       ./find_speech recording.wav
*/
#include <stdio.h>
#include <string.h>

#include "vad.h"

/* The model hears each chunk together with the end of the one before. */
enum { RATE = 16000, CHUNK = 512, OVERLAP = VAD_INPUT_CAPACITY - CHUNK };

/* Speech starts above one probability, and ends with a pause below a lower one. */
static const float STARTS_ABOVE = 0.5f, PAUSES_BELOW = 0.35f;
static const double SHORTEST_SPEECH = 0.25, SHORTEST_PAUSE = 0.1;

static _Alignas(VAD_ARENA_ALIGN) unsigned char arena[VAD_ARENA_BYTES];
static float state[VAD_STATE_CAPACITY];

static uint32_t little_endian(const unsigned char *bytes, int count)
{
    uint32_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

/* Moves to the first sample and gives their number, or -1 unless they are 16-bit mono at RATE. */
static long find_samples(FILE *file)
{
    unsigned char header[16];
    if (fread(header, 1, 12, file) != 12) return -1;
    if (memcmp(header, "RIFF", 4) != 0 || memcmp(header + 8, "WAVE", 4) != 0) return -1;
    bool suits = false;
    while (fread(header, 1, 8, file) == 8) {
        uint32_t bytes = little_endian(header + 4, 4);
        if (memcmp(header, "data", 4) == 0) return suits ? (long)(bytes / 2) : -1;
        if (memcmp(header, "fmt ", 4) == 0) {
            if (bytes < 16 || fread(header, 1, 16, file) != 16) return -1;
            suits = little_endian(header + 2, 2) == 1 && little_endian(header + 4, 4) == RATE &&
                    little_endian(header + 14, 2) == 16;
            bytes -= 16;
        }
        if (bytes >= INT32_MAX || fseek(file, (long)(bytes + bytes % 2), SEEK_CUR) != 0) return -1;
    }
    return -1;
}

/* Fills a chunk, with silence past the last sample, and gives the number of samples read. */
static long read_chunk(FILE *file, long left, float *chunk)
{
    unsigned char bytes[CHUNK][2];
    const long count = (long)fread(bytes, 2, left < CHUNK ? (size_t)left : CHUNK, file);
    for (long i = 0; i < CHUNK; i++) {
        const long sample = i < count ? (long)little_endian(bytes[i], 2) : 0;
        chunk[i] = (float)(sample < 32768 ? sample : sample - 65536) / 32768;
    }
    return count;
}

static void report(double start, double end)
{
    if (end - start >= SHORTEST_SPEECH) printf("%.3f %.3f\n", start, end);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: find_speech FILE.wav\n");
        return 2;
    }
    FILE *file = fopen(argv[1], "rb");
    if (!file) {
        perror(argv[1]);
        return 2;
    }
    const long samples = find_samples(file);
    if (samples < 0) {
        fprintf(stderr, "%s must be a WAV file of 16-bit mono samples at 16 kHz\n", argv[1]);
        return 2;
    }

    float input[VAD_INPUT_CAPACITY] = {0}, probability;
    double start = 0, end = 0;
    bool speaking = false;
    for (long done = 0, count; (count = read_chunk(file, samples - done, input + OVERLAP)) > 0;) {
        const int status = vad_run(arena, state, input, &probability);
        if (status != 0) {
            fprintf(stderr, "the model failed with status %d\n", status);
            return 1;
        }
        memcpy(input, input + CHUNK, OVERLAP * sizeof *input);

        if (!speaking && probability > STARTS_ABOVE) {
            speaking = true;
            start = (double)done / RATE;
        }
        done += count;
        if (probability >= PAUSES_BELOW) {
            end = (double)done / RATE;
        } else if (speaking && (double)done / RATE - end >= SHORTEST_PAUSE) {
            speaking = false;
            report(start, end);
        }
    }
    if (speaking) report(start, end);
    fclose(file);
    return 0;
}
