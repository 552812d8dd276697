/* Fused Winograd convolution and its weight gradient. See WinogradArgs in plan.h.
 *
 * Both are one GEMM for each of the n x n points, between transforms. Only a small group of tile vectors is transformed
 * at a time, and each register tile is transformed back as soon as it has all its points, so nothing transformed but
 * the filters ever leaves L2.
 *
 *                    M, broadcast       N, vectors         K
 *     convolution    output channels    tile vectors       input channels
 *     gradient       input channels     output channels    tile vectors times their lanes
 *
 * For each point, a panel of A is packed as [K / LANES][MR][LANES], and a panel of B as [K][NR][LANES]. The panels of
 * successive points are one vector further apart than their size, so that a transform's stores spread over the cache's
 * sets. A last panel of A may have fewer rows, and the rest of it is never initialized.
 *
 * With balanced panels (panels.h), each panel has a header, and each vector of B is a panel of its own. They are
 * balanced on their way to L1 for their first product, in place, unless they must be made smaller for L2 or memory. */
#pragma once

#include "kernels/panels.h"
#include "kernels/winograd_tiles.h"

enum { SQUARE_VECTORS = MAX_POINTS * MAX_POINTS };
enum { PREFETCHES = 4 };     /* of two images, the filters and a clamp's input */
enum { CHANNELS_AHEAD = 2 }; /* of the one that is being transformed, another is requested */

INLINE int64_t panel_stride(int64_t vectors) { return (vectors + 1) * LANES; }

/* What the kernels keep in the thread's scratch space. */
typedef struct {
    vec products[WINOGRAD_MAX_MR * WINOGRAD_MAX_NR][SQUARE_VECTORS]; /* [MR][NR][point] */
    TileVector inputs[WINOGRAD_MAX_GROUP], outputs[WINOGRAD_MAX_GROUP], upcoming[WINOGRAD_MAX_GROUP];
    TileLines input_lines, output_lines, upcoming_lines, filter_lines;
} WinogradScratch;

_Static_assert(sizeof(WinogradScratch) <= SCRATCH_BYTES, "the scratch space is too small");

/* The GEMMs of one register tile, for all points. */
typedef struct {
    const float *a, *b;         /* which are written only if they are still unbalanced */
    int64_t a_stride, b_stride; /* from one point to the next */
    int64_t a_block, depth;     /* the words of A for LANES entries of K, and the number of entries */
    int points;
    Arithmetic arithmetic;
    int64_t b_panel;                             /* the words from one balanced panel of B to the next */
    int64_t unbalanced_rows, unbalanced_vectors; /* of A and of B, if the product must first balance those in place */
    Prefetch prefetches[PREFETCHES];
} PointGemms;

/* The micro-kernel. It does nothing for a tile that does not fit the registers. */
INLINE void multiply_points(int mr, int nr, const PointGemms *gemms, vec (*products)[SQUARE_VECTORS]) {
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
    static void multiply_points_##mr##x##nr(const PointGemms *gemms, vec(*products)[SQUARE_VECTORS]) {                 \
        multiply_points(mr, nr, gemms, products);                                                                      \
    }
#define LIST_POINT_TILE(mr, nr) multiply_points_##mr##x##nr,

EVERY_POINT_MR(EVERY_POINT_NR, DEFINE_POINT_TILE)

INLINE void store_balanced_tile(bool int16, int nr, PanelProduct product, vec *to, int64_t row_stride) {
    PanelTile sums;
    multiply_balanced(int16, nr, product, NULL, sums);
    UNROLL for (int i = 0; i < PANEL_MR; i++, to += row_stride) {
        __asm__("" : "+r"(to)); /* or the addresses are worked out before the K loop, and spilled */
        UNROLL for (int j = 0; j < nr; j++) to[j * SQUARE_VECTORS] = sums[i][j];
    }
}

