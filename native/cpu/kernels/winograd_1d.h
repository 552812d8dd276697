/* Winograd's algorithm along the rows of images, with samples across the lanes. See Winograd1dArgs in plan.h.
 *
 * The taps of a filter's other rows, and the stride phases of a convolution, stay in K. The sums are therefore long,
 * and the transforms cheap, even in layers of a few channels. A tile vector is m positions in a row, of LANES samples.
 */
#pragma once

#include "kernels/sliding_window.h"
#include "kernels/winograd_transforms.h"

/* The forms, as m and r. winograd_1d.py lists the same. */
#define EVERY_1D_FORM(X) X(4, 2) X(5, 2) X(7, 2) X(4, 3) X(6, 3) X(3, 4) X(5, 4) X(2, 5) X(4, 5) X(3, 6) X(2, 7)

/* One N index of a register tile. */
typedef struct {
    const float *points;       /* its transformed inputs, at the first point and the first K index */
    int64_t row, column, lane; /* of its first output, less those of an M index */
} TilePlace;

/* A register tile's sums at every point. */
typedef vec PointSums[WINOGRAD_1D_MAX_MR][WINOGRAD_1D_MAX_NR][WINOGRAD_1D_MAX_POINTS];

_Static_assert(sizeof(PointSums) <= SCRATCH_BYTES, "the sums lie in the scratch space");

INLINE int64_t row_depth(const Winograd1dArgs *args) { return args->input_channels * args->terms; }

INLINE void transform_row_filters(int m, int r, const Winograd1dArgs *args, const Context *context) {
    const int n = m + r - 1;
    const int64_t depth = args->rows.kernel * row_depth(args), mr = args->mr;
    const float *weights = address_of(&args->weights, context);
    float *transformed = address_of(&args->transformed, context), (*gathered)[LANES] = context->scratch;
    const PhaseChannel *channels = (const PhaseChannel *)args->channels;
    const Range panels = shard_range(ceil_div(args->m_count, mr), context->shard, context->shards);
    for (int64_t panel = panels.start; panel < panels.stop; panel++)
        for (int64_t first = 0; first < depth * mr;
             first += LANES) { /* the lanes run on from one K index to the next */
            const int64_t count = min_i64(LANES, depth * mr - first);
            for (int64_t lane = 0, k = first / mr, i = first % mr; lane < count; lane++, k += ++i == mr, i %= mr) {
                const float *filters = weights + channels[min_i64(panel * mr + i, args->m_count - 1)].weight;
                UNROLL for (int t = 0; t < r; t++) gathered[t][lane] =
                    args->taps[k * r + t] < 0 ? 0 : filters[args->taps[k * r + t]];
            }
            vec taps[WINOGRAD_1D_MAX_POINTS], points[WINOGRAD_1D_MAX_POINTS];
            UNROLL for (int t = 0; t < r; t++) taps[t] = load_upto(gathered[t], count);
            apply_matrix(MATRIX_G, n, r, taps, points);
            UNROLL for (int p = 0; p < n; p++)
                store_upto(transformed + (panel * n + p) * depth * mr + first, points[p], count);
        }
}

/* Transforms one tile vector in every row and channel of the input. `image` points at its lanes. */
INLINE void transform_tile_column(int n, const Winograd1dArgs *args, const float *image, float *to, int64_t position,
                                  int64_t lanes) {
    const WindowAxis x = args->columns;
    const int64_t channels = args->input_channels, terms = args->terms, rows = args->rows.input_size;
    const int64_t channel_stride = args->input_stride, point_stride = args->point_stride, step = x.stride * lanes;
    for (int64_t term = 0; term < terms; term++) {
        const int64_t first = position * x.stride + args->term_starts[term];
        unsigned inside = 0;
        UNROLL for (int j = 0; j < n; j++) inside |=
            (unsigned)(first + j * x.stride >= 0 && first + j * x.stride < x.input_size) << j;
        for (int64_t c = 0; c < channels; c++) {
            const float *from = image + c * channel_stride + first * lanes;
            float *target = to + (c * terms + term) * LANES;
            for (int64_t row = 0; row < rows; row++, from += x.input_size * lanes, target += channels * terms * LANES) {
                vec cells[WINOGRAD_1D_MAX_POINTS], points[WINOGRAD_1D_MAX_POINTS];
                UNROLL for (int j = 0; j < n; j++) cells[j] = inside >> j & 1 ? load(from + j * step) : splat(0);
                transform_data(n, cells, points);
                UNROLL for (int p = 0; p < n; p++) store(target + p * point_stride, points[p]);
            }
        }
    }
}

/* What the register tiles of one call share. */
typedef struct {
    const Winograd1dArgs *args;
    const float *bias, *slopes;
    float *output;
    int64_t lanes;
} RowOutputs;

