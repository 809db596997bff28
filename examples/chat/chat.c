/* Answers each turn of a chat, and prints the answer as it is written. chat.py builds it.

   A turn is read from the standard input as a count, and so many tokens.
*/
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "net.h"
#include "vocabulary.h"

enum { LONGEST_ANSWER = 256, TOKENS = sizeof PIECES / sizeof *PIECES };

static _Alignas(NET_ARENA_ALIGN) unsigned char arena[NET_ARENA_BYTES];
/* The cache of every layer. It starts empty, and each call appends to it in place. */
static net_state state;
static float scores[NET_SCORES_CAPACITY];

static void feed(const int64_t *tokens, int count)
{
    net_dims dims = {.count = count};
    int status = net_run(arena, &dims, &state, tokens, scores);
    if (status == NET_ERROR_CAPACITY) fputs("\nThe cache is full: start a new chat.\n", stderr);
    else if (status) fprintf(stderr, "\nThe model failed with the status %d of net.h.\n", status);
    if (status) exit(1);
}

static int64_t likeliest(void)
{
    int64_t best = 0;
    for (int64_t token = 1; token < TOKENS; token++) {
        if (scores[token] > scores[best]) best = token;
    }
    return best;
}

static bool read_turn(void)
{
    int left;
    if (scanf("%d", &left) != 1) return false;
    while (left > 0) {
        int64_t tokens[NET_IDS_CAPACITY];
        int count = 0;
        for (; count < NET_IDS_CAPACITY && left > 0; count++, left--) {
            if (scanf("%" SCNd64, &tokens[count]) != 1) return false;
        }
        feed(tokens, count);
    }
    return true;
}

int main(void)
{
    while (read_turn()) {
        for (int written = 0; written < LONGEST_ANSWER; written++) {
            int64_t token = likeliest();
            if (token == END_OF_TURN) break;
            fputs(PIECES[token], stdout);
            fflush(stdout);
            feed(&token, 1);
        }
        puts("\n");
        fflush(stdout);
    }
    return 0;
}
