/* The micro-kernel behind every linear op, and the window ops, which walk the same lists. See GemmTask in plan.h. */
#pragma once

#include "kernels/quantize.h"

/* The tiles of one job that one part computes. */
typedef struct {
    const float *a, *b, *bias, *scale;
    float *c;
    const Line *rows, *rows_end, *columns, *columns_end;
    const Term *terms, *terms_end;
    const Product *call;
    Start start;
    bool clamps, backward; /* from the last tile of rows to the first */
} Span;

/* A tile needs a register for each sum, for its shorter side and for one more value (two with integers), and a
 * pointer for each line. */
#define FITS(m, n, integers) ((m) * (n) + ((m) < (n) ? (m) : (n)) + (integers) < REGISTERS && (m) + (n) <= 10)
#define EACH(m, n) UNROLL for (int i = 0; i < m; i++) UNROLL for (int j = 0; j < n; j++)

typedef vec Sums[MAX_TILE][MAX_TILE];

INLINE vec add_product(Form form, vec sum, vec row, vec column) {
    if (form == FORM_PAIRS) return in_register((vec)add_pairs((ivec)sum, (ivec)row, (ivec)column));
    if (form == FORM_QUADS) return in_register((vec)add_quads((ivec)sum, (ivec)column, (ivec)row));
    if (form == FORM_QUADS_TURNED) return in_register((vec)add_quads((ivec)sum, (ivec)row, (ivec)column));
    return mul_add(row, column, sum);
}

INLINE void accumulate(int m, int n, Form form, Sums sums, const Span *s, const Line *rows, const Line *columns) {
    const float *a[MAX_TILE], *b[MAX_TILE];
    UNROLL for (int i = 0; i < m; i++) a[i] = s->a + rows[i].from;
    UNROLL for (int j = 0; j < n; j++) b[j] = s->b + columns[j].from;
    for (const Term *term = s->terms, *end = s->terms_end; term != end; term++) {
        const ptrdiff_t at_a = term->a, at_b = term->b;
        vec held[MAX_TILE];
#define ROW(i) (form == FORM_DOT || form == FORM_LANEWISE ? load(a[i] + at_a) : splat(a[i][at_a]))
        if (m < n) {
            UNROLL for (int i = 0; i < m; i++) held[i] = in_register(ROW(i));
            UNROLL for (int j = 0; j < n; j++) {
                vec x = m > 1 ? in_register(load(b[j] + at_b)) : load(b[j] + at_b);
                UNROLL for (int i = 0; i < m; i++) sums[i][j] = add_product(form, sums[i][j], held[i], x);
            }
        } else {
            UNROLL for (int j = 0; j < n; j++) held[j] = in_register(load(b[j] + at_b));
            UNROLL for (int i = 0; i < m; i++) {
                vec x = n > 1 ? in_register(ROW(i)) : ROW(i);
                UNROLL for (int j = 0; j < n; j++) sums[i][j] = add_product(form, sums[i][j], x, held[j]);
            }
        }
#undef ROW
    }
}

/* The result's addresses are worked out where they are used; compilers would do it early, and then spill them. */
INLINE float *result_row(const Span *s, const Line *row) {
    float *start = s->c + *(const volatile int32_t *)&row->to;
    __asm__("" : "+r"(start));
    return start;
}

#define EACH_RESULT(m, n, statement)                                                                                   \
    UNROLL for (int i = 0; i < m; i++) {                                                                               \
        float *const start = result_row(s, rows + i);                                                                  \
        UNROLL for (int j = 0; j < n; j++) {                                                                           \
            float *const result = start + columns[j].to;                                                               \
            statement;                                                                                                 \
        }                                                                                                              \
    }

INLINE void store_tile(int m, int n, Sums sums, const Span *s, const Line *rows, const Line *columns) {
    if (s->clamps) {
        EACH(m, n) sums[i][j] = at_least(splat(s->call->low), sums[i][j]);
        if (s->call->high < INFINITY)
            EACH(m, n) sums[i][j] = at_most(splat(s->call->high), sums[i][j]);
    }
    EACH_RESULT(m, n, store(result, sums[i][j]))
}

