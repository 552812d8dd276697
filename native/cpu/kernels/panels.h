/* Balanced panels, and the micro-kernel that multiplies them. See Arithmetic in plan.h.
 *
 * A line is a row of A or a column of B. Balancing divides each line by a scale of its own, so that all lines have
 * about the same norm. That allows two ways past the peak of float multiply-adds, which combine:
 *
 * - Lines are rounded to int16, two entries of K to a word (block floating point). By the Cauchy-Schwarz inequality,
 *   their norms keep every sum within int32.
 * - Winograd's fast inner product (1968) trades a multiplication for additions, which some cores do in other pipes:
 *
 *       a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
 *
 *   The last two terms each depend on one line, so their sum over K is a correction that is stored with it. Two words
 *   of every three are taken so, which gives the adders and the multipliers equal work. On integers that is exact. On
 *   floats it is accurate because the lines are balanced.
 *
 * Either way, the error is in proportion to the norms of a row and a column, and not to the terms of their sum. The two
 * differ much if tiny weights meet huge inputs, and the results are then far smaller than the norms. So the
 * micro-kernel looks at its results. Floats are multiplied again in the plain way. Rounded integers cannot be, and fail
 * the step.
 *
 * A panel starts with a vector of scales and one of corrections, with a lane for each line. In a panel of A, PANEL_MR
 * rows follow as [word / LANES][row][word % LANES]. In a panel of B, LANES columns follow as [word][column].
 * A line of zeros has a scale of zero, and one that is not finite a scale of NaN. */
#pragma once

enum { PANEL_MR = LANES == 16 ? 8 : 4, PANEL_NR = REGISTERS / 2 / PANEL_MR };
enum { PANEL_HEADER = PANEL_HEADER_VECTORS * LANES };
/* Each whole vector of K begins with so many pairs of words that take the fast inner product. */
enum { FAST_PAIRS = LANES / 3 };

/* The limits of a line in int16. The fast inner product adds two entries, and their sum must fit int16. The product of
 * two norms must fit int32, so a norm stays below the square root of 2^31, with a margin for what rounding adds and for
 * the 6.2% by which `line_scale` may be off. */
static const float MAX_PANEL_INTEGER = 16382, MAX_PANEL_NORM = 43000;

typedef uint16_t short_vec __attribute__((vector_size(4 * LANES)));
typedef uint64_t long_vec __attribute__((vector_size(4 * LANES)));

/* The words that hold `depth` entries of K, and those of them that lie in whole vectors. */
INLINE int64_t line_words(bool int16, int64_t depth) { return int16 ? (depth + 1) / 2 : depth; }
INLINE int64_t whole_vector_words(bool int16, int64_t depth) { return (int16 ? depth / 2 : depth) / LANES * LANES; }

/* Arithmetic on either kind of panel. With `int16`, a word holds two int16 and a sum is an int32. */
INLINE vec add_words(bool int16, vec a, vec b) {
    return in_register(int16 ? (vec)((short_vec)a + (short_vec)b) : a + b);
}
INLINE vec add_sums(bool int16, vec a, vec b) { return int16 ? (vec)((uvec)a + (uvec)b) : a + b; }
INLINE vec add_products(bool int16, vec sums, vec a, vec b) {
    return in_register(int16 ? (vec)dot_int16x2((ivec)sums, (ivec)a, (ivec)b) : mul_add(a, b, sums));
}

/* The largest absolute value of a line, and the sum of them all. Unlike squares, neither leaves the range of floats. */
typedef struct {
    vec peak, total;
} Magnitudes;

INLINE Magnitudes including(Magnitudes known, vec x) {
    return (Magnitudes){vec_max(known.peak, vec_abs(x)), known.total + vec_abs(x)};
}

/* The scale by which a line is divided. The geometric mean of the peak and the total bounds the line's norm. A float's
 * bits are nearly its logarithm, so the mean of the two floats' bits is within 6.2% of that geometric mean. Floats are
 * scaled by a power of two, which is exact. */