/* Balances the rows that a transform has left at `from`, in the layout of a panel of floats. */
INLINE void balance_transformed_rows(const PointGemms *gemms, int64_t rows, const float *from, float *panel) {
    balance_rows(gemms->arithmetic, (FloatRows){from + PANEL_HEADER, rows, gemms->depth, LANES, gemms->a_block, 0},
                 panel);
}

static void balance_point(const PointGemms *gemms, int point) {
    float *a = (float *)gemms->a + point * gemms->a_stride, *b = (float *)gemms->b + point * gemms->b_stride;
    if (gemms->unbalanced_rows) balance_transformed_rows(gemms, gemms->unbalanced_rows, a, a);
    for (int64_t j = 0; j < gemms->unbalanced_vectors; j++, b += gemms->b_panel)
        balance_columns(gemms->arithmetic, b + PANEL_HEADER, LANES, gemms->depth, b);
}

static void multiply_balanced_points(int64_t vectors, const PointGemms *gemms, vec (*products)[SQUARE_VECTORS]) {
    for (int point = 0; point < gemms->points; point++) {
        for (int i = 0; i < PREFETCHES; i++) prefetch_part(gemms->prefetches + i, point, gemms->points);
        balance_point(gemms, point);
        for (int64_t j = 0, nr; j < vectors; j += nr) {
            const float *a = gemms->a + point * gemms->a_stride, *b = gemms->b + point * gemms->b_stride;
            const PanelProduct product = {a, b + j * gemms->b_panel, gemms->b_panel, gemms->depth,
                                          gemms->arithmetic.fast_inner_product};
            nr = next_tile_width(vectors - j);
            FOR_PANELS(gemms->arithmetic, nr, store_balanced_tile, product, products[j] + point,
                       vectors * SQUARE_VECTORS);
        }
    }
}

/* Multiplies `rows` rows of A, and perhaps some more of its panel. */
static void multiply_panels(int64_t rows, int64_t nr, const PointGemms *gemms, WinogradScratch *scratch) {
    if (gemms->arithmetic.panels) return multiply_balanced_points(nr, gemms, scratch->products);
    static void (*const tiles[])(const PointGemms *,
                                 vec(*)[SQUARE_VECTORS]) = {EVERY_POINT_MR(EVERY_POINT_NR, LIST_POINT_TILE)};
    tiles[(rows - 1) / 2 * WINOGRAD_MAX_NR + nr - 1](gemms, scratch->products);
}

/* Where the transforms of successive channels or lanes go, in a panel. */
typedef struct {
    float *start;
    int64_t stride, point_stride;
} PanelSlots;

INLINE int header_vectors(const WinogradArgs *args) { return args->arithmetic.panels ? PANEL_HEADER_VECTORS : 0; }

/* The slots of vector j of the `nr` in a panel of B. */
INLINE PanelSlots slots_of_b(const PointGemms *gemms, float *panel, int64_t j, int64_t nr) {
    return gemms->arithmetic.panels ? (PanelSlots){panel + j * gemms->b_panel + PANEL_HEADER, LANES, gemms->b_stride}
                                    : (PanelSlots){panel + j * LANES, nr * LANES, gemms->b_stride};
}

/* Computes B' d B for a tile vector d in each of some input channels. */
INLINE void transform_inputs(int m, int r, bool strips, const WinogradArgs *args, const float *input, Range channels,
                             const Activation *activation, const TileVector *where, PanelSlots to) {
    const int n = m + r - 1;
    const TileVector tiles = *where; /* a local copy, which stores cannot alias */
    input += channels.start * args->input.channel_stride;
    for (int64_t c = channels.start; c < channels.stop;
         c++, input += args->input.channel_stride, to.start += to.stride) {
        const Normalizer by = activation ? activation_of(activation, c) : (Normalizer){0};
        Square rows;
        UNROLL for (int i = 0; i < n; i++) {
            vec row[MAX_POINTS];
            load_tile_row(m, n, strips, input, &tiles, i, activation ? &by : NULL, row);
            if (!strips) prefetch_tile_row(n, input + CHANNELS_AHEAD * args->input.channel_stride, &tiles, i);
            apply_matrix(MATRIX_B_TRANSPOSED, n, n, row, rows[i]);
        }
        store_points(MATRIX_B_TRANSPOSED, n, n, rows, to.start, to.point_stride);
    }
}