INLINE void float_tile(int m, int n, Form form, const Span *s, const Line *rows, const Line *columns) {
    Sums sums;
    if (s->start == START_ROW_BIAS) {
        EACH(m, n) sums[i][j] = splat(s->bias[rows[i].bias]);
    } else if (s->start == START_COLUMN_BIAS) {
        EACH(m, n) sums[i][j] = load(s->bias + columns[j].bias);
    } else if (s->start == START_RESULT) {
        EACH_RESULT(m, n, sums[i][j] = load(result))
    } else {
        EACH(m, n) sums[i][j] = splat(0);
    }
    accumulate(m, n, form, sums, s, rows, columns);
    store_tile(m, n, sums, s, rows, columns);
}

INLINE void dot_tile(int m, int n, const Span *s, const Line *rows, const Line *columns) {
    Sums sums;
    EACH(m, n) sums[i][j] = splat(0);
    accumulate(m, n, FORM_DOT, sums, s, rows, columns);
    float results[MAX_TILE * MAX_TILE];
#define SUM(k) sums[least(k, m * n - 1) / n][least(k, m * n - 1) % n]
    UNROLL for (int k = 0; k < m * n; k += 4) {
        quad four = totals(SUM(k), SUM(k + 1), SUM(k + 2), SUM(k + 3));
        memcpy(results + k, &four, sizeof four);
    }
#undef SUM
    /* All loads come before the stores, since a repeated line names one cell twice. */
    if (s->start == START_RESULT) EACH_RESULT(m, n, results[i * n + j] += *result)
    for (int i = 0; i < m * n && s->start == START_ROW_BIAS; i++) results[i] += s->bias[rows[i / n].bias];
    for (int i = 0; i < m * n && s->clamps; i++)
        results[i] = at_most(splat(s->call->high), at_least(splat(s->call->low), splat(results[i])))[0];
    EACH_RESULT(m, n, *result = results[i * n + j])
}

INLINE void store_words(int m, int n, int packs, bool has_sign, Sums sums, const Span *s, const Line *rows,
                        const Line *columns) {
    const float inverse = s->call->inverse, low = s->call->low, high = s->call->high;
    EACH(m / packs, n) {
        ivec steps[4];
        UNROLL for (int k = 0; k < packs; k++) steps[k] =
            to_steps(sums[i * packs + k][j] * inverse, low, high, has_sign);
        store(result_row(s, rows + i * packs) + columns[j].to, pack(steps, packs, has_sign));
    }
}

INLINE void store_packed(int m, int n, int packs, Sums sums, const Span *s, const Line *rows, const Line *columns) {
    if (s->call->low < 0)
        store_words(m, n, packs, true, sums, s, rows, columns);
    else
        store_words(m, n, packs, false, sums, s, rows, columns);
}

/* Product and sum are rounded apart, so that the next layer's integers are the same on every back end. */
INLINE vec rescale(vec sum, vec scale, vec bias) {
    return in_register(__builtin_convertvector((ivec)sum, vec) * scale) + bias;
}

INLINE void integer_tile(int m, int n, Form form, const Span *s, const Line *rows, const Line *columns) {
    Sums sums;
    EACH(m, n) sums[i][j] = splat(0);
    accumulate(m, n, form, sums, s, rows, columns);
    if (form == FORM_QUADS_TURNED || (form == FORM_PAIRS && s->start == START_COLUMN_BIAS)) {
        EACH(m, n) sums[i][j] = rescale(sums[i][j], load(s->scale + columns[j].bias), load(s->bias + columns[j].bias));
    } else {
        EACH(m, n) sums[i][j] = rescale(sums[i][j], splat(s->scale[rows[i].bias]), splat(s->bias[rows[i].bias]));
        if (m % 2 == 0 && s->call->packs == 2) return store_packed(m, n, 2, sums, s, rows, columns);
        if (m % 4 == 0 && s->call->packs == 4) return store_packed(m, n, 4, sums, s, rows, columns);
    }
    store_tile(m, n, sums, s, rows, columns);
}

