/* All that the firmware needs of its board. To port it, replace board.c and board.ld. */
#include <stddef.h>
#include <stdint.h>

#define SAMPLE_RATE 16000

/* Waits for the next samples. Gives how many there were, which is fewer only at the end. */
size_t board_listen(int16_t *samples, size_t count);
void board_print(const char *text);
_Noreturn void board_stop(int status);
