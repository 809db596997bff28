#ifndef $NAME_STRING_BYTES
typedef struct $name_string {
    uint32_t length;
    char bytes[STRING_BYTES];
} $name_string;
#endif
typedef $name_string string_t;

INLINE uint32_t string_length(string_t text)
{
    return text.length;
}

INLINE int32_t string_byte(string_t text, ptrdiff_t at)
{
    return at >= 0 && at < (ptrdiff_t)text.length ? (unsigned char)text.bytes[at] : -1;
}

INLINE bool string_equal(string_t a, string_t b)
{
    bool same = a.length == b.length;
    for (uint32_t i = 0; same && i < a.length; i++) same = a.bytes[i] == b.bytes[i];
    return same;
}

/* Adds as many of the bytes from start up to end as there is room for. */
INLINE void string_extend(string_t *text, const char *bytes, ptrdiff_t start, ptrdiff_t end)
{
    while (start < end && text->length < STRING_BYTES) text->bytes[text->length++] = bytes[start++];
}

INLINE string_t string_slice(string_t text, ptrdiff_t start, ptrdiff_t end)
{
    string_t part = {0, {0}};
    const ptrdiff_t length = (ptrdiff_t)text.length;
    string_extend(&part, text.bytes, start < 0 ? 0 : start, end < length ? end : length);
    return part;
}

INLINE string_t string_concat(string_t a, string_t b)
{
    string_extend(&a, b.bytes, 0, (ptrdiff_t)b.length);
    return a;
}

INLINE bool string_is_before(string_t a, string_t b)
{
    ptrdiff_t at = 0;
    while (at < (ptrdiff_t)a.length && string_byte(a, at) == string_byte(b, at)) at++;
    return string_byte(a, at) < string_byte(b, at);
}

/* A byte that is no UTF-8 stands for 0xDC00 plus itself, which is no character. */
INLINE int32_t string_character(string_t text, ptrdiff_t at)
{
    const int32_t lead = string_byte(text, at);
    if (lead < 0x80) return lead < 0 ? 0 : lead;
    const int following = 1 + (lead >= 0xE0) + (lead >= 0xF0);
    bool valid = lead >= 0xC2 && lead <= 0xF4;
    int32_t code = lead & (0x3F >> following);
    for (int i = 1; i <= following; i++) {
        const int32_t next = string_byte(text, at + i);
        valid = valid && next >= 0x80 && next < 0xC0;
        code = code << 6 | (next & 0x3F);
    }
    const bool shortest = following == 1 || code >= (following == 2 ? 0x800 : 0x10000);
    const bool exists = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    return valid && shortest && exists ? code : 0xDC00 + lead;
}

INLINE string_t string_append(string_t text, int32_t code)
{
    const bool single = code < 0x80 || (code >= 0xDC80 && code <= 0xDCFF);
    const int following = single ? 0 : 1 + (code >= 0x800) + (code >= 0x10000);
    unsigned char bytes[4];
    for (int i = following; i > 0; i--, code >>= 6) bytes[i] = (unsigned char)(0x80 | (code & 0x3F));
    bytes[0] = (unsigned char)(single ? code : code | 0xFF80 >> following);
    string_extend(&text, (const char *)bytes, 0, following + 1);
    return text;
}
