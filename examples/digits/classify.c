/* Classifies a drawn digit with the compiled model. `make demo` builds and runs it. */
#include <stdio.h>

#include "digits.h"

static const char *const drawing[8] = {
    "  ####  ",
    " +#  #+ ",
    "     #+ ",
    "   ##+  ",
    "    +#  ",
    "     ## ",
    " +#  ## ",
    "  ####+ ",
};

static _Alignas(DIGITS_ARENA_ALIGN) unsigned char arena[DIGITS_ARENA_BYTES];

int main(void)
{
    float image[DIGITS_IMAGE_CAPACITY], probabilities[DIGITS_PROBABILITIES_CAPACITY];
    for (int row = 0; row < 8; row++) {
        puts(drawing[row]);
        for (int column = 0; column < 8; column++) {
            const char ink = drawing[row][column];
            image[8 * row + column] = ink == '#' ? 16 : ink == '+' ? 8 : 0;
        }
    }

    const int status = digits_run(arena, image, probabilities);
    if (status != 0) return status;

    int best = 0;
    for (int digit = 1; digit < DIGITS_PROBABILITIES_CAPACITY; digit++) {
        if (probabilities[digit] > probabilities[best]) best = digit;
    }
    printf("This is a %d, with probability %.3f.\n", best, probabilities[best]);
    return 0;
}
