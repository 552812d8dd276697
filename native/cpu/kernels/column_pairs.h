/* Pooling and depthwise convolution of one plain sample, in windows of two columns. See ColumnPairsArgs in plan.h. */
#pragma once

/* A vector of outputs: `sum` combined with `taps` rows of pairs of columns. In the last vector of a row, `masks`
 * chooses the lanes of the two input vectors that exist; elsewhere it is null. */
INLINE vec combine_pairs(bool pools, const float *input, const float *weights, vec sum, int64_t taps, int64_t row_words,
                         const ivec *masks) {
    for (int64_t tap = 0; tap < taps; tap++, input += row_words) {
        vec even, odd;
        unzip(masks ? load_masked(input, masks[0]) : load(input),
              masks ? load_masked(input + LANES, masks[1]) : load(input + LANES), &even, &odd);
        sum = pools ? maximum(sum, maximum(even, odd))
                    : mul_add(odd, splat(weights[2 * tap + 1]), mul_add(even, splat(weights[2 * tap]), sum));
    }
    return sum;
}

INLINE void column_pairs(bool pools, const ColumnPairsArgs *args, const Context *context) {
    const WindowAxis y = args->rows, x = args->columns;
    const int tail = (int)(x.output_size % LANES);
    const ivec masks[2] = {first_lanes(2 * tail), first_lanes(2 * tail - LANES)};
    const vec low = splat(args->low), high = splat(args->high);
    const float *bias = address_of(&args->bias, context), *all_weights = address_of(&args->weights, context);
    const float *image = address_of(&args->input, context);
    float *result = address_of(&args->output, context);
    Range channels = {0, args->channels}, rows = {0, y.output_size};
    Range *divided = args->split_rows ? &rows : &channels;
    *divided = shard_range(divided->stop, context->shard, context->shards);
    for (int64_t c = channels.start; c < channels.stop; c++) {
        const float *weights = pools ? NULL : all_weights + c * 2 * y.kernel;
        const vec start = splat(pools ? -INFINITY : bias ? bias[c] : 0);
        const float *input = image + c * args->input_stride + rows.start * y.stride * x.input_size;
        float *output = result + c * args->output_stride + rows.start * x.output_size;
        for (int64_t row = rows.start; row < rows.stop;
             row++, input += y.stride * x.input_size, output += x.output_size) {
#define OUTPUTS(masks)                                                                                                 \
    vec_min(high, vec_max(low, combine_pairs(pools, input + 2 * i, weights, start, y.kernel, x.input_size, masks)))
            int64_t i = 0;
            for (; i + LANES <= x.output_size; i += LANES) store(output + i, OUTPUTS(NULL));
            if (tail) store_partial(output + i, OUTPUTS(masks), tail);
#undef OUTPUTS
        }
    }
}

/* Requires: no window reaches outside the image. Shards divide the channels or, with `split_rows`, the output's rows.
 */
static void column_pairs_kernel(const void *arguments, const Context *context) {
    if (((const ColumnPairsArgs *)arguments)->pools)
        column_pairs(true, arguments, context);
    else
        column_pairs(false, arguments, context);
}