INLINE vec line_scale(bool int16, Magnitudes line) {
    enum { EXPONENT_BITS = 0x7F800000 };
    const uvec norm = ((uvec)line.peak + (uvec)line.total) >> 1;
    const vec scale = int16 ? vec_max(line.peak * (1 / MAX_PANEL_INTEGER), (vec)norm * (1 / MAX_PANEL_NORM))
                            : (vec)(norm & EXPONENT_BITS);
    /* The scale becomes NaN if the line is not finite, or so large that the scale's reciprocal might be denormal. */
    return scale + (line.total + line.total) * 0;
}

INLINE vec reciprocal_or_zero(vec scale) { return zero_unless(scale > 0, 1 / scale); }

/* Words whose halves are `low` and `high`, each times `factor` and rounded. */
INLINE vec round_to_int16x2(vec low, vec high, vec factor) {
    const vec rounder = splat(0x1.8p23f); /* adding this leaves the nearest whole number in the low bits */
    return (vec)(((uvec)mul_add(low, factor, rounder) & 0xFFFF) | (uvec)mul_add(high, factor, rounder) << 16);
}

/* Writes a panel's scales and its corrections, which are the negated sums of each line's `pair_products`. */
INLINE void store_header(bool int16, float *panel, vec scales, vec pair_products) {
    store(panel, scales);
    store(panel + LANES, int16 ? (vec) - (uvec)pair_products : -pair_products);
}

/* Scales the next word of LANES columns, whose entries are `stride` apart, and advances both pointers. */
INLINE vec move_column_word(bool int16, const float **from, int64_t stride, float **to, vec factor) {
    const vec word = int16 ? round_to_int16x2(load(*from), load(*from + stride), factor) : load(*from) * factor;
    store(*to, word);
    *from += int16 ? 2 * stride : stride, *to += LANES;
    return word;
}

/* One pass finds the scales, and a second one divides by them and sums the corrections. */
INLINE void balance_columns_as(bool int16, const float *from, int64_t stride, int64_t depth, float *panel) {
    Magnitudes parts[UNROLL_VECTORS] = {{{0}, {0}}};
    int64_t k = 0;
    for (; k + UNROLL_VECTORS <= depth; k += UNROLL_VECTORS)
        UNROLL for (int i = 0; i < UNROLL_VECTORS; i++) parts[i] = including(parts[i], load(from + (k + i) * stride));
    for (; k < depth; k++) parts[0] = including(parts[0], load(from + k * stride));
    UNROLL for (int i = 1; i < UNROLL_VECTORS; i++) parts[0] =
        (Magnitudes){vec_max(parts[0].peak, parts[i].peak), parts[0].total + parts[i].total};

    const vec scales = line_scale(int16, parts[0]), factor = reciprocal_or_zero(scales);
    vec products[FAST_PAIRS] = {{0}};
    float *to = panel + PANEL_HEADER;
    for (k = 0; k < whole_vector_words(int16, depth); k += LANES) {
        UNROLL for (int pair = 0; pair < FAST_PAIRS; pair++) {
            const vec first = move_column_word(int16, &from, stride, &to, factor);
            const vec second = move_column_word(int16, &from, stride, &to, factor);
            products[pair] = add_products(int16, products[pair], first, second);
        }
        UNROLL for (int i = 2 * FAST_PAIRS; i < LANES; i++) move_column_word(int16, &from, stride, &to, factor);
    }
    for (; k < (int16 ? depth / 2 : depth); k++) move_column_word(int16, &from, stride, &to, factor);
    if (int16 && depth % 2) store(to, round_to_int16x2(load(from), splat(0), factor));
    UNROLL for (int pair = 1; pair < FAST_PAIRS; pair++) products[0] = add_sums(int16, products[0], products[pair]);
    store_header(int16, panel, scales, products[0]);
}

/* Makes a panel of B from `depth` vectors that are `stride` words apart. They may be the panel's own. */
static void balance_columns(Arithmetic arithmetic, const float *from, int64_t stride, int64_t depth, float *panel) {
    if (arithmetic.panels == PANELS_INT16)
        balance_columns_as(true, from, stride, depth, panel);
    else
        balance_columns_as(false, from, stride, depth, panel);
}

typedef enum { REDUCE_MAX, REDUCE_FLOAT_SUM, REDUCE_INTEGER_SUM } LaneReduction;