/* The biases and slopes of the output channels from `first` on or, `across_lanes`, of such channel blocks. */
typedef struct {
    const float *bias, *slopes;
    int64_t first;
    bool across_lanes;
} ChannelVectors;

INLINE vec channel_vector(ChannelVectors vectors, const float *values, int64_t c) {
    return vectors.across_lanes ? load(values + (vectors.first + c) * LANES) : splat(values[vectors.first + c]);
}

/* Computes A' p A for the products p of a tile vector in each of some output channels, and stores it with its
 * epilogue. The products of successive channels are `nr` squares apart. */
INLINE void transform_outputs(int m, int r, bool strips, const WinogradArgs *args, float *output, int64_t channels,
                              const TileVector *where, const vec *products, int64_t nr, ChannelVectors vectors) {
    const int n = m + r - 1;
    const TileVector tiles = *where;
    const vec low = splat(args->low), high = splat(args->high);
    const AccumulatorInit init = args->init;
    for (int64_t c = 0; c < channels; c++, output += args->output.channel_stride) {
        const vec offset = init == INIT_M_BIAS ? channel_vector(vectors, vectors.bias, c) : splat(0);
        const vec slope = vectors.slopes ? channel_vector(vectors, vectors.slopes, c) : splat(1);
        Square columns;
        load_points(MATRIX_A_TRANSPOSED, n, m, products + c * nr * SQUARE_VECTORS, columns);
        UNROLL for (int i = 0; i < m; i++) {
            vec row[MAX_OUTPUTS];
            apply_to_column(MATRIX_A_TRANSPOSED, n, m, columns, n, i, row);
            UNROLL for (int j = 0; j < m; j++) row[j] += offset;
            store_tile_row(m, strips, output, &tiles, i, row, init == INIT_RESULT, vectors.slopes ? &slope : NULL, low,
                           high);
        }
    }
}

/* The same for tiles of samples that then go through the gradient of a clamp. */
INLINE void transform_through_clamp(int m, int r, const WinogradArgs *args, float *output, Range channels,
                                    const TileVector *where, const vec *products, int64_t nr,
                                    const ClampGradient *clamp, const Context *context) {
    const int n = m + r - 1;
    const TileVector tiles = *where;
    const vec low = closed_in_empty_lanes(clamp->activation.low, tiles.patches->offset % context->lanes, context);
    const bool adds = args->init == INIT_RESULT;
    for (int64_t c = channels.start; c < channels.stop; c++, products += nr * SQUARE_VECTORS) {
        Square columns;
        load_points(MATRIX_A_TRANSPOSED, n, m, products, columns);
        Normalizer by = activation_of(&clamp->activation, c);
        by.low = low;
        GradientSums sums = {{0}, {0}};
        float *channel = output + c * args->output.channel_stride;
        const float *x = clamp->x + c * clamp->stride;
        UNROLL for (int i = 0; i < m; i++) {
            vec row[MAX_OUTPUTS];
            apply_to_column(MATRIX_A_TRANSPOSED, n, m, columns, n, i, row);
            store_through_clamp(m, channel, x, &tiles, i, row, adds, by, &sums);
        }
        const vec4 both = sum_lanes4(sums.plain, sums.centred, sums.plain, sums.centred);
        if (clamp->sums) clamp->sums[c] += both[0];
        if (clamp->centred_sums) clamp->centred_sums[c] += both[1];
    }
}

/* Computes A dy A' for each lane of a tile vector dy, with up to LANES output channels across the lanes instead.
 * The transposition comes first, while there are fewer values. `cells` is space for m * m * LANES vectors. */
