/* The arithmetic of the core. One file for each instruction set includes it, after defining
 * TARGET, LOOPS and LOOPS_NAME.
 *
 * An array is worked on in runs. Each run is decoded to doubles, and then goes through a few short
 * loops that compilers vectorise. They will not vectorise the maximum of doubles without
 * fast-math, so maxima are taken of the doubles' bits. "omp simd" lets them reorder a sum.
 * portable.py does the same operations in the same precision.
 */

#define FUNCTION static inline TARGET
#include "decode.h"

/* Three buffers of this many doubles stay within the level 1 cache. */
#define RUN 512
#define ALIGNED _Alignas(64) /* A vector that crosses a cache line takes two loads. */
/* `all_close` is limited by memory. With short runs, it computes while a few lines are fetched. */
#define SHORT_RUN 128
#define PREFETCH_DISTANCE 1024 /* elements */

FUNCTION size_t run_length(size_t start, size_t size, size_t limit) {
    return size - start < limit ? size - start : limit;
}

FUNCTION bool is_finite(double value) { return fabs(value) < INFINITY; }

FUNCTION int64_t larger(int64_t left, int64_t right) { return left > right ? left : right; }

FUNCTION int64_t smaller(int64_t left, int64_t right) { return left < right ? left : right; }

/* Return -1 for a negative number, and otherwise 0. Signs are random, so a branch would be slow. */
FUNCTION int64_t sign_mask(int64_t number) { return -(int64_t)(number < 0); }

/* Turn a double's bits into an integer that sorts as the double does, or turn that back.
 * A NaN sorts beyond the infinity of its sign. */
FUNCTION int64_t toggle_sort_key(int64_t bits) { return bits ^ (sign_mask(bits) & INT64_MAX); }

/* Knuth's two-sum, which keeps the rounding error of the addition. */
FUNCTION void add_to(Sum *sum, double term) {
    double rounded = sum->rounded + term;
    double added = rounded - sum->rounded;
    sum->lost += (sum->rounded - (rounded - added)) + (term - added);
    sum->rounded = rounded;
}

/* ---- The figures of one array ---- */

/* Add at least one value to the figures. Return false, and add none, unless all are finite. */
FUNCTION bool add_if_finite(const double *values, size_t count, ValueFigures *figures) {
    int64_t low_key = INT64_MAX, high_key = INT64_MIN, zeros = 0;
    double total = 0, squares = 0, pivot = figures->pivot;
#pragma omp simd reduction(+ : total, squares, zeros) reduction(min : low_key) reduction(max : high_key)
    for (size_t i = 0; i < count; i++) {
        int64_t key = toggle_sort_key(bits_of(values[i]));
        double shifted = values[i] - pivot;
        low_key = smaller(low_key, key);
        high_key = larger(high_key, key);
        zeros += values[i] == 0;
        total += shifted;
        squares += shifted * shifted;
    }
    double low = double_from_bits(toggle_sort_key(low_key));
    double high = double_from_bits(toggle_sort_key(high_key));
    if (!is_finite(low) || !is_finite(high)) return false;

    if (figures->finite == 0 || low < figures->low) figures->low = low;
    if (figures->finite == 0 || high > figures->high) figures->high = high;
    figures->finite += (int64_t)count;
    figures->zeros += zeros;
    add_to(&figures->total, total);
    add_to(&figures->squares, squares);
    return true;
}

/* Add the run that begins at offset `start` to the figures. Return whether it is all finite. */
FUNCTION bool add_values(const double *values, size_t start, size_t count, ValueFigures *figures) {
    if (add_if_finite(values, count, figures)) return true;

    bool is_first_nonfinite_run = figures->finite == (int64_t)start;
    if (is_first_nonfinite_run) {
        size_t first = 0;
        while (is_finite(values[first])) first++;
        figures->first_nonfinite = (int64_t)(start + first);
    }
    ALIGNED double finite_values[RUN];
    size_t finite = 0;
    int64_t nans = 0;
    for (size_t i = 0; i < count; i++) nans += values[i] != values[i];
    for (size_t i = 0; i < count; i++) {
        finite_values[finite] = values[i];
        finite += is_finite(values[i]);
    }
    figures->nans += nans;
    if (finite > 0) add_if_finite(finite_values, finite, figures);
    return false;
}