/* A vector whose lane i has the maximum or the sum of the lanes of rows[i % PANEL_MR]. Overwrites `rows`. */
INLINE vec reduce_each_row(LaneReduction reduction, vec rows[PANEL_MR]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        const int count = PANEL_MR >> round;
        UNROLL for (int i = 0; 2 * i < count; i++) {
            vec even, odd;
            unzip(rows[2 * i], rows[count > 1 ? 2 * i + 1 : 0], &even, &odd);
            rows[i] =
                reduction == REDUCE_MAX ? vec_max(even, odd) : add_sums(reduction == REDUCE_INTEGER_SUM, even, odd);
        }
    }
    return rows[0];
}

/* Rows of floats. Each is a series of vectors that are `vector_stride` words apart. */
typedef struct {
    const float *start;
    int64_t count, depth, row_stride, vector_stride;
    int64_t ahead; /* the words to the rows that will be balanced next, which are requested meanwhile */
} FloatRows;

/* The scaled vector of words that starts at `from`, where a row has `left` more entries. */
INLINE vec row_words(bool int16, const float *from, int64_t vector_stride, int64_t left, vec factor) {
    if (!int16) return load_upto(from, left) * factor;
    vec even, odd;
    unzip(load_upto(from, left), load_upto(from + vector_stride, left - LANES), &even, &odd);
    return round_to_int16x2(even, odd, factor);
}

/* The same two passes as for columns. A row's entries lie across the lanes, so each pass ends in a reduction. */
INLINE void balance_rows_as(bool int16, FloatRows rows, float *panel) {
    const float *from[PANEL_MR];
    vec peaks[PANEL_MR], totals[PANEL_MR], products[PANEL_MR];
    UNROLL for (int i = 0; i < PANEL_MR; i++) {
        from[i] = rows.start + min_i64(i, rows.count - 1) * rows.row_stride;
        peaks[i] = totals[i] = products[i] = splat(0);
    }
    for (int64_t left = rows.depth, at = 0; left > 0; left -= LANES, at += rows.vector_stride)
        UNROLL for (int i = 0; i < PANEL_MR; i++) {
            const Magnitudes row = including((Magnitudes){peaks[i], totals[i]}, load_upto(from[i] + at, left));
            peaks[i] = row.peak, totals[i] = row.total;
        }
    const vec scales =
        line_scale(int16, (Magnitudes){reduce_each_row(REDUCE_MAX, peaks), reduce_each_row(REDUCE_FLOAT_SUM, totals)});
    float factors[LANES], *to = panel + PANEL_HEADER;
    store(factors, reciprocal_or_zero(scales));

    const int vectors = int16 ? 2 : 1; /* of floats, for one of words */
    int64_t left = rows.depth, at = 0;
    for (; left >= vectors * LANES; left -= vectors * LANES, at += vectors * rows.vector_stride)
        UNROLL for (int i = 0; i < PANEL_MR; i++, to += LANES) {
            const vec words = row_words(int16, from[i] + at, rows.vector_stride, vectors * LANES, splat(factors[i]));
            products[i] = add_products(int16, products[i], words, (vec)((long_vec)words >> 32)); /* in even lanes */
            store(to, words);
            UNROLL for (int v = 0; v < vectors; v++)
                __builtin_prefetch(from[i] + at + v * rows.vector_stride + rows.ahead, 0, 2);
        }
    if (left > 0)
        UNROLL for (int i = 0; i < PANEL_MR; i++)
            store(to + i * LANES, row_words(int16, from[i] + at, rows.vector_stride, left, splat(factors[i])));
    UNROLL for (int i = 0; i < PANEL_MR; i++) products[i] = zero_unless(first_lanes(2 * FAST_PAIRS), products[i]);
    store_header(int16, panel, scales, reduce_each_row(int16 ? REDUCE_INTEGER_SUM : REDUCE_FLOAT_SUM, products));
}

/* Makes a panel of A from the first PANEL_MR rows. If there are fewer, it repeats the last. The rows may be the panel's
 * own, and the missing ones are then arbitrary. */
static void balance_rows(Arithmetic arithmetic, FloatRows rows, float *panel) {
    if (arithmetic.panels == PANELS_INT16)
        balance_rows_as(true, rows, panel);
    else
        balance_rows_as(false, rows, panel);
}