INLINE void transform_output_gradients(int m, int r, bool strips, const WinogradArgs *args, const float *output,
                                       Range channels, const Activation *activation, const TileVector *where,
                                       PanelSlots to, vec *cells) {
    const int n = m + r - 1;
    const TileVector tiles = *where;
    for (int c = 0; c < LANES; c++) {
        const int64_t number = min_i64(channels.start + c, channels.stop - 1);
        const float *channel = output + number * args->output.channel_stride;
        const Normalizer by = activation_of(activation, number);
        UNROLL for (int i = 0; i < m; i++) {
            vec row[MAX_OUTPUTS];
            if (!strips && activation->norm.mean)
                load_tile_row(m, m, false, channel, &tiles, i, &by, row);
            else
                load_tile_row(m, m, strips, channel, &tiles, i, NULL, row);
            UNROLL for (int j = 0; j < m; j++) cells[(i * m + j) * LANES + c] = row[j];
        }
    }
    transpose_squares(cells, m * m);
    for (int lane = 0; lane < LANES; lane++) {
        Square rows;
        UNROLL for (int i = 0; i < m; i++) {
            vec row[MAX_OUTPUTS];
            UNROLL for (int j = 0; j < m; j++) row[j] = cells[(i * m + j) * LANES + lane];
            apply_matrix(MATRIX_A, n, m, row, rows[i]);
        }
        store_points(MATRIX_A, n, m, rows, to.start + lane * to.stride, to.point_stride);
    }
}

INLINE bool has_tap(const WinogradFilters *filters, int i, int j) { return i < filters->rows && j < filters->columns; }

INLINE int tap_at(const WinogradFilters *filters, int i, int j) {
    return filters->first_tap + i * filters->row_step + j * filters->column_step;
}

/* Computes G g G' for the filters g of one output channel and up to LANES input channels, which go across the lanes. */
INLINE void transform_filters(int m, int r, const WinogradFilters *filters, const float *from, int64_t channels,
                              float *to, int64_t point_stride) {
    const int n = m + r - 1;
    vec taps[WINOGRAD_MAX_FILTER_TAPS];
    for (int tap = 0; tap < filters->taps && !filters->packed; tap += LANES) {
        const uint32_t present = (1u << min_i64(filters->taps - tap, LANES)) - 1;
        for (int c = 0; c < LANES; c++)
            taps[tap + c] = load_lanes(from + min_i64(c, channels - 1) * filters->input_stride + tap, present);
        transpose_squares(taps + tap, 1);
    }
    if (!filters->packed) from = (const float *)taps;
    Square rows;
    UNROLL for (int i = 0; i < r; i++) {
        vec row[MAX_TAPS];
        UNROLL for (int j = 0; j < r; j++) row[j] =
            has_tap(filters, i, j) ? load(from + tap_at(filters, i, j) * LANES) : splat(0);
        apply_matrix(MATRIX_G, n, r, row, rows[i]);
    }
    store_points(MATRIX_G, n, r, rows, to, point_stride);
}

/* Adds G' p G to the gradients of the filters of some input channels. The products p are `nr` squares apart. */
INLINE void transform_filter_gradients(int m, int r, const WinogradFilters *where, float *to, int64_t channels,
                                       const vec *products, int64_t nr) {
    const int n = m + r - 1;
    const WinogradFilters filters = *where;
    for (int64_t c = 0; c < channels; c++, to += filters.input_stride) {
        Square columns;
        load_points(MATRIX_G_TRANSPOSED, n, r, products + c * nr * SQUARE_VECTORS, columns);
        UNROLL for (int i = 0; i < r; i++) {
            vec row[MAX_TAPS];
            apply_to_column(MATRIX_G_TRANSPOSED, n, r, columns, n, i, row);
            UNROLL for (int j = 0; j < r; j++) {
                if (!has_tap(&filters, i, j)) continue;
                float *tap = to + tap_at(&filters, i, j) * LANES;
                store(tap, load(tap) + row[j]);
            }
        }
    }
}