/* Transforms the sums of a register tile back, and stores those that lie inside the image. */
INLINE void store_row_tiles(int m, int n, const RowOutputs *to, PointSums sums, Range channels, const TilePlace *places,
                            int nr) {
    const Winograd1dArgs *args = to->args;
    const vec low = splat(args->low), high = splat(args->high);
    const int64_t lanes = to->lanes, columns = args->output_columns, rows = args->output_rows, step = args->column_step;
    const bool leaky = to->slopes, has_high = args->high < INFINITY;
    for (int64_t i = channels.start; i < channels.stop; i++, sums++) {
        const PhaseChannel channel = ((const PhaseChannel *)args->channels)[i];
        const vec bias = splat(to->bias ? to->bias[channel.channel] : 0),
                  slope = splat(leaky ? to->slopes[channel.channel] : 1);
        float *const plane = to->output + channel.channel * args->output_stride;
        for (int j = 0; j < nr; j++) {
            const int64_t row = places[j].row + channel.row, column = places[j].column + channel.column;
            if (row < 0 || row >= rows) continue;
            vec y[WINOGRAD_1D_MAX_POINTS];
            evaluate_adjoint(n, m, (*sums)[j], y);
            UNROLL for (int k = 0; k < m; k++) y[k] += bias;
            if (leaky) UNROLL for (int k = 0; k < m; k++) y[k] = leaky_relu(y[k], slope);
            UNROLL for (int k = 0; k < m; k++) y[k] = vec_max(low, y[k]);
            if (has_high) UNROLL for (int k = 0; k < m; k++) y[k] = vec_min(high, y[k]);
            float *const first = plane + (row * columns + column) * lanes + places[j].lane;
            if (column >= 0 && column + (m - 1) * step < columns)
                UNROLL for (int k = 0; k < m; k++) store(first + k * step * lanes, y[k]);
            else
                UNROLL for (int k = 0; k < m; k++) if ((uint64_t)(column + k * step) < (uint64_t)columns)
                    store(first + k * step * lanes, y[k]);
        }
    }
}

typedef struct {
    void (*filters)(const Winograd1dArgs *, const Context *);
    void (*inputs)(const Winograd1dArgs *, const float *, float *, int64_t, int64_t);
    void (*outputs)(const RowOutputs *, PointSums, Range, const TilePlace *, int);
} RowTransforms;

#define DEFINE_1D_FORM(m, r)                                                                                           \
    static void row_filters_##m##_##r(const Winograd1dArgs *args, const Context *context) {                            \
        transform_row_filters(m, r, args, context);                                                                    \
    }                                                                                                                  \
    static void row_inputs_##m##_##r(const Winograd1dArgs *args, const float *image, float *to, int64_t position,      \
                                     int64_t lanes) {                                                                  \
        transform_tile_column(m + r - 1, args, image, to, position, lanes);                                            \
    }                                                                                                                  \
    static void row_outputs_##m##_##r(const RowOutputs *to, PointSums sums, Range channels, const TilePlace *places,   \
                                      int nr) {                                                                        \
        store_row_tiles(m, m + r - 1, to, sums, channels, places, nr);                                                 \
    }
#define CHOOSE_1D_FORM(outputs, taps)                                                                                  \
    if (args->m == outputs && args->r == taps)                                                                         \
        return (RowTransforms){row_filters_##outputs##_##taps, row_inputs_##outputs##_##taps,                          \
                               row_outputs_##outputs##_##taps};

EVERY_1D_FORM(DEFINE_1D_FORM)

static RowTransforms row_transforms(const Winograd1dArgs *args) {
    EVERY_1D_FORM(CHOOSE_1D_FORM)
    __builtin_unreachable();
}

/* The products of a register tile at every point, over `depth` K indices. */
INLINE void multiply_row_points(int mr, int nr, const Winograd1dArgs *args, const float *filters,
                                const TilePlace *places, int64_t depth, PointSums results) {
    if ((mr + 1) * nr >= REGISTERS) return;
    const int64_t filter_stride = args->rows.kernel * row_depth(args) * mr, point_stride = args->point_stride;
    const float *inputs[WINOGRAD_1D_MAX_NR];
    UNROLL for (int j = 0; j < nr; j++) inputs[j] = places[j].points;
    for (int64_t point = 0, points = args->m + args->r - 1; point < points; point++) {
        Accumulators sums;
        EACH(mr, nr) sums[i][j] = splat(0);
        const float *a = filters + point * filter_stride;
        for (int64_t k = point * point_stride, end = k + depth * LANES; k != end; k += LANES, a += mr) {
            vec b[WINOGRAD_1D_MAX_NR];
            UNROLL for (int j = 0; j < nr; j++) b[j] = in_register(load(inputs[j] + k));
            UNROLL for (int i = 0; i < mr; i++) {
                const vec weight = nr > 1 ? in_register(splat(a[i])) : splat(a[i]);
                UNROLL for (int j = 0; j < nr; j++) sums[i][j] = mul_add(weight, b[j], sums[i][j]);
            }
        }
        EACH(mr, nr) results[i][j][point] = sums[i][j];
    }
}

typedef void MultiplyRowPoints(const Winograd1dArgs *, const float *, const TilePlace *, int64_t, PointSums);

#define EVERY_1D_NR(X, mr) X(mr, 1) X(mr, 2) X(mr, 3) X(mr, 4) X(mr, 5) X(mr, 6)
#define EVERY_1D_TILE(X) EVERY_1D_NR(X, 4) EVERY_1D_NR(X, 6) EVERY_1D_NR(X, 8)
#define DEFINE_1D_TILE(mr, nr)                                                                                         \
    static void multiply_row_points_##mr##x##nr(const Winograd1dArgs *args, const float *filters,                      \
                                                const TilePlace *places, int64_t depth, PointSums results) {           \
        multiply_row_points(mr, nr, args, filters, places, depth, results);                                            \
    }