/* Columns are the outer loop, so that their values stay in cache while the rows pass. */
INLINE void tiles(int m, int n, Form form, const Span *span) {
    if (!FITS(m, n, form >= FORM_PAIRS) || (form >= FORM_QUADS && QUADS == QUADS_NEVER)) return;
    if (form == FORM_LANEWISE && n > 1) return;
    const Span s = *span;
    const Line *const first = s.backward ? s.rows_end - m : s.rows, *const last = s.backward ? s.rows : s.rows_end - m;
    for (const Line *columns = s.columns; columns != s.columns_end; columns += n) {
        for (const Line *rows = first;; rows += s.backward ? -m : m) {
            if (form == FORM_DOT)
                dot_tile(m, n, &s, rows, columns);
            else if (form < FORM_PAIRS)
                float_tile(m, n, form, &s, rows, columns);
            else
                integer_tile(m, n, form, &s, rows, columns);
            if (rows == last) break;
        }
    }
}

#define TILE_ROW(X, m) X(m, 1) X(m, 2) X(m, 3) X(m, 4) X(m, 5) X(m, 6) X(m, 7) X(m, 8)
#define EVERY_ROW(X, Y) X(Y, 1) X(Y, 2) X(Y, 3) X(Y, 4) X(Y, 5) X(Y, 6) X(Y, 7) X(Y, 8)
#define EVERY_FORM(X, m, n)                                                                                            \
    X(SCALED, m, n) X(DOT, m, n) X(LANEWISE, m, n) X(PAIRS, m, n) X(QUADS, m, n) X(QUADS_TURNED, m, n)
#define DEFINE_FORM(form, m, n)                                                                                        \
    static void tiles_##form##_##m##x##n(const Span *s) { tiles(m, n, FORM_##form, s); }
#define LIST_FORM(form, m, n) tiles_##form##_##m##x##n,
#define DEFINE_TILE(m, n) EVERY_FORM(DEFINE_FORM, m, n)
#define LIST_TILE(m, n) {EVERY_FORM(LIST_FORM, m, n)},
#define COUNT_FLOAT(m, n) +FITS(m, n, false)
#define COUNT_INTEGER(m, n) +FITS(m, n, true)
#define WIDEST(count, m) TILE_ROW(count, m),

EVERY_ROW(TILE_ROW, DEFINE_TILE)
static void (*const TILES[MAX_TILE * MAX_TILE][FORM_MAX])(const Span *) = {EVERY_ROW(TILE_ROW, LIST_TILE)};

INLINE vec window(Form form, const Span *s, const Line *row, const Line *column) {
    const bool searches = form == FORM_MAX || form == FORM_ARGMAX;
    vec result = splat(searches ? -INFINITY : 0), winner = splat(0);
    for (const Term *term = s->terms; term != s->terms_end; term++) {
        const vec x = load(s->b + column->from + term->b), tap = splat((float)(row->from + term->a));
        if (searches) {
            winner = choose(x > result, tap, winner);
            result = larger(result, x);
        } else {
            const vec taps = load(s->a + (form == FORM_PICK ? column->to : column->from + term->b));
            result += keep(taps == tap, x);
        }
    }
    return form == FORM_ARGMAX ? winner : result;
}

INLINE void windows_of(Form form, const Span *s) {
    for (const Line *column = s->columns; column != s->columns_end; column++)
        for (const Line *row = s->rows; row != s->rows_end; row++)
            store(s->c + row->to + column->to, window(form, s, row, column));
}

static void windows(const Span *span) {
    const Span s = *span;
    switch (s.call->form) {
    case FORM_MAX: windows_of(FORM_MAX, &s); break;
    case FORM_ARGMAX: windows_of(FORM_ARGMAX, &s); break;
    case FORM_PICK: windows_of(FORM_PICK, &s); break;
    default: windows_of(FORM_PLACE, &s);
    }
}

/* How many of a job's `count` units lie before a part's stretch. */
static int64_t before_part(const GemmTask *job, int64_t count, int part, int parts) {
    const double within = ((double)part / parts - job->band[0]) / ((double)job->band[1] - job->band[0]);
    return !part || within <= 0 ? 0 : part == parts || within >= 1 ? count : (int64_t)(within * (double)count + 0.5);
}