/* Each calls a transform with the call's m and r as constants, and the second also with whether tiles are strips. */
#define FOR_FORM(args, transform, ...)                                                                                 \
    ((args)->form == WINOGRAD_F4_3   ? transform(4, 3, __VA_ARGS__)                                                    \
     : (args)->form == WINOGRAD_F4_2 ? transform(4, 2, __VA_ARGS__)                                                    \
     : (args)->form == WINOGRAD_F2_5 ? transform(2, 5, __VA_ARGS__)                                                    \
                                     : transform(2, 3, __VA_ARGS__))
#define FOR_LAYOUT(args, strips, transform, ...)                                                                       \
    ((strips) ? FOR_FORM(args, transform, true, args, __VA_ARGS__)                                                     \
              : FOR_FORM(args, transform, false, args, __VA_ARGS__))

/* The width of an output tile, which is m, and of an input tile, which is n. */
INLINE int output_size(const WinogradArgs *args) {
    return args->form == WINOGRAD_F2_3 || args->form == WINOGRAD_F2_5 ? 2 : 4;
}
INLINE int input_size(const WinogradArgs *args) {
    return args->form == WINOGRAD_F2_3 ? 4 : args->form == WINOGRAD_F4_2 ? 5 : 6;
}

/* All kernels use this, so it is compiled once. */
static __attribute__((noinline)) void pack_inputs(const WinogradArgs *args, const Context *context, Range channels,
                                                  const TileVector *tiles, PanelSlots to) {
    const float *input = address_of(&args->input.ref, context);
    if (!address_of(&args->input.activation.norm.mean, context))
        return FOR_LAYOUT(args, tiles->strips, transform_inputs, input, channels, NULL, tiles, to);
    const Activation activation = resolve_activation(&args->input.activation, context);
    FOR_FORM(args, transform_inputs, false, args, input, channels, &activation, tiles, to);
}

/* This shard's tile vectors, and its panels of A, which together have so many rows. */
typedef struct {
    Range tiles, panels;
} WinogradShard;

static WinogradShard winograd_shard(const WinogradArgs *args, int64_t rows, const Context *context) {
    WinogradShard shard = {{0, args->tile_vectors}, {0, ceil_div(rows, args->mr)}};
    if (args->split_tiles)
        shard.tiles = shard_words(args->tile_vectors, args->split_tiles, context);
    else
        shard.panels = shard_range(shard.panels.stop, context->shard, context->shards);
    return shard;
}

/* Up to `size` items from `start` on, which end by `stop`. */
INLINE Range up_to(int64_t start, int64_t size, int64_t stop) { return (Range){start, min_i64(start + size, stop)}; }

/* The tile vectors from `start` on that are located and prefetched together. They may lie in the next shard, which is
 * likely to follow on the same thread. */
INLINE Range group_at(const WinogradArgs *args, int64_t start) { return up_to(start, args->group, args->tile_vectors); }

/* A panel's share of so many channels, if a shard's panels take turns to prefetch them. */
INLINE Range share_of(int64_t channels, int64_t panel, Range panels) {
    return shard_range(channels, (int)(panel - panels.start), (int)(panels.stop - panels.start));
}

/* The words from one point's panel of filters to the next. */
INLINE int64_t filter_panel_stride(const WinogradArgs *args, bool int16) {
    return panel_stride(ceil_div(line_words(int16, args->input.channels), LANES) * args->mr + header_vectors(args));
}

/* The sizes of a convolution's GEMMs. Filters that are balanced in place keep the room that they took as floats. */
static PointGemms convolution_gemms(const WinogradArgs *args) {
    const int64_t inputs = args->input.channels;
    return (PointGemms){.a_stride =
                            filter_panel_stride(args, args->arithmetic.panels == PANELS_INT16 && !args->fuses_filters),
                        .a_block = args->mr * LANES,
                        .depth = inputs,
                        .points = input_size(args) * input_size(args),
                        .arithmetic = args->arithmetic,
                        .b_panel = (inputs + PANEL_HEADER_VECTORS) * LANES};
}

