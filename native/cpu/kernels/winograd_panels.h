/* Winograd's transforms between images or filters and the panels of winograd_products.h.
 *
 * Each takes its form as the constants `flat`, m and r. A flat form has tiles and filters of a single row. `strips`
 * says that a block is one sample, whose tile vectors are made of strips (winograd_tiles.h). */
#pragma once

#include "kernels/winograd_products.h"

enum { CHANNELS_AHEAD = 2 }; /* while a channel is transformed, the one so much further on is prefetched */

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
INLINE void transform_inputs(bool flat, int m, int r, bool strips, const WinogradArgs *args, const float *input,
                             Range channels, const Activation *activation, const TileVector *where, PanelSlots to) {
    const int n = m + r - 1;
    const TileVector tiles = *where; /* a local copy, which stores cannot alias */
    input += channels.start * args->input.channel_stride;
    for (int64_t c = channels.start; c < channels.stop;
         c++, input += args->input.channel_stride, to.start += to.stride) {
        const Normalizer by = activation ? activation_of(activation, c) : (Normalizer){0};
        Square rows;
        UNROLL for (int i = 0; i < height(flat, n); i++) {
            vec row[MAX_POINTS];
            load_tile_row(m, n, strips, input, &tiles, i, activation ? &by : NULL, row);
            if (!strips) prefetch_tile_row(n, input + CHANNELS_AHEAD * args->input.channel_stride, &tiles, i);
            apply_matrix(MATRIX_B_TRANSPOSED, n, n, row, rows[i]);
        }
        store_points(flat, MATRIX_B_TRANSPOSED, n, n, rows, to.start, to.point_stride);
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
INLINE void transform_outputs(bool flat, int m, int r, bool strips, const WinogradArgs *args, float *output,
                              int64_t channels, const TileVector *where, const vec *products, int64_t nr,
                              ChannelVectors vectors) {
    const int n = m + r - 1;
    const TileVector tiles = *where;
    const vec low = splat(args->low), high = splat(args->high);
    const AccumulatorInit init = args->init;
    for (int64_t c = 0; c < channels; c++, output += args->output.channel_stride) {
        const vec offset = init == INIT_M_BIAS ? channel_vector(vectors, vectors.bias, c) : splat(0);
        const vec slope = vectors.slopes ? channel_vector(vectors, vectors.slopes, c) : splat(1);
        Square columns;
        load_points(flat, MATRIX_A_TRANSPOSED, n, m, products + c * nr * MAX_TILE_POINTS, columns);
        UNROLL for (int i = 0; i < height(flat, m); i++) {
            vec row[MAX_OUTPUTS];
            apply_to_column(false, MATRIX_A_TRANSPOSED, n, m, columns, n, i, row);
            UNROLL for (int j = 0; j < m; j++) row[j] += offset;
            store_tile_row(m, strips, output, &tiles, i, row, init == INIT_RESULT, vectors.slopes ? &slope : NULL, low,
                           high);
        }
    }
}

/* The same for tiles of samples that then go through the gradient of a clamp. */
INLINE void transform_through_clamp(bool flat, int m, int r, const WinogradArgs *args, float *output, Range channels,
                                    const TileVector *where, const vec *products, int64_t nr,
                                    const ClampGradient *clamp, const Context *context) {
    const int n = m + r - 1;
    const TileVector tiles = *where;
    const vec low = closed_in_empty_lanes(clamp->activation.low, tiles.patches->offset % context->lanes, context);
    const bool adds = args->init == INIT_RESULT;
    for (int64_t c = channels.start; c < channels.stop; c++, products += nr * MAX_TILE_POINTS) {
        Square columns;
        load_points(flat, MATRIX_A_TRANSPOSED, n, m, products, columns);
        Normalizer by = activation_of(&clamp->activation, c);
        by.low = low;
        GradientSums sums = {{0}, {0}};
        float *channel = output + c * args->output.channel_stride;
        const float *x = clamp->x + c * clamp->stride;
        UNROLL for (int i = 0; i < height(flat, m); i++) {
            vec row[MAX_OUTPUTS];
            apply_to_column(false, MATRIX_A_TRANSPOSED, n, m, columns, n, i, row);
            store_through_clamp(m, channel, x, &tiles, i, row, adds, by, &sums);
        }
        const vec4 both = sum_lanes4(sums.plain, sums.centred, sums.plain, sums.centred);
        if (clamp->sums) clamp->sums[c] += both[0];
        if (clamp->centred_sums) clamp->centred_sums[c] += both[1];
    }
}

/* Computes A dy A' for each lane of a tile vector dy, with up to LANES output channels across the lanes instead.
 * The transposition comes first, while there are fewer values. `cells` is space for m * m * LANES vectors. */
INLINE void transform_output_gradients(bool flat, int m, int r, bool strips, const WinogradArgs *args,
                                       const float *output, Range channels, const Activation *activation,
                                       const TileVector *where, PanelSlots to, vec *cells) {
    const int n = m + r - 1;
    const TileVector tiles = *where;
    for (int c = 0; c < LANES; c++) {
        const int64_t number = min_i64(channels.start + c, channels.stop - 1);
        const float *channel = output + number * args->output.channel_stride;
        const Normalizer by = activation_of(activation, number);
        UNROLL for (int i = 0; i < height(flat, m); i++) {
            vec row[MAX_OUTPUTS];
            if (!strips && activation->norm.mean)
                load_tile_row(m, m, false, channel, &tiles, i, &by, row);
            else
                load_tile_row(m, m, strips, channel, &tiles, i, NULL, row);
            UNROLL for (int j = 0; j < m; j++) cells[(i * m + j) * LANES + c] = row[j];
        }
    }
    transpose_squares(cells, height(flat, m) * m);
    for (int lane = 0; lane < LANES; lane++) {
        Square rows;
        UNROLL for (int i = 0; i < height(flat, m); i++) {
            vec row[MAX_OUTPUTS];
            UNROLL for (int j = 0; j < m; j++) row[j] = cells[(i * m + j) * LANES + lane];
            apply_matrix(MATRIX_A, n, m, row, rows[i]);
        }
        store_points(flat, MATRIX_A, n, m, rows, to.start + lane * to.stride, to.point_stride);
    }
}

INLINE bool has_tap(const WinogradFilters *filters, int i, int j) { return i < filters->rows && j < filters->columns; }

INLINE int tap_at(const WinogradFilters *filters, int i, int j) {
    return filters->first_tap + i * filters->row_step + j * filters->column_step;
}

/* Computes G g G' for the filters g of one output channel and up to LANES input channels, which go across the lanes. */
INLINE void transform_filters(bool flat, int m, int r, const WinogradFilters *filters, const float *from,
                              int64_t channels, float *to, int64_t point_stride) {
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
    UNROLL for (int i = 0; i < height(flat, r); i++) {
        vec row[MAX_TAPS];
        UNROLL for (int j = 0; j < r; j++) row[j] =
            has_tap(filters, i, j) ? load(from + tap_at(filters, i, j) * LANES) : splat(0);
        apply_matrix(MATRIX_G, n, r, row, rows[i]);
    }
    store_points(flat, MATRIX_G, n, r, rows, to, point_stride);
}

/* Adds G' p G to the gradients of the filters of some input channels. The products p are `nr` squares apart. */
INLINE void transform_filter_gradients(bool flat, int m, int r, const WinogradFilters *where, float *to,
                                       int64_t channels, const vec *products, int64_t nr) {
    const int n = m + r - 1;
    const WinogradFilters filters = *where;
    for (int64_t c = 0; c < channels; c++, to += filters.input_stride) {
        Square columns;
        load_points(flat, MATRIX_G_TRANSPOSED, n, r, products + c * nr * MAX_TILE_POINTS, columns);
        UNROLL for (int i = 0; i < height(flat, r); i++) {
            vec row[MAX_TAPS];
            apply_to_column(false, MATRIX_G_TRANSPOSED, n, r, columns, n, i, row);
            UNROLL for (int j = 0; j < r; j++) {
                if (!has_tap(&filters, i, j)) continue;
                float *tap = to + tap_at(&filters, i, j) * LANES;
                store(tap, load(tap) + row[j]);
            }
        }
    }
}

/* Each calls a transform with the call's form as constants, and the second also with whether tiles are strips. */
#define FOR_TAPS(flat, m, r, transform, ...)                                                                           \
    ((r) == 2             ? transform(flat, 4, 2, __VA_ARGS__)                                                         \
     : (r) == 5           ? transform(flat, (flat) ? 4 : 2, 5, __VA_ARGS__)                                            \
     : (flat) || (m) == 4 ? transform(flat, 4, 3, __VA_ARGS__)                                                         \
                          : transform(flat, 2, 3, __VA_ARGS__))
#define FOR_FORM(args, ...)                                                                                            \
    ((args)->form.flat ? FOR_TAPS(true, 4, (args)->form.r, __VA_ARGS__)                                                \
                       : FOR_TAPS(false, (args)->form.m, (args)->form.r, __VA_ARGS__))
#define FOR_LAYOUT(args, strips, transform, ...)                                                                       \
    ((strips) ? FOR_FORM(args, transform, true, args, __VA_ARGS__)                                                     \
              : FOR_FORM(args, transform, false, args, __VA_ARGS__))

/* The width of an input tile, which is n, and the number of its points. */
INLINE int input_size(const WinogradArgs *args) { return args->form.m + args->form.r - 1; }
INLINE int tile_points(const WinogradArgs *args) {
    return height(args->form.flat, input_size(args)) * input_size(args);
}

/* Transforms a tile vector of some input channels into a panel. All kernels use this, so it is compiled once. */
static __attribute__((noinline)) void pack_inputs(const WinogradArgs *args, const Context *context, Range channels,
                                                  const TileVector *tiles, PanelSlots to) {
    const float *input = address_of(&args->input.ref, context);
    if (!address_of(&args->input.activation.norm.mean, context))
        return FOR_LAYOUT(args, tiles->strips, transform_inputs, input, channels, NULL, tiles, to);
    const Activation activation = resolve_activation(&args->input.activation, context);
    FOR_FORM(args, transform_inputs, false, args, input, channels, &activation, tiles, to);
}
