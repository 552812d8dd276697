/* Windows that slide over one sample, with the result in NCHWc layout. See SlidingWindowArgs in plan.h.
 *
 * The indirect GEMM loads a vector for each multiply-add of a depthwise layer, or of a layer with one vector of output
 * channels. Here a tile is a run of outputs in one row, so that each input is loaded once for all the taps of a
 * filter's row that meet it. */
#pragma once

#include "kernels/igemm.h"

/* One channel block of the output. */
typedef struct {
    const float *input, *weights;
    float *output;
    vec bias, scale;
} WindowBlock;

INLINE bool is_integer_window(MicroKernel ukernel) {
    return ukernel == UKERNEL_INT16X2 || ukernel == UKERNEL_INT8X4_SWAPPED;
}

INLINE int input_cell_words(MicroKernel ukernel) {
    if (is_integer_window(ukernel)) return LANES / (ukernel == UKERNEL_INT16X2 ? 2 : 4);
    return ukernel == UKERNEL_BROADCAST ? 1 : LANES;
}

/* Stores the first `count` sums of a tile, after their epilogue. */
INLINE void store_window_tile(const SlidingWindowArgs *args, bool integers, vec *sums, const WindowBlock *block,
                              int64_t cell, int64_t count) {
#define EACH_OUTPUT UNROLL for (int i = 0; i < WINDOW_TILE; i++) if (i < count)
    const Epilogue epilogue = args->epilogue;
#define STORE_NARROWED(per_word, is_signed)                                                                            \
    EACH_OUTPUT store_narrowed(block->output + (cell + i) * (LANES / per_word),                                        \
                               requantize(sums[i], &epilogue, is_signed), per_word);
    if (integers) {
        EACH_OUTPUT sums[i] = rescale(sums[i], block->scale, block->bias);
        FOR_QUANTIZATION(epilogue, STORE_NARROWED)
    }
    const vec low = splat(epilogue.low), high = splat(epilogue.high);
    EACH_OUTPUT store(block->output + (cell + i) * LANES, vec_min(high, vec_max(low, sums[i])));
#undef STORE_NARROWED
#undef EACH_OUTPUT
}

/* Adds one row of taps to a tile. Of the input cells under the tile, only those in `inside` are read. */
INLINE void add_window_row(int width, int stride, MicroKernel ukernel, vec *sums, const float *input,
                           const float *weights, Range inside) {
    const bool pools = ukernel == UKERNEL_POOL_MAX;
    const int words = input_cell_words(ukernel);
    vec taps[WINDOW_MAX_WIDTH];
    UNROLL for (int t = 0; t < width; t++) if (!pools) taps[t] = in_register(load(weights + t * LANES));
    _Pragma("GCC unroll 32") for (int j = 0; j < (WINDOW_TILE - 1) * stride + width; j++) {
        if (j >= inside.stop) break;
        if (j < width - 1 && j < inside.start) continue;
        const float *cell = input + j * words;
        const vec x = in_register(words == 1       ? splat(*cell)
                                  : words == LANES ? load(cell)
                                                   : load_repeated(cell, LANES / words));
        UNROLL for (int t = j % stride; t < width; t += stride) {
            const int i = (j - t) / stride;
            if (j < t || i >= WINDOW_TILE) continue;
            sums[i] = pools ? maximum(sums[i], x) : multiply_accumulate(ukernel, sums[i], x, taps[t]);
        }
    }
}

/* Adds the rows `taps` of the filters of every input channel to a tile, whose first window starts at `cell`. */
INLINE void add_windows(int width, int stride, MicroKernel ukernel, const SlidingWindowArgs *args, vec *sums,
                        const WindowBlock *block, int64_t cell, Range taps, Range inside) {
    const int64_t row_words = args->columns.input_size * input_cell_words(ukernel);
    for (int64_t c = 0; c < (ukernel == UKERNEL_BROADCAST ? args->input_channels : 1); c++) {
        const float *input = block->input + c * args->input_stride + cell * input_cell_words(ukernel);
        for (int64_t tap = taps.start; tap < taps.stop; tap++)
            add_window_row(width, stride, ukernel, sums, input + tap * row_words,
                           block->weights + (c * args->rows.kernel + tap) * width * LANES, inside);
    }
}

