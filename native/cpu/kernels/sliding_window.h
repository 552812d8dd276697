/* Windows that slide over one sample, with the result in NCHWc layout. See SlidingWindowArgs in plan.h.
 *
 * The indirect GEMM loads a vector for each multiply-add of a depthwise layer, or of a layer with one vector of output
 * channels. Here a tile is a run of outputs in one row, so that each input is loaded once for all the taps of a
 * filter's row that meet it. */
#pragma once

#include "kernels/igemm.h"

/* One row of one channel block of the output. */
typedef struct {
    const float *input, *weights; /* at the first row of the filter that meets the image */
    float *output;
    vec bias, scale;
    int64_t taps; /* the rows of the filter that meet the image */
} WindowRow;

enum { WIDE_WINDOW_TILE = 2 * WINDOW_TILE };

/* The rows of a filter that meet the image at a position. */
INLINE Range taps_inside(WindowAxis y, int64_t position) {
    const int64_t top = position * y.stride - y.offset, start = min_i64(y.kernel, max_i64(0, -top));
    return (Range){start, max_i64(start, min_i64(y.kernel, y.input_size - top))};
}

/* The cells in a vector of the input, if it holds integers, and otherwise 0. */
INLINE int integer_cells(MicroKernel ukernel) {
    return ukernel == UKERNEL_INT16X2 ? 2 : ukernel == UKERNEL_INT8X4_SWAPPED ? 4 : 0;
}

INLINE int input_cell_words(MicroKernel ukernel) {
    return ukernel == UKERNEL_BROADCAST ? 1 : LANES / max_i64(1, integer_cells(ukernel));
}

/* The vectors for one row of a filter. Integers have one for each position in which a word of cells can overlap it. */
INLINE int filter_row_vectors(int width, MicroKernel ukernel) { return width + max_i64(0, integer_cells(ukernel) - 1); }

/* Stores the first `count` sums of a tile, after their epilogue. */
INLINE void store_window_tile(int tile, bool integers, const Epilogue *epilogue, vec *sums, const WindowRow *row,
                              int64_t column, int64_t count) {
#define STORE_WORDS(per_word, saturates)                                                                               \
    UNROLL for (int i = 0; i < tile; i += 4) if (i < count) store_requantized(                                         \
        row->output + (column + i) * (LANES / per_word), sums + i, count - i, per_word, epilogue, saturates)
    if (integers) {
        UNROLL for (int i = 0; i < tile; i++) sums[i] = rescale(sums[i], row->scale, row->bias);
        FOR_QUANTIZATION(*epilogue, STORE_WORDS)
    }
#undef STORE_WORDS
    if (epilogue->high < INFINITY)
        UNROLL for (int i = 0; i < tile; i++) sums[i] = vec_min(splat(epilogue->high), sums[i]);
    UNROLL for (int i = 0; i < tile; i++) if (i < count)
        store(row->output + (column + i) * LANES, vec_max(splat(epilogue->low), sums[i]));
}

/* Adds one row of taps to a tile. Of the input cells under the tile, only those in `inside` are read. */
INLINE void add_float_taps(int tile, int width, int stride, MicroKernel ukernel, vec *sums, const float *input,
                           const float *weights, Range inside) {
    const bool pools = ukernel == UKERNEL_POOL_MAX;
    vec taps[WINDOW_MAX_WIDTH];
    UNROLL for (int t = 0; t < width; t++) if (!pools) taps[t] = in_register(load(weights + t * LANES));
    _Pragma("GCC unroll 64") for (int j = 0; j < (tile - 1) * stride + width; j++) {
        if (j >= inside.stop) break;
        if (j < width - 1 && j < inside.start) continue;
        const vec x = in_register(ukernel == UKERNEL_BROADCAST ? splat(input[j]) : load(input + j * LANES));
        UNROLL for (int t = j % stride; t < width; t += stride) {
            const int i = (j - t) / stride;
            if (j < t || i >= tile) continue;
            sums[i] = pools ? maximum(sums[i], x) : mul_add(x, taps[t], sums[i]);
        }
    }
}

/* The same on integers. A vector of adjacent cells is shuffled so that each word holds one channel of them all, and one
 * instruction then multiplies up to four taps. A vector begins at every `step`-th cell, and serves several outputs. */