FUNCTION Answer stats(const Operand *operand, ValueFigures *figures) {
    ALIGNED double values[RUN];
    for (size_t start = 0; start < operand->size; start += RUN) {
        size_t count = run_length(start, operand->size, RUN);
        if (!decode(operand, start, count, values)) return UNDECIDED;
        prefetch(operand, start + PREFETCH_DISTANCE, count);
        add_values(values, start, count, figures);
    }
    return YES;
}

/* ---- The distance between two floats, in units in the last place (ulps) ---- */

/* The constants that round a double to a narrower format, and number that format's values. */
typedef struct {
    int64_t dropped_bits, bias, below_half, tie_mask;
    double smallest_normal, subnormal_rounder;
} UlpScale;

FUNCTION UlpScale ulp_scale_of(const Operand *operand) {
    UlpScale scale = {0};
    if (operand->mantissa_bits < 0 || operand->mantissa_bits == 52) return scale;
    scale.dropped_bits = 52 - operand->mantissa_bits;
    scale.bias = (int64_t)(1022 + operand->min_exponent) << 52;
    scale.below_half = ((int64_t)1 << (scale.dropped_bits - 1)) - 1;
    scale.tie_mask = 1;
    scale.smallest_normal = ldexp(1, operand->min_exponent);
    /* The last bit of this double is worth one subnormal step, so adding it rounds to steps. */
    scale.subnormal_rounder = ldexp(1, operand->min_exponent + (int)scale.dropped_bits);
    return scale;
}

/* Return how many values of the format lie from zero to the nearest to `value`, with its sign. */
FUNCTION int64_t rank_of(double value, UlpScale scale) {
    double size = fabs(value);
    uint64_t normal = (uint64_t)(bits_of(size) - scale.bias);
    uint64_t is_odd = (normal >> scale.dropped_bits) & (uint64_t)scale.tie_mask;
    normal = (normal + (uint64_t)scale.below_half + is_odd) >> scale.dropped_bits;
    int64_t subnormal = bits_of(size + scale.subnormal_rounder) - bits_of(scale.subnormal_rounder);
    int64_t rank = size < scale.smallest_normal ? subnormal : (int64_t)normal;
    int64_t sign = sign_mask(bits_of(value));
    return (rank ^ sign) - sign;
}

FUNCTION uint64_t ulp_distance(double actual, double expected, UlpScale scale) {
    int64_t left = rank_of(actual, scale), right = rank_of(expected, scale);
    return (uint64_t)larger(left, right) - (uint64_t)smaller(left, right);
}

FUNCTION uint64_t max_ulp_distance(const double *actual, const double *expected, size_t count,
                                   UlpScale scale) {
    uint64_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t distance = ulp_distance(actual[i], expected[i], scale);
        largest = distance > largest ? distance : largest;
    }
    return largest;
}

/* For finite values of one format, the magnitude of a code is its rank already. Working in the
 * codes' own width is several times faster. */
#define RETURN_MAX_CODE_DISTANCE(type)                                              \
    {                                                                               \
        const type below_sign = (type)-1 >> 1;                                      \
        type largest = 0;                                                           \
        for (size_t i = start; i < start + count; i++) {                            \
            type a, e;                                                              \
            memcpy(&a, actual->data + i * sizeof a, sizeof a);                      \
            memcpy(&e, expected->data + i * sizeof e, sizeof e);                    \
            type left = a & below_sign, right = e & below_sign;                     \
            type gap = (left > right ? left : right) - (left < right ? left : right); \
            type distance = (type)(a ^ e) > below_sign ? (type)(left + right) : gap; \
            largest = distance > largest ? distance : largest;                      \
        }                                                                           \
        return largest;                                                             \
    }

FUNCTION uint64_t max_code_distance(const Operand *actual, const Operand *expected, size_t start,
                                    size_t count) {
    switch (actual->itemsize) {
    case 1: RETURN_MAX_CODE_DISTANCE(uint8_t)
    case 2: RETURN_MAX_CODE_DISTANCE(uint16_t)
    case 4: RETURN_MAX_CODE_DISTANCE(uint32_t)
    default: RETURN_MAX_CODE_DISTANCE(uint64_t)
    }
}