/* Computes some rows of a channel block, with windows of `width` columns and the given column stride. */
INLINE void slide_windows(int width, int stride, MicroKernel ukernel, const SlidingWindowArgs *args,
                          const WindowBlock *where, Range rows) {
    if (ukernel == UKERNEL_INT8X4_SWAPPED && INT8X4_SUPPORT == INT8X4_NEVER) return;
    const bool integers = is_integer_window(ukernel);
    const int span = (WINDOW_TILE - 1) * stride + width;
    const WindowBlock block = *where; /* local copies, which stores cannot alias */
    const WindowAxis y = args->rows, x = args->columns;
    const vec start = ukernel == UKERNEL_POOL_MAX ? splat(-INFINITY) : integers ? splat(0) : block.bias;
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const int64_t top = row * y.stride - y.offset;
        const Range taps = {max_i64(0, -top), min_i64(y.kernel, y.input_size - top)};
        for (int64_t column = 0; column < x.output_size; column += WINDOW_TILE) {
            const int64_t left = column * stride - x.offset, cell = top * x.input_size + left;
            const Range inside = {-left, x.input_size - left};
            vec sums[WINDOW_TILE];
            UNROLL for (int i = 0; i < WINDOW_TILE; i++) sums[i] = start;
            if (inside.start <= 0 && inside.stop >= span)
                add_windows(width, stride, ukernel, args, sums, &block, cell, taps, (Range){0, span});
            else
                add_windows(width, stride, ukernel, args, sums, &block, cell, taps, inside);
            store_window_tile(args, integers, sums, &block, row * x.output_size + column, x.output_size - column);
        }
    }
}

/* Each micro-kernel with the widths and column strides of its windows. sliding_window.py lists the same. */
#define WINDOW_FORMS(X, ukernel) X(ukernel, 2, 2) X(ukernel, 3, 1) X(ukernel, 3, 2)
#define FILTER_FORMS(X, ukernel) WINDOW_FORMS(X, ukernel) X(ukernel, 5, 1) X(ukernel, 5, 2) X(ukernel, 7, 1)
#define EVERY_WINDOW(X)                                                                                                \
    FILTER_FORMS(X, LANEWISE)                                                                                          \
    FILTER_FORMS(X, INT16X2) FILTER_FORMS(X, INT8X4_SWAPPED) FILTER_FORMS(X, BROADCAST) WINDOW_FORMS(X, POOL_MAX)
#define DEFINE_WINDOW(ukernel, width, stride)                                                                          \
    static __attribute__((noinline)) void slide_##ukernel##_##width##_##stride(const SlidingWindowArgs *args,          \
                                                                               const WindowBlock *block, Range rows) { \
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
    void (*slide)(const SlidingWindowArgs *, const WindowBlock *, Range) = NULL;
    EVERY_WINDOW(CHOOSE_WINDOW)
    Range blocks = {0, args->channel_blocks}, rows = {0, args->rows.output_size};
    Range *divided = args->split_rows ? &rows : &blocks;
    *divided = shard_range(divided->stop, context->shard, context->shards);
    const float *input = address_of(&args->input, context), *weights = address_of(&args->weights, context);
    const float *bias = address_of(&args->bias, context), *scale = address_of(&args->scale, context);
    float *output = address_of(&args->output, context);
    const int64_t input_block_stride = args->ukernel == UKERNEL_BROADCAST ? 0 : args->input_stride;
    for (int64_t b = blocks.start; b < blocks.stop; b++) {
        const WindowBlock block = {input + b * input_block_stride, weights + b * args->weight_stride,
                                   output + b * args->output_stride, bias ? load(bias + b * LANES) : splat(0),
                                   scale ? load(scale + b * LANES) : splat(1)};
        slide(args, &block, rows);
    }
}
