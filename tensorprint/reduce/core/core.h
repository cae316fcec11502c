/* The types that the Python binding (module.c) shares with the loops (loops.h). */

#ifndef TENSORPRINT_CORE_H
#define TENSORPRINT_CORE_H

#include <float.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Verdicts must match NumPy's to the bit. A failed build is safe: the portable path takes over. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "The core needs IEEE arithmetic; do not build it with -ffast-math."
#endif
#if FLT_EVAL_METHOD == 2
#error "The core needs doubles that are rounded after each operation, which x87 does not give."
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_X86_VARIANTS 1
#endif

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define PREFETCH(address) ((void)(address))
#endif

/* native.py has the members of these three enums in the same order. */
typedef enum {
    FLOAT64, FLOAT32, FLOAT16, BFLOAT16, BYTE_TABLE,
    INT16, UINT16, INT32, UINT32, INT64, UINT64,
    ENCODING_COUNT
} Encoding;
typedef enum { RULE_SUM, RULE_MAX, RULE_ULPS, RULE_BITS } RuleKind;
typedef enum { NAN_EQUALS_NOTHING, NAN_EQUALS_NAN, EXPECTED_NAN_EQUALS_ANYTHING } NanPolicy;

/* What `compare` writes for each element. */
enum { CLOSE, MISMATCH, NONFINITE_MISMATCH };

/* UNDECIDED means that float64 cannot hold a value or a difference, so the exact path must run. */
typedef enum { NO, YES, UNDECIDED } Answer;

/* A contiguous array, which need not be aligned, and its number format. */
typedef struct {
    const unsigned char *data;
    size_t size, itemsize;
    int encoding;
    int mantissa_bits; /* negative for an integer type */
    int min_exponent;  /* of the smallest normal value */
    int has_sign_bit;  /* whether a code is a sign in its top bit, and a magnitude below that */
    double table[256]; /* for BYTE_TABLE, the value of each code */
} Operand;

typedef struct {
    int kind;
    double rtol, atol, max_ulps;
    int nan_policy;
} Rule;

/* A compensated sum: its value is `rounded + lost`. */
typedef struct {
    double rounded, lost;
} Sum;

/* figures.py describes the fields of these two structs. */
typedef struct {
    int64_t finite, zeros, nans, first_nonfinite;
    double low, high, pivot;
    Sum total, squares;
} ValueFigures;

typedef struct {
    int64_t finite, finite_mismatches, nonfinite_mismatches, first_nonfinite_mismatch, worst;
    bool worst_is_tied;
    double worst_excess, worst_error, max_abs_error, max_rel_error;
    uint64_t max_ulp_error;
    Sum actual_squares, expected_squares, error_squares, product;
} PairFigures;

typedef struct {
    ValueFigures actual, expected;
    PairFigures pair;
} Comparison;

/* The three operations, compiled for one instruction set. The caller zeroes the figures. */
typedef struct {
    const char *name;
    Answer (*all_close)(const Operand *actual, const Operand *expected, const Rule *rule);
    Answer (*compare)(const Operand *actual, const Operand *expected, const Rule *rule,
                      uint8_t *marks, Comparison *figures);
    Answer (*stats)(const Operand *values, ValueFigures *figures);
} Loops;

extern const Loops baseline_loops, avx2_loops, avx512_loops;

/* A matrix whose columns are contiguous. Its elements have 1, 2, 4 or 8 bytes. */
typedef struct {
    const unsigned char *data;
    size_t rows, columns, itemsize;
    ptrdiff_t column_stride; /* in bytes */
} Matrix;

/* Write the elements to `target` in row-major order. */
void transpose(const Matrix *matrix, unsigned char *target);

#endif