/* ---- The rules ---- */

/* A run of both arrays. `excess` is how far each pair is beyond what the rule allows: it is
 * positive for a mismatch, and infinite or NaN where the difference is not finite. */
typedef struct {
    size_t start, count;
    ALIGNED double actual[RUN], expected[RUN], excess[RUN];
} Run;

FUNCTION bool load_run(Run *run, const Operand *actual, const Operand *expected, size_t start,
                       size_t count) {
    run->start = start;
    run->count = count;
    bool is_exact = decode(actual, start, count, run->actual);
    prefetch(actual, start + PREFETCH_DISTANCE, count);
    is_exact &= decode(expected, start, count, run->expected);
    prefetch(expected, start + PREFETCH_DISTANCE, count);
    return is_exact;
}

FUNCTION void test_tolerance(Run *run, const Rule *rule) {
    double rtol = rule->rtol;
    double added = rule->kind == RULE_SUM ? rule->atol : 0;
    double least = rule->kind == RULE_MAX ? rule->atol : 0;
    for (size_t i = 0, count = run->count; i < count; i++) {
        double allowed = fabs(run->expected[i]) * rtol + added;
        allowed = allowed > least ? allowed : least;
        run->excess[i] = fabs(run->actual[i] - run->expected[i]) - allowed;
    }
}

FUNCTION void test_ulps(Run *run, const Rule *rule, const Operand *actual) {
    UlpScale scale = ulp_scale_of(actual);
    bool is_integer = actual->mantissa_bits < 0;
    double max_ulps = rule->max_ulps;
    for (size_t i = 0, count = run->count; i < count; i++) {
        double error = fabs(run->actual[i] - run->expected[i]);
        double ulps = is_integer ? ceil(error)
                                 : (double)ulp_distance(run->actual[i], run->expected[i], scale);
        run->excess[i] = is_finite(error) ? ulps - max_ulps : error;
    }
}

FUNCTION void mark_unequal_items(Run *run, const Operand *actual, const Operand *expected,
                                 size_t itemsize) {
    const unsigned char *left = actual->data + run->start * itemsize;
    const unsigned char *right = expected->data + run->start * itemsize;
    for (size_t i = 0, count = run->count; i < count; i++)
        run->excess[i] = memcmp(left + i * itemsize, right + i * itemsize, itemsize) != 0;
}

FUNCTION void test_bits(Run *run, const Operand *actual, const Operand *expected) {
    /* With a constant size, memcmp becomes one comparison. */
    switch (actual->itemsize) {
    case 1: mark_unequal_items(run, actual, expected, 1); break;
    case 2: mark_unequal_items(run, actual, expected, 2); break;
    case 4: mark_unequal_items(run, actual, expected, 4); break;
    default: mark_unequal_items(run, actual, expected, 8);
    }
}

/* Fill in the run's excess. */
FUNCTION void apply_rule(Run *run, const Rule *rule, const Operand *actual,
                         const Operand *expected) {
    switch (rule->kind) {
    case RULE_ULPS: test_ulps(run, rule, actual); break;
    case RULE_BITS: test_bits(run, actual, expected); break;
    default: test_tolerance(run, rule);
    }
}

typedef struct {
    int64_t pairs, mismatches;
} NonfiniteCounts;

/* Test each pair that has a NaN or an infinity, and then replace it by two zeros, so that the
 * loops that follow see only finite values. Every mark of the run is overwritten. */
