/* Winograd's algorithm along the rows of images. See Winograd1dArgs in plan.h.
 *
 * The taps of a filter's other rows, and the stride phases of a convolution, stay in K. The sums are therefore long,
 * and the transforms cheap, even in layers of a few channels. A tile vector is m positions in a row, of LANES samples
 * or, in NCHWc layout, of one sample. There, a channel block counts as a channel everywhere but in K. */
#pragma once

#include "kernels/sliding_window.h"
#include "kernels/winograd_transforms.h"

/* The forms, as m and r. winograd_1d.py lists the same. */
#define EVERY_1D_FORM(X) X(4, 2) X(5, 2) X(7, 2) X(4, 3) X(6, 3) X(3, 4) X(5, 4) X(2, 5) X(4, 5) X(3, 6) X(2, 7)

/* One N index of a register tile. */
typedef struct {
    const float *points;         /* its transformed inputs, at the first point and the first K index */
    int64_t row, column, offset; /* of its first output, less those of an M index */
} TilePlace;

/* A register tile's sums at every point. */
typedef vec PointSums[WINOGRAD_1D_MAX_MR][WINOGRAD_1D_MAX_NR][WINOGRAD_1D_MAX_POINTS];

_Static_assert(sizeof(PointSums) <= SCRATCH_BYTES, "the sums lie in the scratch space");

INLINE bool is_inside(int64_t cell, int64_t size) { return (uint64_t)cell < (uint64_t)size; }

/* The K indices for one row of a filter. */
INLINE int64_t row_depth(const Winograd1dArgs *args) { return args->input_channels * args->terms; }

/* The input's channels, or its channel blocks. */
INLINE int64_t input_planes(const Winograd1dArgs *args) {
    return args->nchwc ? ceil_div(args->input_channels, LANES) : args->input_channels;
}