/* Transforms the filters of some output channels into a panel of A for each point, which is not yet balanced. */
static __attribute__((noinline)) void pack_filters(const WinogradArgs *args, const float *from, Range rows, float *to) {
    const WinogradFilters filters = args->filters;
    const int64_t inputs = args->input.channels, stride = filter_panel_stride(args, false);
    to += header_vectors(args) * LANES;
    for (int64_t c = 0; c < inputs; c += LANES)
        for (int64_t row = rows.start; row < rows.stop; row++)
            FOR_FORM(args, transform_filters, &filters, from + row * filters.output_stride + c * filters.input_stride,
                     inputs - c, to + c * args->mr + (row - rows.start) * LANES, stride);
}

/* Transforms the filters, into [output channel / MR][point][panel].
 * Requires: filters have at most WINOGRAD_MAX_FILTER_TAPS taps; with balanced panels, `scratch` holds one of floats for
 * each point. Shards divide the panels. */
static void winograd_filters_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    const int64_t outputs = args->output.channels, mr = args->mr;
    const PointGemms gemms = convolution_gemms(args);
    const Range panels = shard_range(ceil_div(outputs, mr), context->shard, context->shards);
    float *staging = address_of(&args->scratch, context);
    for (int64_t panel = panels.start; panel < panels.stop; panel++) {
        const Range rows = up_to(panel * mr, mr, outputs);
        float *to = address_of(&args->transformed, context) + panel * gemms.points * gemms.a_stride;
        pack_filters(args, address_of(&args->filters.ref, context), rows, args->arithmetic.panels ? staging : to);
        for (int point = 0; args->arithmetic.panels && point < gemms.points; point++)
            balance_transformed_rows(&gemms, rows.stop - rows.start, staging + point * filter_panel_stride(args, false),
                                     to + point * gemms.a_stride);
    }
}

/* Lists the cache lines of an output channel's filters, or one of each unless they are packed, as far as they fit. */
static void list_filter_lines(const WinogradArgs *args, TileLines *lines) {
    const WinogradFilters *filters = &args->filters;
    const int taps = filters->packed ? filters->rows * filters->columns : 1, step = filters->packed ? LANES : 1;
    lines->count =
        (int)min_i64(ceil_div(args->input.channels, step) * taps, sizeof lines->offsets / sizeof *lines->offsets);
    for (int i = 0; i < lines->count; i++) {
        const int tap = filters->packed ? tap_at(filters, i % taps / filters->columns, i % filters->columns) : 0;
        lines->offsets[i] = (int32_t)(i / taps * step * filters->input_stride + tap * LANES);
    }
}

/* The rows of the panel that a shard takes after this one, which after its last is its first again. */
INLINE Range next_rows(int64_t panel, Range panels, int64_t mr, int64_t rows) {
    return up_to((panel + 1 == panels.stop ? panels.start : panel + 1) * mr, mr, rows);
}

/* Computes the output. Requires: `group` is NR; `scratch` holds a panel of B for each point; with `fuses_filters`,
 * `transformed` is each thread's own, and holds a panel of A for each point. */
