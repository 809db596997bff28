/* WAV files of 16-bit mono samples, for the examples. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static inline uint32_t wav_number(const unsigned char *bytes, int count)
{
    uint32_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

/* Moves to the first sample and gives their number, or -1 unless they are 16-bit mono. */
static inline long wav_find_samples(FILE *file, uint32_t *rate)
{
    unsigned char header[16];
    if (fread(header, 1, 12, file) != 12) return -1;
    if (memcmp(header, "RIFF", 4) != 0 || memcmp(header + 8, "WAVE", 4) != 0) return -1;
    bool suits = false;
    while (fread(header, 1, 8, file) == 8) {
        uint32_t bytes = wav_number(header + 4, 4);
        if (memcmp(header, "data", 4) == 0) return suits ? (long)(bytes / 2) : -1;
        if (memcmp(header, "fmt ", 4) == 0) {
            if (bytes < 16 || fread(header, 1, 16, file) != 16) return -1;
            suits = wav_number(header + 2, 2) == 1 && wav_number(header + 14, 2) == 16;
            *rate = wav_number(header + 4, 4);
            bytes -= 16;
        }
        if (bytes >= INT32_MAX || fseek(file, (long)(bytes + bytes % 2), SEEK_CUR) != 0) return -1;
    }
    return -1;
}

/* Fills a block, with silence past the `left` samples, and gives the number of samples read. */
static inline long wav_read(FILE *file, long left, float *block, long size)
{
    unsigned char bytes[2];
    long count = 0;
    while (count < size && count < left && fread(bytes, 2, 1, file) == 1) {
        const long sample = (long)wav_number(bytes, 2);
        block[count++] = (float)(sample < 32768 ? sample : sample - 65536) / 32768;
    }
    for (long i = count; i < size; i++) block[i] = 0;
    return count;
}

static inline void wav_put(FILE *file, uint32_t value, int count)
{
    for (int i = 0; i < count; i++) fputc((int)(value >> 8 * i & 255), file);
}

static inline void wav_write_header(FILE *file, uint32_t rate, uint32_t samples)
{
    fputs("RIFF", file);
    wav_put(file, 36 + 2 * samples, 4);
    fputs("WAVEfmt ", file);
    wav_put(file, 16, 4);
    wav_put(file, 1, 2); /* integers */
    wav_put(file, 1, 2); /* one channel */
    wav_put(file, rate, 4);
    wav_put(file, 2 * rate, 4);
    wav_put(file, 2, 2);
    wav_put(file, 16, 2);
    fputs("data", file);
    wav_put(file, 2 * samples, 4);
}

static inline void wav_write(FILE *file, float sample)
{
    const float scaled = sample * 32768;
    wav_put(file, (uint32_t)(int32_t)(scaled > 32767 ? 32767 : scaled < -32768 ? -32768 : scaled), 2);
}