INLINE void add_integer_taps(int tile, int width, int stride, MicroKernel ukernel, vec *sums, const float *input,
                             const float *weights, Range inside) {
    const int cells = integer_cells(ukernel), words = LANES / cells, step = width == 3 && stride == 1 ? 2 : cells;
    _Pragma("GCC unroll 32") for (int j = 0; j < (tile - 1) * stride + width; j += step) {
        const int64_t start = j < width - 1 ? max_i64(0, min_i64(inside.start - j, cells)) : 0;
        const int64_t stop = max_i64(start, min_i64(inside.stop - j, cells));
        const float *first = input + j * words;
        const uint32_t lanes = (1u << stop * words) - (1u << start * words);
        const vec x = interleave_runs(__builtin_constant_p(lanes) ? load(first) : load_lanes(first, lanes), cells);
        UNROLL for (int i = 0; i < tile; i++) {
            const int from_first_vector = j - i * stride / step * step, first_tap = j - i * stride;
            if (from_first_vector >= 0 && from_first_vector % cells == 0 && first_tap < width)
                sums[i] = multiply_accumulate(ukernel, sums[i], x, load(weights + (first_tap + cells - 1) * LANES));
        }
    }
}

/* Adds the filters of every input channel to a tile, whose first window starts at the column `left`. */
INLINE void add_windows(int tile, int width, int stride, MicroKernel ukernel, const SlidingWindowArgs *args, vec *sums,
                        const WindowRow *row, int64_t left, Range inside) {
    const int64_t row_words = args->columns.input_size * input_cell_words(ukernel);
    const int64_t filter_row_words = filter_row_vectors(width, ukernel) * LANES;
    for (int64_t c = 0; c < (ukernel == UKERNEL_BROADCAST ? args->input_channels : 1); c++) {
        const float *input = row->input + c * args->input_stride + left * input_cell_words(ukernel);
        const float *weights = row->weights + c * args->rows.kernel * filter_row_words;
        for (int64_t tap = 0; tap < row->taps; tap++, input += row_words, weights += filter_row_words) {
            if (integer_cells(ukernel))
                add_integer_taps(tile, width, stride, ukernel, sums, input, weights, inside);
            else
                add_float_taps(tile, width, stride, ukernel, sums, input, weights, inside);
        }
    }
}

/* Computes `tile` outputs of a row from `column` on. A tile that meets no padding skips the bounds checks. */
INLINE void window_tile(int tile, int width, int stride, MicroKernel ukernel, const SlidingWindowArgs *args,
                        const Epilogue *epilogue, const WindowRow *row, int64_t column) {
    const int span = (tile - 1) * stride + filter_row_vectors(width, ukernel);
    const int64_t left = column * stride - args->columns.offset;
    const Range inside = {-left, args->columns.input_size - left};
    vec sums[WIDE_WINDOW_TILE];
    UNROLL for (int i = 0; i < tile; i++) sums[i] = ukernel == UKERNEL_POOL_MAX ? splat(-INFINITY)
                                                    : integer_cells(ukernel)    ? splat(0)
                                                                                : row->bias;
    if (tile == WINDOW_TILE && inside.start <= 0 && inside.stop >= span)
        add_windows(tile, width, stride, ukernel, args, sums, row, left, (Range){0, span});
    else
        add_windows(tile, width, stride, ukernel, args, sums, row, left, inside);
    store_window_tile(tile, integer_cells(ukernel), epilogue, sums, row, column,
                      tile == WINDOW_TILE ? args->columns.output_size - column : tile);
}

/* Computes some rows of a channel block, with windows of `width` columns and the given column stride. */
INLINE void slide_windows(int width, int stride, MicroKernel ukernel, const SlidingWindowArgs *args,
                          const WindowRow *block, Range rows) {
    if (ukernel == UKERNEL_INT8X4_SWAPPED && INT8X4_SUPPORT == INT8X4_NEVER) return;
    /* A wide tile has more sums that do not wait for each other. With a stride, integers would need too many masks. */
    const bool has_wide_tile =
        REGISTERS > WIDE_WINDOW_TILE + WINDOW_MAX_WIDTH && (stride == 1 || !integer_cells(ukernel));
    const Epilogue epilogue = args->epilogue; /* local copies, which stores cannot alias */
    const WindowAxis y = args->rows, x = args->columns;
    const int64_t output_row_words = x.output_size * LANES / max_i64(1, epilogue.channels_per_word);
    for (int64_t number = rows.start; number < rows.stop; number++) {
        const Range taps = taps_inside(y, number);
        WindowRow row = *block;
        row.input += (number * y.stride - y.offset + taps.start) * x.input_size * input_cell_words(ukernel);
        row.weights += taps.start * filter_row_vectors(width, ukernel) * LANES;
        row.output += number * output_row_words;
        row.taps = taps.stop - taps.start;
        int64_t column = 0;
        for (; has_wide_tile && column + WIDE_WINDOW_TILE <= x.output_size; column += WIDE_WINDOW_TILE)
            window_tile(WIDE_WINDOW_TILE, width, stride, ukernel, args, &epilogue, &row, column);
        for (; column < x.output_size; column += WINDOW_TILE)
            window_tile(WINDOW_TILE, width, stride, ukernel, args, &epilogue, &row, column);
    }
}

