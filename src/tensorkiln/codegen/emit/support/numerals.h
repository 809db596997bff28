/* Numbers as text and back, with a point whatever the locale. */
#include <stdio.h>
#include <stdlib.h>

INLINE char decimal_point(void)
{
    char half[16];
    snprintf(half, sizeof half, "%.1f", 0.5);
    return half[1];
}

INLINE string_t string_from_u64(uint64_t x)
{
    char digits[20];
    ptrdiff_t first = 20;
    do digits[--first] = (char)('0' + x % 10);
    while (x /= 10);
    string_t text = {0, {0}};
    string_extend(&text, digits, first, 20);
    return text;
}

INLINE string_t string_from_i64(int64_t x)
{
    const string_t sign = {x < 0, {x < 0 ? '-' : 0}};
    return string_concat(sign, string_from_u64(x < 0 ? 0 - (uint64_t)x : (uint64_t)x));
}

INLINE string_t string_from_f64(double x)
{
    char digits[32];
    const char *special = isnan(x) ? "NaN" : x > 0 ? "INF" : "-INF";
    const int count = isfinite(x) ? snprintf(digits, sizeof digits, "%.8g", x)
                                  : snprintf(digits, sizeof digits, "%s", special);
    char *point = strchr(digits, decimal_point());
    if (point) *point = '.';
    string_t text = {0, {0}};
    string_extend(&text, digits, 0, count);
    return text;
}

INLINE bool is_blank(int32_t byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

INLINE string_t string_trim(string_t text)
{
    ptrdiff_t start = 0, end = (ptrdiff_t)text.length;
    while (is_blank(string_byte(text, start))) start++;
    while (is_blank(string_byte(text, end - 1))) end--;
    return string_slice(text, start, end);
}

/* Takes decimal numbers, infinities and NaN, but not the other forms that strtod knows. */
INLINE bool read_number(string_t padded, double *value)
{
    const string_t text = string_trim(padded);
    char numeral[STRING_BYTES + 1] = {0}, *end;
    memcpy(numeral, text.bytes, text.length);
    if (text.length == 0 || strpbrk(numeral, "xX(,")) return false;
    char *point = strchr(numeral, '.');
    if (point) *point = decimal_point();
    *value = strtod(numeral, &end);
    return end == numeral + text.length;
}

INLINE bool string_is_number(string_t text)
{
    double value;
    return read_number(text, &value);
}

INLINE double string_to_f64(string_t text)
{
    double value;
    return read_number(text, &value) ? value : (double)NAN;
}

/* Truncated and saturated. Plain digits are read exactly, which a double cannot do. */
INLINE uint64_t read_magnitude(string_t padded, bool *negative)
{
    const string_t text = string_trim(padded);
    *negative = string_byte(text, 0) == '-';
    uint64_t whole = 0;
    for (uint32_t at = *negative || string_byte(text, 0) == '+'; at < text.length; at++) {
        const uint64_t digit = (uint64_t)(text.bytes[at] - '0');
        if (digit > 9) {
            const double real = fabs(string_to_f64(text));
            return real >= 0x1p64 ? UINT64_MAX : real >= 1 ? (uint64_t)real : 0;
        }
        whole = whole > (UINT64_MAX - digit) / 10 ? UINT64_MAX : 10 * whole + digit;
    }
    return whole;
}

INLINE uint64_t string_to_u64(string_t text)
{
    bool negative;
    const uint64_t magnitude = read_magnitude(text, &negative);
    return negative ? 0 : magnitude;
}

INLINE int64_t string_to_i64(string_t text)
{
    bool negative;
    const uint64_t magnitude = read_magnitude(text, &negative);
    if (magnitude > INT64_MAX) return negative ? INT64_MIN : INT64_MAX;
    return negative ? -(int64_t)magnitude : (int64_t)magnitude;
}