static void winograd_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    WinogradScratch *scratch = context->scratch;
    const int m = output_size(args), n = input_size(args), lanes = context->lanes;
    const int64_t inputs = args->input.channels, outputs = args->output.channels, mr = args->mr;
    const float *input = address_of(&args->input.ref, context), *bias = address_of(&args->bias, context);
    float *output = address_of(&args->output.ref, context), *b = address_of(&args->scratch, context);
    const float *slopes = address_of(&args->slopes, context);
    const ClampGradient clamp = resolve_clamp_gradient(&args->clamp, context);
    const WinogradShard shard = winograd_shard(args, outputs, context);
    PointGemms gemms = convolution_gemms(args);
    gemms.b = b;
    float *a = address_of(&args->transformed, context);
    const float *filters = address_of(&args->filters.ref, context);
    if (args->fuses_filters) list_filter_lines(args, &scratch->filter_lines);

    Range next = group_at(args, shard.tiles.start);
    locate_group(args, &args->input, m, n, next, lanes, scratch->inputs, &scratch->input_lines);
    while (next.start < shard.tiles.stop) {
        const Range group = up_to(next.start, args->group, shard.tiles.stop);
        const int64_t nr = group.stop - group.start;
        gemms.b_stride = panel_stride((inputs + header_vectors(args)) * nr);
        for (int64_t j = 0; j < nr; j++)
            pack_inputs(args, context, (Range){0, inputs}, scratch->inputs + j, slots_of_b(&gemms, b, j, nr));
        locate_group(args, &args->output, m, m, group, lanes, scratch->outputs, &scratch->output_lines);
        next = group_at(args, group.stop);
        locate_group(args, &args->input, m, n, next, lanes, scratch->inputs, &scratch->input_lines);

        for (int64_t panel = shard.panels.start; panel < shard.panels.stop; panel++) {
            const Range rows = up_to(panel * mr, mr, outputs);
            if (args->fuses_filters) {
                pack_filters(args, filters, rows, a);
                gemms.unbalanced_rows = rows.stop - rows.start;
                gemms.prefetches[2] = (Prefetch){&scratch->filter_lines, filters, args->filters.output_stride,
                                                 next_rows(panel, shard.panels, mr, outputs)};
            }
            gemms.a = args->fuses_filters ? a : a + panel * gemms.points * gemms.a_stride;
            gemms.prefetches[0] = (Prefetch){&scratch->output_lines, output, args->output.channel_stride, rows};
            gemms.prefetches[1] = (Prefetch){&scratch->input_lines, input, args->input.channel_stride,
                                             share_of(inputs, panel, shard.panels)};
            if (clamp.x) gemms.prefetches[3] = (Prefetch){&scratch->output_lines, clamp.x, clamp.stride, rows};
            gemms.unbalanced_vectors = panel == shard.panels.start ? nr : 0;
            multiply_panels(rows.stop - rows.start, nr, &gemms, scratch);
            for (int64_t j = 0; j < nr && clamp.x; j++)
                FOR_FORM(args, transform_through_clamp, args, output, rows, scratch->outputs + j, scratch->products[j],
                         nr, &clamp, context);
            for (int64_t j = 0; j < nr && !clamp.x; j++)
                FOR_LAYOUT(args, lanes == 1, transform_outputs, output + rows.start * args->output.channel_stride,
                           rows.stop - rows.start, scratch->outputs + j, scratch->products[j], nr,
                           (ChannelVectors){bias, slopes, rows.start, false});
        }
    }
}

/* Adds to the gradient of the filters, which has output channels across the lanes: a tap is a vector, and
 * `output_stride` leads to the next LANES output channels. Lanes past the last channel get arbitrary values.
 * Requires: `scratch` holds, for each point, a panel of A, one of B for every NR vectors of output channels, and one
 * more vector of B in floats if panels are balanced; with `split_tiles`, each shard has its own gradient. */
