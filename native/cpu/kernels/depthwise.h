/* Depthwise convolution of one sample in NCHWc layout. See DepthwiseArgs in plan.h.
 *
 * The indirect GEMM loads a vector for each multiply-add of a depthwise layer. Here a tile is a run of outputs in one
 * row, so that each input vector is loaded once for all the taps of a filter's row that meet it. */
#pragma once

#include "kernels/igemm.h"

/* One channel block. */
typedef struct {
    const float *input, *weights;
    float *output;
    vec bias, scale;
} DepthwiseBlock;

/* Stores the first `count` sums of a tile, after their epilogue. */
INLINE void store_depthwise_tile(const DepthwiseArgs *args, bool integers, vec *sums, const DepthwiseBlock *block,
                                 int64_t cell, int64_t count) {
#define EACH_OUTPUT UNROLL for (int i = 0; i < DEPTHWISE_TILE; i++) if (i < count)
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
INLINE void add_depthwise_row(int width, int stride, MicroKernel ukernel, vec *sums, const float *input,
                              const float *weights, Range inside) {
    const int per_word = ukernel == UKERNEL_LANEWISE ? 1 : ukernel == UKERNEL_INT16X2 ? 2 : 4;
    vec taps[DEPTHWISE_MAX_WIDTH];
    UNROLL for (int t = 0; t < width; t++) taps[t] = in_register(load(weights + t * LANES));
    _Pragma("GCC unroll 32") for (int j = 0; j < (DEPTHWISE_TILE - 1) * stride + width; j++) {
        if (j >= inside.stop) break;
        if (j < width - 1 && j < inside.start) continue;
        const float *cell = input + j * (LANES / per_word);
        const vec x = in_register(per_word == 1 ? load(cell) : load_repeated(cell, per_word));
        UNROLL for (int t = j % stride; t < width; t += stride) {
            const int i = (j - t) / stride;
            if (j >= t && i < DEPTHWISE_TILE) sums[i] = multiply_accumulate(ukernel, sums[i], x, taps[t]);
        }
    }
}

/* Computes some rows of a channel block, with filters of `width` columns and the given column stride. */
INLINE void depthwise_rows(int width, int stride, MicroKernel ukernel, const DepthwiseArgs *args,
                           const DepthwiseBlock *where, Range rows) {
    if (ukernel == UKERNEL_INT8X4_SWAPPED && INT8X4_SUPPORT == INT8X4_NEVER) return;
    const bool integers = ukernel != UKERNEL_LANEWISE;
    const int cell_words = !integers ? LANES : ukernel == UKERNEL_INT16X2 ? LANES / 2 : LANES / 4;
    const int span = (DEPTHWISE_TILE - 1) * stride + width;
    const DepthwiseBlock block = *where; /* local copies, which stores cannot alias */
    const DepthwiseAxis y = args->rows, x = args->columns;
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const int64_t top = row * y.stride - y.offset;
        const Range taps = {max_i64(0, -top), min_i64(y.kernel, y.input_size - top)};
        for (int64_t column = 0; column < x.output_size; column += DEPTHWISE_TILE) {
            const int64_t left = column * stride - x.offset, cell = row * x.output_size + column;
            const Range inside = {-left, x.input_size - left};
            const float *input = block.input + ((top + taps.start) * x.input_size + left) * cell_words;
            vec sums[DEPTHWISE_TILE];
            UNROLL for (int i = 0; i < DEPTHWISE_TILE; i++) sums[i] = integers ? splat(0) : block.bias;
            if (inside.start <= 0 && inside.stop >= span)
                for (int64_t tap = taps.start; tap < taps.stop; tap++, input += x.input_size * cell_words)
                    add_depthwise_row(width, stride, ukernel, sums, input, block.weights + tap * width * LANES,
                                      (Range){0, span});
            else
                for (int64_t tap = taps.start; tap < taps.stop; tap++, input += x.input_size * cell_words)
                    add_depthwise_row(width, stride, ukernel, sums, input, block.weights + tap * width * LANES, inside);
            store_depthwise_tile(args, integers, sums, &block, cell, x.output_size - column);
        }
    }
}

/* The widths and column strides of filters. depthwise.py lists the same. */
#define EVERY_DEPTHWISE_FORM(X) X(2, 2) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1)

/* Requires: the filter's width and column stride are among the forms above, and the column offset is below its width.
 * Shards divide the channel blocks or, with `split_rows`, the output's rows. */
static void depthwise_kernel(const void *arguments, const Context *context) {
    const DepthwiseArgs *args = arguments;
    Range blocks = {0, args->channel_blocks}, rows = {0, args->rows.output_size};
    Range *divided = args->split_rows ? &rows : &blocks;
    *divided = shard_range(divided->stop, context->shard, context->shards);
    const float *input = address_of(&args->input, context), *weights = address_of(&args->weights, context);
    const float *bias = address_of(&args->bias, context), *scale = address_of(&args->scale, context);
    float *output = address_of(&args->output, context);
    for (int64_t b = blocks.start; b < blocks.stop; b++) {
        const DepthwiseBlock block = {input + b * args->input_stride, weights + b * args->weight_stride,
                                      output + b * args->output_stride, bias ? load(bias + b * LANES) : splat(0),
                                      scale ? load(scale + b * LANES) : splat(1)};
#define RUN_FORM(width, step)                                                                                          \
    if (args->columns.kernel == width && args->columns.stride == step) {                                               \
        if (args->ukernel == UKERNEL_LANEWISE) depthwise_rows(width, step, UKERNEL_LANEWISE, args, &block, rows);      \
        if (args->ukernel == UKERNEL_INT16X2) depthwise_rows(width, step, UKERNEL_INT16X2, args, &block, rows);        \
        if (args->ukernel == UKERNEL_INT8X4_SWAPPED)                                                                   \
            depthwise_rows(width, step, UKERNEL_INT8X4_SWAPPED, args, &block, rows);                                   \
    }
        EVERY_DEPTHWISE_FORM(RUN_FORM)
#undef RUN_FORM
    }
}