/* Each micro-kernel with the widths and column strides of its windows. sliding_window.py lists the same. */
#define WINDOW_FORMS(X, ukernel) X(ukernel, 2, 2) X(ukernel, 3, 1) X(ukernel, 3, 2)
#define FILTER_FORMS(X, ukernel)                                                                                       \
    WINDOW_FORMS(X, ukernel) X(ukernel, 4, 2) X(ukernel, 5, 1) X(ukernel, 5, 2) X(ukernel, 7, 1)
#define EVERY_WINDOW(X)                                                                                                \
    FILTER_FORMS(X, LANEWISE)                                                                                          \
    FILTER_FORMS(X, INT16X2) FILTER_FORMS(X, INT8X4_SWAPPED) FILTER_FORMS(X, BROADCAST) WINDOW_FORMS(X, POOL_MAX)
#define DEFINE_WINDOW(ukernel, width, stride)                                                                          \
    static __attribute__((noinline)) void slide_##ukernel##_##width##_##stride(const SlidingWindowArgs *args,          \
                                                                               const WindowRow *block, Range rows) {   \
        slide_windows(width, stride, UKERNEL_##ukernel, args, block, rows);                                            \
    }
#define CHOOSE_WINDOW(name, width, step)                                                                               \
    if (args->ukernel == UKERNEL_##name && args->columns.kernel == width && args->columns.stride == step)              \
        slide = slide_##name##_##width##_##step;

EVERY_WINDOW(DEFINE_WINDOW)

/* Requires: the window is among those above, and the column offset is below its width.
 * Shards divide the channel blocks or, with `split_rows`, the output's rows. */
static void sliding_window_kernel(const void *arguments, const Context *context) {
    const SlidingWindowArgs *args = arguments;
    void (*slide)(const SlidingWindowArgs *, const WindowRow *, Range) = NULL;
    EVERY_WINDOW(CHOOSE_WINDOW)
    Range blocks = {0, args->channel_blocks}, rows = {0, args->rows.output_size};
    Range *divided = args->split_rows ? &rows : &blocks;
    *divided = shard_range(divided->stop, context->shard, context->shards);
    const float *input = address_of(&args->input, context), *weights = address_of(&args->weights, context);
    const float *bias = address_of(&args->bias, context), *scale = address_of(&args->scale, context);
    float *output = address_of(&args->output, context);
    const int64_t input_block_stride = args->ukernel == UKERNEL_BROADCAST ? 0 : args->input_stride;
    for (int64_t b = blocks.start; b < blocks.stop; b++) {
        const WindowRow block = {input + b * input_block_stride,
                                 weights + b * args->weight_stride,
                                 output + b * args->output_stride,
                                 bias ? load(bias + b * LANES) : splat(0),
                                 scale ? load(scale + b * LANES) : splat(1),
                                 0};
        slide(args, &block, rows);
    }
}

/* Lays out integer filters for `add_integer_taps`. Shards divide the channel blocks. */
static void window_filters_kernel(const void *arguments, const Context *context) {
    const WindowFiltersArgs *args = arguments;
    const int cells = integer_cells(args->ukernel), bits = 32 / cells, width = (int)args->columns;
    const uvec own_bits = (uvec)(lane_numbers() % cells * bits);
    const Range shard = shard_range(args->channel_blocks, context->shard, context->shards);
    for (int64_t b = shard.start; b < shard.stop; b++) {
        const float *from = address_of(&args->from, context) + b * args->from_stride;
        float *to = address_of(&args->to, context) + b * args->to_stride;
        for (int64_t row = 0; row < args->rows; row++, from += width * LANES) {
            uvec taps = {0};
            for (int t = 0; t < filter_row_vectors(width, args->ukernel); t++, to += LANES) {
                taps = taps >> bits | (t < width ? (uvec)load(from + t * LANES) >> own_bits << (32 - bits) : (uvec){0});
                store(to, (vec)taps);
            }
        }
    }
}