#define LIST_1D_TILE(mr, nr) [mr][nr] = multiply_row_points_##mr##x##nr,

EVERY_1D_TILE(DEFINE_1D_TILE)
static MultiplyRowPoints *const MULTIPLY_ROW_POINTS[WINOGRAD_1D_MAX_MR + 1][WINOGRAD_1D_MAX_NR + 1] = {
    EVERY_1D_TILE(LIST_1D_TILE)};

/* Shards divide the panels of MR. */
static void winograd_1d_filters_kernel(const void *arguments, const Context *context) {
    row_transforms(arguments).filters(arguments, context);
}

/* Requires: blocks of several samples, MR is 4, 6 or 8, and (MR + 1) * NR is below REGISTERS.
 * Shards divide the tile vectors of a row. */
static void winograd_1d_kernel(const void *arguments, const Context *context) {
    const Winograd1dArgs *args = arguments;
    const RowTransforms transforms = row_transforms(args);
    const RowOutputs outputs = {args, address_of(&args->bias, context), address_of(&args->slopes, context),
                                address_of(&args->output, context), context->lanes};
    const float *input = address_of(&args->input, context), *filters = address_of(&args->transformed, context);
    float *points = address_of(&args->scratch, context);
    const PhaseChannel *channels = (const PhaseChannel *)args->channels;
    const WindowAxis y = args->rows;
    const int64_t cell_vectors = context->lanes / LANES, row_words = row_depth(args) * LANES, mr = args->mr;
    const int64_t column_words = y.input_size * row_words + LANES; /* padded, so that columns spread over the cache */
    const int64_t filter_words = (args->m + args->r - 1) * y.kernel * row_depth(args); /* of an M index */
    const Range vectors =
        shard_range(ceil_div(args->columns.output_size, args->m) * cell_vectors, context->shard, context->shards);
    for (int64_t first = vectors.start; first < vectors.stop; first += args->strip) {
        const int64_t width = min_i64(args->strip, vectors.stop - first);
        TilePlace strip[WINOGRAD_1D_MAX_STRIP];
        for (int64_t j = 0; j < width; j++) {
            const int64_t position = (first + j) / cell_vectors * args->m, lane = (first + j) % cell_vectors * LANES;
            transforms.inputs(args, input + lane, points + j * column_words, position, context->lanes);
            strip[j] = (TilePlace){points + j * column_words, 0, position * args->column_step, lane};
        }
        /* A register tile takes tile vectors from consecutive rows that use the same taps. */
        for (int64_t row = 0, stop, j = 0; row < y.output_size;) {
            const Range taps = taps_inside(y, row);
            for (stop = row + 1; stop < y.output_size && taps_inside(y, stop).start == taps.start &&
                                 taps_inside(y, stop).stop == taps.stop;)
                stop++;
            for (int64_t left = (stop - row) * width, tiles = ceil_div(left, args->nr); left > 0; tiles--) {
                const int nr = (int)ceil_div(left, tiles);
                TilePlace places[WINOGRAD_1D_MAX_NR];
                for (int k = 0; k < nr; k++, left--) {
                    places[k] = strip[j];
                    places[k].row = row * args->row_step;
                    places[k].points += (row * y.stride - y.offset + taps.start) * row_words;
                    if (++j == width) j = 0, row++;
                }
                for (int64_t i = 0; i < args->m_count; i += mr) {
                    const Range panel = {i, min_i64(i + mr, args->m_count)};
                    if (places[nr - 1].row + channels[panel.stop - 1].row < 0 ||
                        places[0].row + channels[i].row >= args->output_rows)
                        continue;
                    MULTIPLY_ROW_POINTS[mr][nr](args, filters + i * filter_words + taps.start * row_depth(args) * mr,
                                                places, (taps.stop - taps.start) * row_depth(args), context->scratch);
                    transforms.outputs(&outputs, context->scratch, panel, places, nr);
                }
            }
        }
    }
}