/* The last vector of a run may reach back over the one before it. Both store to the cells that they share, so a
 * boundary between two parts' tiles of columns moves on until it separates no such pair. */
static int64_t past_overlap(const GemmTask *job, const Line *columns, int64_t tile) {
    for (; tile > 0 && tile < job->column_tiles; tile++) {
        const Line *next = columns + tile * job->tile_columns;
        if (next->to < next[-1].to || next->to >= next[-1].to + LANES) break;
    }
    return tile;
}

static void run_jobs(Span s, int depth, bool resumes, const Context *at) {
    const Product *p = s.call;
    for (const GemmTask *job = p->jobs; job != p->jobs + p->job_count; job++) {
        Range rows = {0, job->row_tiles}, columns = {0, job->column_tiles},
              terms = {0, (int64_t)job->term_count * depth};
        const Line *row = (const Line *)(p->index + job->rows), *column = (const Line *)(p->index + job->columns);
        if (p->split != SPLIT_GROUPS && at->parts > 1) {
            Range *mine = p->split == SPLIT_ROWS ? &rows : p->split == SPLIT_COLUMNS ? &columns : &terms;
            *mine = (Range){before_part(job, mine->stop, at->part, at->parts),
                            before_part(job, mine->stop, at->part + 1, at->parts)};
            if (p->split == SPLIT_COLUMNS && p->form != FORM_DOT)
                columns = (Range){past_overlap(job, column, columns.start), past_overlap(job, column, columns.stop)};
            if (mine->start == mine->stop) continue;
            /* Prefetchers run on past a part's last row, and would take the lines that the next part is writing. */
            s.backward = p->split == SPLIT_ROWS && !at->part;
        }
        if (rows.start == rows.stop) continue;
        s.rows = row + rows.start * job->tile_rows;
        s.rows_end = row + rows.stop * job->tile_rows;
        s.columns = column + columns.start * job->tile_columns;
        s.columns_end = column + columns.stop * job->tile_columns;
        s.terms = (const Term *)(p->index + job->terms) + terms.start;
        s.terms_end = s.terms + (terms.stop - terms.start);
        s.start = resumes ? START_RESULT : job->start;
        if (s.start == START_RESULT_AFTER_FIRST_BLOCK) s.start = !at->round ? START_ZERO : START_RESULT;
        if (p->form >= FORM_MAX)
            windows(&s);
        else
            TILES[(job->tile_rows - 1) * MAX_TILE + job->tile_columns - 1][p->form](&s);
    }
}

static void product(const void *arguments, const Context *at) {
    const Product *p = arguments;
    const float *a = locate(&p->a, at), *b = locate(&p->b, at), *bias = locate(&p->bias, at);
    const float *scale = locate(&p->scale, at);
    float *c = locate(&p->c, at);
    const Range groups = p->split == SPLIT_GROUPS ? share(p->groups, at->part, at->parts) : (Range){0, p->groups};
    const int64_t depth = p->depth ? p->depth : ceil_div(at->samples, at->lanes);
    for (int64_t g = groups.start; g < groups.stop; g++) {
        for (int64_t pass = 0, left = depth; left > 0; pass++, left -= p->pass_depth) {
            Span s = {.a = a + g * p->a_group + pass * p->a_pass, .b = b + g * p->b_group + pass * p->b_pass};
            s.c = c + g * p->c_group, s.bias = bias + g * p->bias_group, s.scale = scale + g * p->bias_group;
            s.call = p, s.clamps = p->clamps && left <= p->pass_depth;
            run_jobs(s, (int)least(left, p->pass_depth), pass > 0, at);
        }
    }
}

static double burn(int64_t rounds) {
    enum { CHAINS = 12 };
    vec sums[CHAINS], factor = in_register(splat(0.5f));
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat((float)i);
    for (int64_t round = 0; round < rounds; round++)
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = in_register(mul_add(sums[i], factor, factor));
    UNROLL for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    return total(sums[0]) > 0 ? 2.0 * CHAINS * LANES * (double)rounds : 0;
}