/* A panel of A, and some panels of B that are `b_stride` words apart. */
typedef struct {
    const float *a, *b;
    int64_t b_stride, depth;
    bool fast_inner_product;
    /* Unless this is null, results in int16 vote here on whether they are precise. A must then be dense, as weights
     * are: two sparse lines often have a product of zero. */
    vec *votes;
} PanelProduct;

/* Cache lines that will soon be used. A product requests `rate` of them for each vector of its K. */
typedef struct {
    const float *const *next, *const *end;
    int64_t rate;
} PrefetchQueue;

/* Requests the next few cache lines of a queue or, without one, what follows in A, which may come from beyond L2. */
INLINE void prefetch_queued(PrefetchQueue *queue, const float *a) {
    enum { WORDS_AHEAD = 4 * PANEL_MR * LANES };
    if (!queue)
        UNROLL for (int word = 0; word < PANEL_MR * LANES; word += CACHE_LINE_WORDS)
            __builtin_prefetch(a + WORDS_AHEAD + word);
    for (int64_t i = 0; queue && i < queue->rate && queue->next != queue->end; i++)
        __builtin_prefetch(*queue->next++, 0, 2);
}

typedef vec PanelTile[PANEL_MR][PANEL_NR];

/* A rank-1 update with one word of the rows, at `a`, and one of the columns, at `b`. */
INLINE void add_word(bool int16, int nr, PanelTile sums, const float *a, const float *b, int64_t b_stride) {
    vec held[PANEL_NR];
    UNROLL for (int j = 0; j < nr; j++) held[j] = in_register(load(b + j * b_stride));
    UNROLL for (int i = 0; i < PANEL_MR; i++) {
        const vec x = in_register(splat(a[i * LANES]));
        UNROLL for (int j = 0; j < nr; j++) sums[i][j] = add_products(int16, sums[i][j], x, held[j]);
    }
}

/* The fast inner product of that word and the next, without its corrections. */
INLINE void add_word_pair(bool int16, int nr, PanelTile sums, const float *a, const float *b, int64_t b_stride) {
    vec b0[PANEL_NR], b1[PANEL_NR];
    UNROLL for (int j = 0; j < nr; j++) {
        b0[j] = in_register(load(b + j * b_stride));
        b1[j] = in_register(load(b + j * b_stride + LANES));
    }
    UNROLL for (int i = 0; i < PANEL_MR; i++) {
        const vec a0 = in_register(splat(a[i * LANES])), a1 = in_register(splat(a[i * LANES + 1]));
        UNROLL for (int j = 0; j < nr; j++) sums[i][j] =
            add_products(int16, sums[i][j], add_words(int16, a0, b1[j]), add_words(int16, a1, b0[j]));
    }
}

/* The K loop. It sets `sums` to the products of the lines as they are stored, without their scales. */
INLINE void sum_products(bool int16, int nr, PanelProduct product, PrefetchQueue *queue, PanelTile sums) {
    const int64_t b_stride = product.b_stride;
    if (product.fast_inner_product) {
        EACH(PANEL_MR, nr)
            sums[i][j] = add_sums(int16, splat(product.a[LANES + i]), load(product.b + j * b_stride + LANES));
    } else {
        EACH(PANEL_MR, nr) sums[i][j] = splat(0);
    }
    const float *a = product.a + PANEL_HEADER, *b = product.b + PANEL_HEADER;
    const int64_t fast_words = product.fast_inner_product ? whole_vector_words(int16, product.depth) : 0;
    for (int64_t left = fast_words; left > 0; left -= LANES, a += PANEL_MR * LANES, b += LANES * LANES) {
        prefetch_queued(queue, a);
        _Pragma("GCC unroll 1") for (int64_t pair = 0; pair < FAST_PAIRS; pair++) {
            const int64_t single = 2 * FAST_PAIRS + pair;
            add_word_pair(int16, nr, sums, a + 2 * pair, b + 2 * pair * LANES, b_stride);
            add_word(int16, nr, sums, a + single, b + single * LANES, b_stride);
        }
        UNROLL for (int word = 3 * FAST_PAIRS; word < LANES; word++)
            add_word(int16, nr, sums, a + word, b + word * LANES, b_stride);
    }
    for (int64_t left = line_words(int16, product.depth) - fast_words; left > 0; left -= LANES, a += PANEL_MR * LANES) {
        prefetch_queued(queue, a);
        for (const float *word = a, *end = a + min_i64(left, LANES); word != end; word++, b += LANES)
            add_word(int16, nr, sums, word, b, b_stride);
    }
    if (int16)
        EACH(PANEL_MR, nr) sums[i][j] = __builtin_convertvector((ivec)sums[i][j], vec);
}

