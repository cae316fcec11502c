/* Reading a run of stored elements as doubles. The includer defines FUNCTION. */

#include <math.h>
#include <string.h>

#include "core.h"

/* A double holds every integer up to 2^53, so it holds the difference of two below 2^52. */
#define LARGEST_EXACT_INTEGER 0x1p52

FUNCTION int64_t bits_of(double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

FUNCTION double double_from_bits(int64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

FUNCTION float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A bfloat16 is the upper half of a float32. */
FUNCTION float from_bfloat16(uint16_t code) { return float_from_bits((uint32_t)code << 16); }

FUNCTION float from_float16(uint16_t code) {
    int32_t magnitude = code & 0x7FFF;
    /* Move the exponent's bias from 15 to 127. An exponent of all ones must stay all ones. */
    int32_t bias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
    float normal = float_from_bits((uint32_t)((magnitude << 13) + (bias << 23)));
    float subnormal = (float)magnitude * 0x1p-24f;
    float size = magnitude < 0x0400 ? subnormal : normal;
    return code & 0x8000 ? -size : size;
}

FUNCTION bool are_exact_integers(const double *values, size_t count) {
    int64_t too_large = 0;
    for (size_t i = 0; i < count; i++) too_large |= fabs(values[i]) >= LARGEST_EXACT_INTEGER;
    return !too_large;
}

/* The data may be unaligned, so each element is copied. Compilers turn that into a plain load. */
#define DECODE_EACH(type, expression)                      \
    for (size_t i = 0; i < count; i++) {                   \
        type code;                                         \
        memcpy(&code, data + i * sizeof code, sizeof code); \
        values[i] = (double)(expression);                  \
    }

/* Write `count` elements from `start` on to `values`. Return false if they are not exact. */
FUNCTION bool decode(const Operand *operand, size_t start, size_t count, double *restrict values) {
    const unsigned char *data = operand->data + start * operand->itemsize;
    switch (operand->encoding) {
    case FLOAT64: DECODE_EACH(double, code) return true;
    case FLOAT32: DECODE_EACH(float, code) return true;
    case FLOAT16: DECODE_EACH(uint16_t, from_float16(code)) return true;
    case BFLOAT16: DECODE_EACH(uint16_t, from_bfloat16(code)) return true;
    case BYTE_TABLE: DECODE_EACH(uint8_t, operand->table[code]) return true;
    case INT16: DECODE_EACH(int16_t, code) return true;
    case UINT16: DECODE_EACH(uint16_t, code) return true;
    case INT32: DECODE_EACH(int32_t, code) return true;
    case UINT32: DECODE_EACH(uint32_t, code) return true;
    case INT64: DECODE_EACH(int64_t, code) return are_exact_integers(values, count);
    case UINT64: DECODE_EACH(uint64_t, code) return are_exact_integers(values, count);
    default: return false;
    }
}

/* Ask for the bytes of a later run, so that they arrive while this run is worked on. */
FUNCTION void prefetch(const Operand *operand, size_t start, size_t count) {
    size_t end = start + count < operand->size ? start + count : operand->size;
    for (size_t byte = start * operand->itemsize; byte < end * operand->itemsize; byte += 64)
        PREFETCH(operand->data + byte);
}
