/* A GEMM on strided matrices, for kernels that multiply between other work and learn the sizes only as they run. */
#pragma once

/* A matrix of scalars or of vectors, with the distances in words to the next row and to the next column. */
typedef struct {
    float *data;
    ptrdiff_t row, column;
} Matrix;

static const Matrix ZERO_MATRIX = {NULL, 0, 0};

enum { GEMM_MR = REGISTERS >= 32 ? 6 : 3, GEMM_NR = 4 };

INLINE Matrix scalar_rows(float *data, ptrdiff_t stride) { return (Matrix){data, stride, 1}; }
INLINE Matrix scalar_columns(float *data, ptrdiff_t stride) { return (Matrix){data, 1, stride}; }
INLINE Matrix vector_rows(float *data, ptrdiff_t stride) { return (Matrix){data, stride, LANES}; }
INLINE float *element(Matrix m, int64_t row, int64_t column) { return m.data + row * m.row + column * m.column; }

/* Memory that the caller will soon use. A GEMM requests a cache line of it in each K step, which costs nothing. */
typedef struct {
    const float *next, *end;
} Upcoming;

/* c = start + a * b, where `a` holds scalars and the others hold vectors. `start` may be `c` or ZERO_MATRIX, and with a
 * row stride of 0 it is a bias. */
typedef struct {
    Matrix c, start, a, b;
    int64_t rows, vectors, depth; /* M, N and K */
    Upcoming upcoming;
} Gemm;

/* Computes `count` register tiles below each other, from `row` and `column` on. */
INLINE void strided_tiles(int mr, int nr, Gemm *gemm, int64_t row, int64_t column, int64_t count) {
    if (mr > GEMM_MR) return;
    for (; count > 0; count--, row += mr) {
        Accumulators sums;
        if (gemm->start.data) {
            const Matrix start = {element(gemm->start, row, column), gemm->start.row, gemm->start.column};
            EACH(mr, nr) sums[i][j] = load(element(start, i, j));
        } else {
            EACH(mr, nr) sums[i][j] = splat(0);
        }
        const Matrix a = gemm->a, b = gemm->b;
        const float *scalars = element(a, row, 0), *vectors = element(b, 0, column);
        const ptrdiff_t line_step = gemm->upcoming.next < gemm->upcoming.end ? CACHE_LINE_WORDS : 0;
        const float *line = line_step ? gemm->upcoming.next : scalars;
        gemm->upcoming.next += line_step * gemm->depth;
        for (int64_t k = gemm->depth; k > 0; k--, scalars += a.column, vectors += b.row, line += line_step) {
            __builtin_prefetch(line, 0, 2);
            __asm__("" : "+r"(scalars), "+r"(vectors)); /* or each row gets a pointer of its own to advance */
            vec held[MAX_TILE];
            if (mr < nr) {
                UNROLL for (int i = 0; i < mr; i++) held[i] = in_register(splat(scalars[i * a.row]));
                UNROLL for (int j = 0; j < nr; j++) {
                    const vec x = in_register(load(vectors + j * b.column));
                    UNROLL for (int i = 0; i < mr; i++) sums[i][j] = mul_add(held[i], x, sums[i][j]);
                }
            } else {
                UNROLL for (int j = 0; j < nr; j++) held[j] = in_register(load(vectors + j * b.column));
                UNROLL for (int i = 0; i < mr; i++) {
                    const vec x = in_register(splat(scalars[i * a.row]));
                    UNROLL for (int j = 0; j < nr; j++) sums[i][j] = mul_add(x, held[j], sums[i][j]);
                }
            }
        }
        __asm__("" : "+r"(gemm)); /* or the addresses in C are worked out before the K loop, and spilled */
        const Matrix c = {element(gemm->c, row, column), gemm->c.row, gemm->c.column};
        EACH(mr, nr) store(element(c, i, j), sums[i][j]);
    }
}

#define EVERY_STRIDED_NR(X, mr) X(mr, 1) X(mr, 2) X(mr, 3) X(mr, 4)
#define EVERY_STRIDED_MR(X, Y) X(Y, 1) X(Y, 2) X(Y, 3) X(Y, 4) X(Y, 5) X(Y, 6)
#define DEFINE_STRIDED(mr, nr)                                                                                         \
    static void strided_tiles_##mr##x##nr(Gemm *gemm, int64_t row, int64_t column, int64_t count) {                    \
        strided_tiles(mr, nr, gemm, row, column, count);                                                               \
    }
#define LIST_STRIDED(mr, nr) strided_tiles_##mr##x##nr,

EVERY_STRIDED_MR(EVERY_STRIDED_NR, DEFINE_STRIDED)
static void (*const STRIDED_TILES[])(Gemm *, int64_t, int64_t,
                                     int64_t) = {EVERY_STRIDED_MR(EVERY_STRIDED_NR, LIST_STRIDED)};

/* Computes a whole GEMM. Tiles differ by at most one row, and the last two panels share what is left, so that no tile
 * is needlessly small. */
static void run_gemm(Gemm *gemm) {
    if (!gemm->rows) return;
    const int tiles = (int)ceil_div(gemm->rows, GEMM_MR), mr = (int)gemm->rows / tiles;
    const int taller = (int)gemm->rows - mr * tiles;
    for (int64_t column = 0, nr; column < gemm->vectors; column += nr) {
        const int64_t left = gemm->vectors - column;
        nr = left <= GEMM_NR ? left : min_i64(GEMM_NR, ceil_div(left, 2));
        if (taller) STRIDED_TILES[mr * GEMM_NR + nr - 1](gemm, 0, column, taller);
        STRIDED_TILES[(mr - 1) * GEMM_NR + nr - 1](gemm, taller * (mr + 1), column, tiles - taller);
    }
}

/* c = start + a * b for `rows` rows of `columns` words. The rows of c and b must be padded to whole vectors. What the
 * padding holds affects only the padding. */
INLINE void multiply(Matrix c, Matrix start, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth) {
    run_gemm(&(Gemm){c, start, a, b, rows, ceil_div(columns, LANES), depth, {c.data, c.data}});
}
