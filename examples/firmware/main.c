/* Says which keyword each second of sound holds. Nothing here allocates. */
#include <math.h>
#include <string.h>

#include "board.h"
#include "front_end.h"
#include "kws.h"

/* The build names the network's tensors, so that OF(INPUT, SCALE) is such as KWS_INPUT_1_SCALE. */
#define JOINED(tensor, property) tensor##_##property
#define OF(tensor, property) JOINED(tensor, property)
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
typedef float float32_t;

enum { FRAMES = 49, HOP = 320, COEFFICIENTS = FRONT_END_CEPSTRUM_CAPACITY, WORDS = 12 };

static const char *const words[WORDS] = {
    "down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes", "(silence)", "(unknown)",
};

_Static_assert(OF(INPUT, CAPACITY) == FRAMES * COEFFICIENTS, "the network must take 49x10 features");
_Static_assert(OF(OUTPUT, CAPACITY) == WORDS, "the network must give 12 scores");

/* An arena holds nothing between calls, so the two models share one. */
static _Alignas(KWS_ARENA_ALIGN) unsigned char arena[LARGER(FRONT_END_ARENA_BYTES, KWS_ARENA_BYTES)];
static int16_t sound[SAMPLE_RATE];
static INPUT_TYPE spectrogram[FRAMES][COEFFICIENTS];

#ifdef INPUT_IS_QUANTIZED
static INPUT_TYPE as_input(float x)
{
    const float lowest = (INPUT_TYPE)-1 < 0 ? INT8_MIN : 0;
    const float step = roundf(x / OF(INPUT, SCALE)) + OF(INPUT, ZERO_POINT);
    return (INPUT_TYPE)fminf(fmaxf(step, lowest), lowest + 255);
}
#else
#define as_input(x) (x)
#endif

/* As in training, each second is scaled so that its highest sample is 1. */
static int describe_sound(void)
{
    static float window[FRONT_END_SOUND_CAPACITY];
    float cepstrum[COEFFICIENTS];
    int peak = 1;
    for (int i = 0; i < SAMPLE_RATE; i++) peak = LARGER(peak, sound[i]);
    for (int frame = 0; frame < FRAMES; frame++) {
        for (int i = 0; i < FRONT_END_SOUND_CAPACITY; i++) window[i] = (float)sound[frame * HOP + i] / peak;
        const int status = front_end_run(arena, window, cepstrum);
        if (status != 0) return status;
        for (int i = 0; i < COEFFICIENTS; i++) spectrogram[frame][i] = as_input(cepstrum[i]);
    }
    return 0;
}

int main(void)
{
    for (size_t count; (count = board_listen(sound, SAMPLE_RATE)) > 0;) {
        memset(sound + count, 0, (SAMPLE_RATE - count) * sizeof *sound);
        OUTPUT_TYPE scores[WORDS];
        if (describe_sound() != 0 || kws_run(arena, *spectrogram, scores) != 0) return 1;

        int best = 0;
        for (int word = 1; word < WORDS; word++) {
            if (scores[word] > scores[best]) best = word;
        }
        board_print("heard: ");
        board_print(words[best]);
        board_print("\n");
    }
    return 0;
}