static void winograd_gradient_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    WinogradScratch *scratch = context->scratch;
    const WinogradFilters *filters = &args->filters;
    const int m = output_size(args), n = input_size(args), lanes = context->lanes;
    const int64_t inputs = args->input.channels, outputs = args->output.channels, mr = args->mr;
    const int64_t vectors = ceil_div(outputs, LANES);
    const float *input = address_of(&args->input.ref, context), *output = address_of(&args->output.ref, context);
    const WinogradShard shard = winograd_shard(args, inputs, context);
    const int header = header_vectors(args);
    PointGemms gemms = {.a_block = mr * LANES, .points = n * n, .arithmetic = args->arithmetic};
    gemms.a_stride = panel_stride(args->group * mr + header),
    gemms.b_panel = (line_words(args->arithmetic.panels == PANELS_INT16, args->group * LANES) + header) * LANES;
    gemms.b_stride = panel_stride(gemms.b_panel / LANES * args->nr);
    float *gradient = address_of(&filters->ref, context), *a = address_of(&args->scratch, context);
    float *b = a + gemms.points * gemms.a_stride;
    const PanelSlots staging = {b + ceil_div(vectors, args->nr) * gemms.points * gemms.b_stride, LANES,
                                panel_stride(args->group * LANES)};
    const Activation activation = resolve_activation(&args->output.activation, context);
    gemms.a = a;

    Range next = group_at(args, shard.tiles.start);
    locate_group(args, &args->output, m, m, next, lanes, scratch->outputs, &scratch->output_lines);
    while (next.start < shard.tiles.stop) {
        const Range group = up_to(next.start, args->group, shard.tiles.stop);
        const int64_t count = group.stop - group.start;
        gemms.depth = count * LANES;
        for (int64_t v = 0; v < vectors; v++) {
            const int64_t j = v % args->nr, nr = min_i64(args->nr, vectors - (v - j));
            const PanelSlots slots = slots_of_b(&gemms, b + v / args->nr * gemms.points * gemms.b_stride, j, nr);
            const PanelSlots floats = header ? staging : slots;
            for (int64_t t = 0; t < count; t++)
                FOR_LAYOUT(args, lanes == 1, transform_output_gradients, output, (Range){v * LANES, outputs},
                           &activation, scratch->outputs + t,
                           (PanelSlots){floats.start + t * LANES * floats.stride, floats.stride, floats.point_stride},
                           (vec *)scratch->products);
            for (int point = 0; header && point < gemms.points; point++)
                balance_columns(gemms.arithmetic, floats.start + point * floats.point_stride, LANES, gemms.depth,
                                slots.start - PANEL_HEADER + point * slots.point_stride);
        }
        locate_group(args, &args->input, m, n, group, lanes, scratch->inputs, &scratch->input_lines);
        next = group_at(args, group.stop);
        locate_group(args, &args->output, m, m, next, lanes, scratch->outputs, &scratch->output_lines);
        locate_group(args, &args->input, m, n, next, lanes, scratch->upcoming, &scratch->upcoming_lines);

        for (int64_t panel = shard.panels.start; panel < shard.panels.stop; panel++) {
            const Range rows = up_to(panel * mr, mr, inputs);
            for (int64_t t = 0; t < count; t++)
                pack_inputs(args, context, rows, scratch->inputs + t,
                            (PanelSlots){a + header * LANES + t * gemms.a_block, LANES, gemms.a_stride});
            const bool is_last = panel + 1 == shard.panels.stop; /* the first panel of the next group follows */
            gemms.prefetches[0] = (Prefetch){is_last ? &scratch->upcoming_lines : &scratch->input_lines, input,
                                             args->input.channel_stride, next_rows(panel, shard.panels, mr, inputs)};
            gemms.prefetches[1] = (Prefetch){&scratch->output_lines, output, args->output.channel_stride,
                                             share_of(outputs, panel, shard.panels)};
            for (int64_t v = 0; v < vectors; v += args->nr) {
                const int64_t nr = min_i64(args->nr, vectors - v);
                gemms.b = b + v / args->nr * gemms.points * gemms.b_stride;
                gemms.unbalanced_rows = v ? 0 : rows.stop - rows.start;
                multiply_panels(rows.stop - rows.start, nr, &gemms, scratch);
                gemms.prefetches[0].channels = gemms.prefetches[1].channels = (Range){0, 0};
                for (int64_t j = 0; j < nr; j++)
                    FOR_FORM(args, transform_filter_gradients, filters,
                             gradient + (v + j) * filters->output_stride + rows.start * filters->input_stride,
                             rows.stop - rows.start, scratch->products[j], nr);
            }
        }
    }
}
