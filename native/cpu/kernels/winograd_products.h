/* The GEMMs of Winograd's algorithm, one for each point of a tile.
 *
 * For each point, a panel of A is packed as [K / LANES][MR][LANES], and a panel of B as [K][NR][LANES]. The panels of
 * successive points are one vector further apart than their size, so that a transform's stores spread over the cache's
 * sets. A last panel of A may have fewer rows, and the rest of it is never initialized.
 *
 * With balanced panels (panels.h), each panel has a header, and each vector of B is a panel of its own. A panel is
 * usually balanced in place just before its first product, which brings it to L1 anyway. Filters that are kept, and the
 * output gradients of a weight gradient, are balanced as soon as they are transformed, as int16 halves their size. */
#pragma once

#include "kernels/panels.h"
#include "kernels/winograd_tiles.h"

enum { PREFETCHES = 4 }; /* of two images, the filters and a clamp's input */

INLINE int64_t panel_stride(int64_t vectors) { return (vectors + 1) * LANES; }

/* The GEMMs of one register tile, for all points. */
typedef struct {
    const float *a, *b;         /* which are written only if they are still unbalanced */
    int64_t a_stride, b_stride; /* from one point to the next */
    int64_t a_block, depth;     /* the words of A for LANES entries of K, and the number of entries */
    int points;
    Arithmetic arithmetic;
    int64_t b_panel;                             /* the words from one balanced panel of B to the next */
    int64_t unbalanced_rows, unbalanced_vectors; /* of A and of B, if the product must first balance those in place */
    vec *votes;                                  /* as in PanelProduct */
    Prefetch prefetches[PREFETCHES];
} PointGemms;

/* The micro-kernel. It does nothing for a tile that does not fit the registers. */
INLINE void multiply_points(int mr, int nr, const PointGemms *gemms, vec (*products)[MAX_TILE_POINTS]) {
    if (mr * nr + nr >= REGISTERS) return;
    for (int point = 0; point < gemms->points; point++) {
        for (int i = 0; i < PREFETCHES; i++) prefetch_part(gemms->prefetches + i, point, gemms->points);
        const float *a = gemms->a + point * gemms->a_stride, *b = gemms->b + point * gemms->b_stride;
        vec sums[WINOGRAD_MAX_MR][WINOGRAD_MAX_NR];
        EACH(mr, nr) sums[i][j] = splat(0);
        for (int64_t left = gemms->depth; left > 0; left -= LANES, a += gemms->a_block) {
            const float *ahead = a + 2 * gemms->a_block;
            for (const float *lane = a, *end = a + min_i64(left, LANES); lane != end; lane++, b += nr * LANES) {
                vec held[WINOGRAD_MAX_NR];
                __builtin_prefetch(ahead), ahead += mr;
                UNROLL for (int j = 0; j < nr; j++) held[j] = in_register(load(b + j * LANES));
                UNROLL for (int i = 0; i < mr; i++) {
                    const vec x = nr > 1 ? in_register(splat(lane[i * LANES])) : splat(lane[i * LANES]);
                    UNROLL for (int j = 0; j < nr; j++) sums[i][j] = mul_add(x, held[j], sums[i][j]);
                }
            }
        }
        EACH(mr, nr) products[i * nr + j][point] = sums[i][j];
    }
}

#define EVERY_POINT_NR(X, mr) X(mr, 1) X(mr, 2) X(mr, 3) X(mr, 4)
#define EVERY_POINT_MR(X, Y) X(Y, 2) X(Y, 4) X(Y, 6) X(Y, 8) X(Y, 10) X(Y, 12)
#define DEFINE_POINT_TILE(mr, nr)                                                                                      \
    static void multiply_points_##mr##x##nr(const PointGemms *gemms, vec(*products)[MAX_TILE_POINTS]) {                \
        multiply_points(mr, nr, gemms, products);                                                                      \
    }
#define LIST_POINT_TILE(mr, nr) multiply_points_##mr##x##nr,

EVERY_POINT_MR(EVERY_POINT_NR, DEFINE_POINT_TILE)

INLINE void store_balanced_tile(bool int16, int nr, PanelProduct product, vec *to, int64_t row_stride) {
    PanelTile sums;
    multiply_balanced(int16, nr, product, NULL, sums);
    UNROLL for (int i = 0; i < PANEL_MR; i++, to += row_stride) {
        __asm__("" : "+r"(to)); /* or the addresses are worked out before the K loop, and spilled */
        UNROLL for (int j = 0; j < nr; j++) to[j * MAX_TILE_POINTS] = sums[i][j];
    }
}

/* Balances the rows that a transform has left at `from`, in the layout of a panel of floats. */
INLINE void balance_transformed_rows(const PointGemms *gemms, int64_t rows, const float *from, float *panel) {
    balance_rows(gemms->arithmetic, (FloatRows){from + PANEL_HEADER, rows, gemms->depth, LANES, gemms->a_block, 0},
                 panel);
}

/* Balances in place those panels of one point that are not yet balanced. */
static void balance_point(const PointGemms *gemms, int point) {
    float *a = (float *)gemms->a + point * gemms->a_stride, *b = (float *)gemms->b + point * gemms->b_stride;
    if (gemms->unbalanced_rows) balance_transformed_rows(gemms, gemms->unbalanced_rows, a, a);
    for (int64_t j = 0; j < gemms->unbalanced_vectors; j++, b += gemms->b_panel)
        balance_columns(gemms->arithmetic, b + PANEL_HEADER, LANES, gemms->depth, b);
}

static void multiply_balanced_points(int64_t vectors, const PointGemms *gemms, vec (*products)[MAX_TILE_POINTS]) {
    for (int point = 0; point < gemms->points; point++) {
        for (int i = 0; i < PREFETCHES; i++) prefetch_part(gemms->prefetches + i, point, gemms->points);
        balance_point(gemms, point);
        for (int64_t j = 0, nr; j < vectors; j += nr) {
            const float *a = gemms->a + point * gemms->a_stride, *b = gemms->b + point * gemms->b_stride;
            const PanelProduct product = {
                a,           b + j * gemms->b_panel, gemms->b_panel, gemms->depth, gemms->arithmetic.fast_inner_product,
                gemms->votes};
            nr = next_tile_width(vectors - j);
            FOR_PANELS(gemms->arithmetic, nr, store_balanced_tile, product, products[j] + point,
                       vectors * MAX_TILE_POINTS);
        }
    }
}

/* The products of `rows` rows of A and `nr` vectors of B, at all points. The rows are rounded up to a register tile. */
static void multiply_panels(int64_t rows, int64_t nr, const PointGemms *gemms, vec (*products)[MAX_TILE_POINTS]) {
    if (gemms->arithmetic.panels) return multiply_balanced_points(nr, gemms, products);
    static void (*const tiles[])(const PointGemms *,
                                 vec(*)[MAX_TILE_POINTS]) = {EVERY_POINT_MR(EVERY_POINT_NR, LIST_POINT_TILE)};
    tiles[(rows - 1) / 2 * WINOGRAD_MAX_NR + nr - 1](gemms, products);
}