/* The least unscaled results that are precise. The fast inner product on floats errs by about 2^-24, and rounding to
 * int16 by about 2^13.5. Typical results are several times these limits. */
static const float MIN_PRECISE_FLOAT = 0x1p-7f, MIN_PRECISE_INTEGER = 0x1p21f;

/* Whether each row and each column of a tile of floats has a precise result, or is a line of zeros. */
INLINE bool is_precise(int nr, PanelProduct product, PanelTile sums) {
    vec rows[PANEL_MR];
    ivec weak = {0};
    UNROLL for (int j = nr - 1; j >= 0; j--) {
        vec peaks = splat(0);
        UNROLL for (int i = 0; i < PANEL_MR; i++) peaks = vec_max(peaks, rows[i] = vec_abs(sums[i][j]));
        weak |= (peaks < MIN_PRECISE_FLOAT) & (load(product.b + j * product.b_stride) > 0);
    }
    weak |= (reduce_each_row(REDUCE_MAX, rows) < MIN_PRECISE_FLOAT) & (load(product.a) > 0);
    return sum_lanes(zero_unless(weak, splat(1))) == 0;
}

/* The precision of int16 results is judged by a vote, since a few small results are normal. In each tile, a column
 * whose first VOTING_ROWS results are all imprecise, which hardly happens by chance, adds VOTE_AGAINST to the shard's
 * total, and any other column adds 1. The shard fails the step if its total ends below MIN_VOTES. */
enum { VOTING_ROWS = 4, VOTE_AGAINST = -32, MIN_VOTES = 2 * VOTE_AGAINST };

/* The votes of a tile's first vector of columns. Lines of zeros have none. */
INLINE vec tile_votes(PanelProduct product, PanelTile sums) {
    vec peaks = splat(0);
    UNROLL for (int i = 0; i < VOTING_ROWS; i++) {
        if (!(product.a[i] > 0)) return splat(0);
        peaks = vec_max(peaks, vec_abs(sums[i][0]));
    }
    return zero_unless(load(product.b) > 0, vec_select(peaks < MIN_PRECISE_INTEGER, splat(VOTE_AGAINST), splat(1)));
}

/* At the end of a shard, fails the step if its tiles have voted against their precision. */
INLINE void count_votes(vec votes, const Context *context) {
    if (sum_lanes(votes) < MIN_VOTES) report_imprecise(context);
}

/* The micro-kernel. It sets `sums` to the product, in floats, for `nr` panels of B. `queue` may be null.
 * Returns whether it used the fast inner product. */
INLINE bool multiply_balanced(bool int16, int nr, PanelProduct product, PrefetchQueue *queue, PanelTile sums) {
    for (;; product.fast_inner_product = false) {
        sum_products(int16, nr, product, queue, sums);
        if (int16 || !product.fast_inner_product || is_precise(nr, product, sums)) break;
    }
    if (int16 && product.votes) *product.votes += tile_votes(product, sums);
    EACH(PANEL_MR, nr) sums[i][j] = sums[i][j] * load(product.b + j * product.b_stride) * splat(product.a[i]);
    return product.fast_inner_product;
}

/* Calls `tile` with whether the panels hold int16 and with their number, PANEL_NR or 1, as constants. */
#define FOR_PANELS(arithmetic, nr, tile, ...)                                                                          \
    ((arithmetic).panels == PANELS_INT16                                                                               \
         ? ((nr) > 1 ? tile(true, PANEL_NR, __VA_ARGS__) : tile(true, 1, __VA_ARGS__))                                 \
         : ((nr) > 1 ? tile(false, PANEL_NR, __VA_ARGS__) : tile(false, 1, __VA_ARGS__)))

/* The panels of B that the next tile takes, if so many are left. */
INLINE int next_tile_width(int64_t left) { return left >= PANEL_NR ? PANEL_NR : 1; }