/* Computes G g for this shard's panels. The weights are gathered one by one, in the order [K][MR] of the result. */
INLINE void transform_row_filters(int m, int r, const Winograd1dArgs *args, const Context *context) {
    const int n = m + r - 1;
    const int64_t depth = args->rows.kernel * row_depth(args), mr = args->mr;
    const float *weights = address_of(&args->weights, context);
    float *transformed = address_of(&args->transformed, context), (*gathered)[LANES] = context->scratch;
    const PhaseChannel *channels = (const PhaseChannel *)args->channels;
    const Range panels = shard_range(ceil_div(args->m_count, mr), context->shard, context->shards);
    for (int64_t panel = panels.start; panel < panels.stop; panel++)
        for (int64_t first = 0; first < depth * mr; first += LANES) {
            /* The lanes run on from one K index to the next: lane by lane, i counts to MR and then carries into k. */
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

/* Transforms one tile vector in some `rows` of every channel of the input. `image` points at its lanes. */
INLINE void transform_tile_column(int n, const Winograd1dArgs *args, const float *image, float *to, int64_t position,
                                  int64_t lanes, Range rows) {
    const WindowAxis x = args->columns;
    const int64_t planes = input_planes(args), terms = args->terms;
    const int64_t plane_stride = args->input_stride, point_stride = args->point_stride, step = x.stride * lanes;
    for (int64_t term = 0; term < terms; term++) {
        const int64_t first = position * x.stride + args->term_starts[term];
        unsigned inside = 0;
        UNROLL for (int j = 0; j < n; j++) inside |= (unsigned)is_inside(first + j * x.stride, x.input_size) << j;
        for (int64_t c = 0; c < planes; c++) {
            const float *from = image + c * plane_stride + (rows.start * x.input_size + first) * lanes;
            float *target = to + ((rows.start * planes + c) * terms + term) * LANES;
            for (int64_t row = rows.start; row < rows.stop; row++) {
                vec cells[WINOGRAD_1D_MAX_POINTS], points[WINOGRAD_1D_MAX_POINTS];
                UNROLL for (int j = 0; j < n; j++) cells[j] = inside >> j & 1 ? load(from + j * step) : splat(0);
                transform_data(n, cells, points);
                UNROLL for (int p = 0; p < n; p++) store(target + p * point_stride, points[p]);
                from += x.input_size * lanes, target += planes * terms * LANES;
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
    const int64_t columns = args->output_columns, rows = args->output_rows, step = args->column_step,
                  words = step * to->lanes;
    const bool leaky = to->slopes;
    for (int64_t i = channels.start; i < channels.stop; i++, sums++) {
        const PhaseChannel channel = ((const PhaseChannel *)args->channels)[i];
#define OF_CHANNEL(values) (args->nchwc ? load((values) + channel.channel * LANES) : splat((values)[channel.channel]))
        const vec bias = to->bias ? OF_CHANNEL(to->bias) : splat(0), slope = leaky ? OF_CHANNEL(to->slopes) : splat(1);
#undef OF_CHANNEL
        float *const plane =
            to->output + channel.channel * args->output_stride + (channel.row * columns + channel.column) * to->lanes;
        for (int j = 0; j < nr; j++) {
            if (!is_inside(places[j].row + channel.row, rows)) continue;
            vec y[WINOGRAD_1D_MAX_POINTS];
            evaluate_adjoint(n, m, (*sums)[j], y);
            UNROLL for (int k = 0; k < m; k++) y[k] += bias;
            if (leaky) UNROLL for (int k = 0; k < m; k++) y[k] = leaky_relu(y[k], slope);
            float *const first = plane + places[j].offset;
            const int64_t column = places[j].column + channel.column;
            UNROLL for (int k = 0; k < m; k++) if (is_inside(column + k * step, columns))
                store(first + k * words, vec_min(high, vec_max(low, y[k])));
        }
    }
}

/* The three transforms, compiled for one form. */
typedef struct {
    void (*filters)(const Winograd1dArgs *, const Context *);
    void (*inputs)(const Winograd1dArgs *, const float *, float *, int64_t, int64_t, Range);
    void (*outputs)(const RowOutputs *, PointSums, Range, const TilePlace *, int);
} RowTransforms;

#define DEFINE_1D_FORM(m, r)                                                                                           \
    static void row_filters_##m##_##r(const Winograd1dArgs *args, const Context *context) {                            \
        transform_row_filters(m, r, args, context);                                                                    \
    }                                                                                                                  \
    static void row_inputs_##m##_##r(const Winograd1dArgs *args, const float *image, float *to, int64_t position,      \
                                     int64_t lanes, Range rows) {                                                      \
        transform_tile_column(m + r - 1, args, image, to, position, lanes, rows);                                      \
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

/* The products of a register tile at every point, over so many rows of `taps`. */
INLINE void multiply_row_points(int mr, int nr, const Winograd1dArgs *args, const float *filters,
                                const TilePlace *places, int64_t taps, PointSums results) {
    if ((mr + 1) * nr >= REGISTERS) return;
    const int64_t depth = taps * row_depth(args);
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

/* The same in NCHWc layout, where the filters are vectors and each lane of the inputs is a K index. */
INLINE void multiply_nchwc_row_points(int mr, int nr, const Winograd1dArgs *args, const float *filters,
                                      const TilePlace *places, int64_t taps, PointSums results) {
    if (mr * (nr + 1) >= REGISTERS) return;
    const int64_t filter_stride = args->rows.kernel * row_depth(args) * mr * LANES, point_stride = args->point_stride;
    const int64_t row_vectors = input_planes(args) * args->terms,
                  full_vectors = args->input_channels / LANES * args->terms;
    const float *inputs[WINOGRAD_1D_MAX_NR];
    UNROLL for (int j = 0; j < nr; j++) inputs[j] = places[j].points;
    for (int64_t point = 0, points = args->m + args->r - 1; point < points; point++) {
        Accumulators sums;
        EACH(mr, nr) sums[i][j] = splat(0);
        const float *a = filters + point * filter_stride;
        for (int64_t first = point * point_stride, end = first + taps * row_vectors * LANES, v = 0; first != end;) {
            /* A run of K is all the full channel blocks of a row, or one partial block. */
            const int64_t vectors = v < full_vectors ? full_vectors : 1;
            for (int64_t k = first, stop = k + (v < full_vectors ? vectors * LANES : args->input_channels % LANES);
                 k != stop; k++, a += mr * LANES) {
                vec weights[WINOGRAD_1D_MAX_MR];
                UNROLL for (int i = 0; i < mr; i++) weights[i] = in_register(load(a + i * LANES));
                UNROLL for (int j = 0; j < nr; j++) {
                    const vec x = mr > 1 ? in_register(splat(inputs[j][k])) : splat(inputs[j][k]);
                    UNROLL for (int i = 0; i < mr; i++) sums[i][j] = mul_add(weights[i], x, sums[i][j]);
                }
            }
            first += vectors * LANES, v = v + vectors == row_vectors ? 0 : v + vectors;
        }
        EACH(mr, nr) results[i][j][point] = sums[i][j];
    }
}

typedef void MultiplyRowPoints(const Winograd1dArgs *, const float *, const TilePlace *, int64_t, PointSums);

/* The register tiles of both layouts. winograd_1d.py lists the same values of MR. */
#define EVERY_1D_NR(X, ...)                                                                                            \
    X(__VA_ARGS__, 1)                                                                                                  \
    X(__VA_ARGS__, 2)                                                                                                  \
    X(__VA_ARGS__, 3) X(__VA_ARGS__, 4) X(__VA_ARGS__, 5) X(__VA_ARGS__, 6) X(__VA_ARGS__, 7) X(__VA_ARGS__, 8)
#define EVERY_1D_MR(X, name, nchwc, a, b, c)                                                                           \
    EVERY_1D_NR(X, name, nchwc, a) EVERY_1D_NR(X, name, nchwc, b) EVERY_1D_NR(X, name, nchwc, c)
#define EVERY_1D_TILE(X)                                                                                               \
    EVERY_1D_MR(X, multiply_row_points, false, 4, 6, 8) EVERY_1D_MR(X, multiply_nchwc_row_points, true, 1, 2, 4)
#define DEFINE_1D_TILE(name, nchwc, mr, nr)                                                                            \
    static void name##_##mr##x##nr(const Winograd1dArgs *args, const float *filters, const TilePlace *places,          \
                                   int64_t taps, PointSums results) {                                                  \
        name(mr, nr, args, filters, places, taps, results);                                                            \
    }
#define LIST_1D_TILE(name, nchwc, mr, nr) [nchwc][mr][nr] = name##_##mr##x##nr,

EVERY_1D_TILE(DEFINE_1D_TILE)
static MultiplyRowPoints *const MULTIPLY_ROW_POINTS[2][WINOGRAD_1D_MAX_MR + 1][WINOGRAD_1D_MAX_NR + 1] = {
    EVERY_1D_TILE(LIST_1D_TILE)};

/* Transforms the filters. Shards divide the panels of MR. */
static void winograd_1d_filters_kernel(const void *arguments, const Context *context) {
    row_transforms(arguments).filters(arguments, context);
}

/* The end of the run of positions, from `row` up to at most `stop`, that use the same taps. */
INLINE int64_t end_of_run(WindowAxis y, int64_t row, int64_t stop) {
    const Range taps = taps_inside(y, row);
    while (++row < stop && taps_inside(y, row).start == taps.start && taps_inside(y, row).stop == taps.stop) continue;
    return row;
}

/* Computes every M index at `nr` places, which use the same `taps`. */
INLINE void compute_places(const RowTransforms *transforms, const RowOutputs *outputs, const float *filters,
                           const TilePlace *places, int nr, Range taps, PointSums sums) {
    const Winograd1dArgs *args = outputs->args;
    const PhaseChannel *channels = (const PhaseChannel *)args->channels;
    const int64_t mr = args->mr, tap_words = row_depth(args) * (args->nchwc ? LANES : 1); /* of an M index at a point */
    const int64_t filter_words = (args->m + args->r - 1) * args->rows.kernel * tap_words;
    for (int64_t i = 0; i < args->m_count; i += mr) {
        const Range panel = {i, min_i64(i + mr, args->m_count)};
        if (places[nr - 1].row + channels[panel.stop - 1].row < 0 ||
            places[0].row + channels[i].row >= args->output_rows)
            continue;
        MULTIPLY_ROW_POINTS[args->nchwc][mr][nr](args, filters + i * filter_words + taps.start * tap_words * mr, places,
                                                 taps.stop - taps.start, sums);
        transforms->outputs(outputs, sums, panel, places, nr);
    }
}

/* Computes the output. Requires: the register tile is among those above, and fits the registers.
 * Shards divide the tile vectors of a row or, with `split_rows`, the rows of positions. */
static void winograd_1d_kernel(const void *arguments, const Context *context) {
    const Winograd1dArgs *args = arguments;
    const RowTransforms transforms = row_transforms(args);
    const int64_t lanes = args->nchwc ? LANES : context->lanes, cell_vectors = lanes / LANES;
    const RowOutputs outputs = {args, address_of(&args->bias, context), address_of(&args->slopes, context),
                                address_of(&args->output, context), lanes};
    const float *input = address_of(&args->input, context), *filters = address_of(&args->transformed, context);
    float *points = address_of(&args->scratch, context);
    const WindowAxis y = args->rows;
    const int64_t row_words = input_planes(args) * args->terms * LANES;
    const int64_t column_words = y.input_size * row_words + LANES; /* padded, so that columns spread over the cache */
    Range vectors = {0, ceil_div(args->columns.output_size, args->m) * cell_vectors}, rows = {0, y.output_size};
    Range *divided = args->split_rows ? &rows : &vectors;
    *divided = shard_range(divided->stop, context->shard, context->shards);
    const Range input_rows = {max_i64(0, rows.start * y.stride - y.offset),
                              min_i64(y.input_size, (rows.stop - 1) * y.stride - y.offset + y.kernel)};
    for (int64_t first = vectors.start; first < vectors.stop; first += args->strip) {
        const int64_t width = min_i64(args->strip, vectors.stop - first);
        TilePlace strip[WINOGRAD_1D_MAX_STRIP];
        for (int64_t j = 0; j < width; j++) {
            const int64_t position = (first + j) / cell_vectors * args->m, lane = (first + j) % cell_vectors * LANES;
            transforms.inputs(args, input + lane, points + j * column_words, position, lanes, input_rows);
            strip[j] = (TilePlace){points + j * column_words, 0, position * args->column_step,
                                   position * args->column_step * lanes + lane};
        }
        /* A register tile takes tile vectors from consecutive rows that use the same taps. */
        for (int64_t row = rows.start, j = 0; row < rows.stop;) {
            const Range taps = taps_inside(y, row);
            int64_t left = (end_of_run(y, row, rows.stop) - row) * width;
            for (int64_t tiles = ceil_div(left, args->nr); tiles > 0; tiles--) {
                const int nr = (int)ceil_div(left, tiles);
                TilePlace places[WINOGRAD_1D_MAX_NR];
                for (int k = 0; k < nr; k++, left--) {
                    places[k] = strip[j];
                    places[k].row = row * args->row_step;
                    places[k].offset += places[k].row * args->output_columns * lanes;
                    places[k].points += (row * y.stride - y.offset + taps.start) * row_words;
                    if (++j == width) j = 0, row++;
                }
                compute_places(&transforms, &outputs, filters, places, nr, taps, context->scratch);
            }
        }
    }
}