FUNCTION NonfiniteCounts remove_nonfinite(Run *run, const Rule *rule, uint8_t *restrict marks) {
    int64_t by_bits = rule->kind == RULE_BITS;
    int64_t accepts_nan = rule->nan_policy != NAN_EQUALS_NOTHING;
    int64_t accepts_anything = rule->nan_policy == EXPECTED_NAN_EQUALS_ANYTHING;
    int64_t pairs = 0, mismatches = 0;
    for (size_t i = 0, count = run->count; i < count; i++) {
        double a = run->actual[i], e = run->expected[i], excess = run->excess[i];
        /* & and | do not branch, as && and || would. */
        int64_t is_nonfinite = !(is_finite(a) & is_finite(e));
        int64_t is_equal = (a == e) | (accepts_nan & (e != e) & (accepts_anything | (a != a)));
        int64_t is_mismatch = is_nonfinite & ((by_bits & (excess > 0)) | ~(by_bits | is_equal));
        pairs += is_nonfinite;
        mismatches += is_mismatch;
        marks[i] = (uint8_t)(is_mismatch * NONFINITE_MISMATCH);
        run->actual[i] = is_nonfinite ? 0 : a;
        run->expected[i] = is_nonfinite ? 0 : e;
        run->excess[i] = is_nonfinite ? 0 : excess;
    }
    return (NonfiniteCounts){pairs, mismatches};
}

/* ---- Whether all pairs are close ---- */

FUNCTION bool has_no_excess(const Run *run) {
    int64_t close = 0;
    for (size_t i = 0, count = run->count; i < count; i++) close += run->excess[i] <= 0;
    return close == (int64_t)run->count;
}

FUNCTION bool has_overflow(const Run *run) {
    for (size_t i = 0; i < run->count; i++)
        if (!is_finite(run->actual[i] - run->expected[i])) return true;
    return false;
}

FUNCTION bool have_same_format(const Operand *left, const Operand *right) {
    if (left->encoding != right->encoding) return false;
    return left->encoding != BYTE_TABLE || !memcmp(left->table, right->table, sizeof left->table);
}

FUNCTION bool have_same_bytes(const Operand *left, const Operand *right, size_t start,
                              size_t count) {
    size_t offset = start * left->itemsize;
    return !memcmp(left->data + offset, right->data + offset, count * left->itemsize);
}

/* Return true if an array surely passes against itself, which only a NaN could prevent. */
FUNCTION bool equals_itself(const Operand *operand, const Rule *rule) {
    if (rule->kind == RULE_BITS || rule->nan_policy != NAN_EQUALS_NOTHING) return true;
    if (operand->encoding != BYTE_TABLE) return operand->mantissa_bits < 0;
    for (int code = 0; code < 256; code++)
        if (isnan(operand->table[code]) && memchr(operand->data, code, operand->size)) return false;
    return true;
}

FUNCTION Answer all_close(const Operand *actual, const Operand *expected, const Rule *rule) {
    bool skips_same_bytes = have_same_format(actual, expected) && equals_itself(expected, rule);
    Run run;
    uint8_t marks[RUN];
    for (size_t start = 0; start < actual->size; start += SHORT_RUN) {
        size_t count = run_length(start, actual->size, SHORT_RUN);
        if (skips_same_bytes && have_same_bytes(actual, expected, start, count)) continue;
        if (!load_run(&run, actual, expected, start, count)) return UNDECIDED;
        apply_rule(&run, rule, actual, expected);
        if (has_no_excess(&run)) continue;
        if (remove_nonfinite(&run, rule, marks).mismatches > 0) return NO;
        if (!has_no_excess(&run)) return has_overflow(&run) ? UNDECIDED : NO;
    }
    return YES;
}

/* ---- The figures of a difference ---- */

/* Add the errors and the sums of a finite run to the figures. Return its largest excess, or 0. */
FUNCTION double add_errors(const Run *run, PairFigures *figures) {
    int64_t max_abs = bits_of(figures->max_abs_error), max_rel = bits_of(figures->max_rel_error);
    int64_t max_excess = 0;
    double actual_squares = 0, expected_squares = 0, error_squares = 0, product = 0;
    size_t count = run->count;
#pragma omp simd reduction(+ : actual_squares, expected_squares, error_squares, product) \
    reduction(max : max_abs, max_rel, max_excess)
    for (size_t i = 0; i < count; i++) {
        double a = run->actual[i], e = run->expected[i];
        double error = fabs(a - e);
        double relative = error / fabs(e);
        max_abs = larger(max_abs, bits_of(error));
        max_rel = larger(max_rel, bits_of(error > 0 ? relative : 0));
        max_excess = larger(max_excess, bits_of(run->excess[i]));
        actual_squares += a * a;
        expected_squares += e * e;
        error_squares += error * error;
        product += a * e;
    }
    figures->max_abs_error = double_from_bits(max_abs);
    figures->max_rel_error = double_from_bits(max_rel);
    add_to(&figures->actual_squares, actual_squares);
    add_to(&figures->expected_squares, expected_squares);
    add_to(&figures->error_squares, error_squares);
    add_to(&figures->product, product);
    return double_from_bits(max_excess);
}

