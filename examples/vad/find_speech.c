/* Prints the start and the end, in seconds, of each stretch of speech in a WAV file.

   The model is silero_vad/data/silero_vad.onnx, from `pip install --no-deps silero-vad`:

       tensorkiln compile silero_vad.onnx -o vad --name vad --target portable --const sr=16000 \
           --shape input=1x576 --shape state=2x1x128 --state stateN=state
       cc -O2 -Ivad find_speech.c vad/vad*.c -lm -o find_speech
       ./find_speech recording.wav
*/
#include <stdio.h>
#include <string.h>

#include "../wav.h"
#include "vad.h"

/* The model hears each chunk together with the end of the one before. */
enum { RATE = 16000, CHUNK = 512, OVERLAP = VAD_INPUT_CAPACITY - CHUNK };

/* Speech starts above one probability, and ends with a pause below a lower one. */
static const float STARTS_ABOVE = 0.5f, PAUSES_BELOW = 0.35f;
static const double SHORTEST_SPEECH = 0.25, SHORTEST_PAUSE = 0.1;

static _Alignas(VAD_ARENA_ALIGN) unsigned char arena[VAD_ARENA_BYTES];
static float state[VAD_STATE_CAPACITY];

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
    uint32_t rate = 0;
    const long samples = wav_find_samples(file, &rate);
    if (samples < 0 || rate != RATE) {
        fprintf(stderr, "%s must be a WAV file of 16-bit mono samples at 16 kHz\n", argv[1]);
        return 2;
    }

    float input[VAD_INPUT_CAPACITY] = {0}, *const chunk = input + OVERLAP, probability;
    double start = 0, end = 0;
    bool speaking = false;
    for (long done = 0, count; (count = wav_read(file, samples - done, chunk, CHUNK)) > 0;) {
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