/* Mark the finite mismatches of a run, and return how many there are. */
FUNCTION int64_t mark_mismatches(const Run *run, uint8_t *restrict marks) {
    int64_t mismatches = 0;
    for (size_t i = 0, count = run->count; i < count; i++) {
        int64_t is_mismatch = run->excess[i] > 0;
        marks[i] |= (uint8_t)(is_mismatch * MISMATCH);
        mismatches += is_mismatch;
    }
    return mismatches;
}

/* The worst mismatch has the largest excess, then the largest error, and then comes first.
 * `excess` is the largest of this run, and is no less than that of the worst so far. */
FUNCTION void update_worst(const Run *run, double excess, PairFigures *figures) {
    int64_t max_error = 0;
    for (size_t i = 0, count = run->count; i < count; i++) {
        double error = fabs(run->actual[i] - run->expected[i]);
        max_error = larger(max_error, bits_of(run->excess[i] == excess ? error : 0));
    }
    double error = double_from_bits(max_error);
    if (excess == figures->worst_excess && error <= figures->worst_error) {
        figures->worst_is_tied |= error == figures->worst_error;
        return;
    }
    size_t ties = 0;
    for (size_t i = 0; i < run->count; i++) {
        if (run->excess[i] != excess || fabs(run->actual[i] - run->expected[i]) != error) continue;
        if (ties++ == 0) figures->worst = (int64_t)(run->start + i);
    }
    figures->worst_is_tied = ties > 1;
    figures->worst_excess = excess;
    figures->worst_error = error;
}

FUNCTION void add_nonfinite_pairs(Run *run, const Rule *rule, uint8_t *marks,
                                  PairFigures *figures) {
    NonfiniteCounts counts = remove_nonfinite(run, rule, marks);
    if (counts.mismatches > 0 && figures->nonfinite_mismatches == 0) {
        const uint8_t *first = memchr(marks, NONFINITE_MISMATCH, run->count);
        figures->first_nonfinite_mismatch = (int64_t)run->start + (first - marks);
    }
    figures->nonfinite_mismatches += counts.mismatches;
    figures->finite -= counts.pairs;
}

FUNCTION Answer compare(const Operand *actual, const Operand *expected, const Rule *rule,
                        uint8_t *marks, Comparison *figures) {
    UlpScale scale = ulp_scale_of(actual);
    bool has_comparable_codes = actual->has_sign_bit && have_same_format(actual, expected);
    PairFigures *pair = &figures->pair;
    Run run;
    for (size_t start = 0; start < actual->size; start += RUN) {
        size_t count = run_length(start, actual->size, RUN);
        if (!load_run(&run, actual, expected, start, count)) return UNDECIDED;
        bool are_finite = add_values(run.actual, start, run.count, &figures->actual);
        are_finite &= add_values(run.expected, start, run.count, &figures->expected);
        pair->finite += (int64_t)run.count;

        apply_rule(&run, rule, actual, expected);
        if (are_finite) memset(marks + start, CLOSE, run.count);
        else add_nonfinite_pairs(&run, rule, marks + start, pair);

        uint64_t ulps = 0;
        if (are_finite && has_comparable_codes)
            ulps = max_code_distance(actual, expected, start, run.count);
        else if (actual->mantissa_bits >= 0)
            ulps = max_ulp_distance(run.actual, run.expected, run.count, scale);
        if (ulps > pair->max_ulp_error) pair->max_ulp_error = ulps;

        double excess = add_errors(&run, pair);
        if (!is_finite(pair->max_abs_error)) return UNDECIDED;
        if (excess > 0) pair->finite_mismatches += mark_mismatches(&run, marks + start);
        if (excess > 0 && excess >= pair->worst_excess) update_worst(&run, excess, pair);
    }
    return YES;
}

const Loops LOOPS = {LOOPS_NAME, all_close, compare, stats};
