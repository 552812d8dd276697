/* Quantization, from floats to words that each hold two channels in 16 bits or four in 8. */
#pragma once

#include "kernels/copy.h"

/* Scales, clamps and rounds to the nearest integer, ties away from zero. For `is_signed`, see below. */
INLINE ivec requantize(vec x, const Epilogue *epilogue, bool is_signed) {
    x = vec_min(splat(epilogue->high), vec_max(splat(epilogue->low), x * epilogue->inverse_scale));
    const vec half = splat(0.49999997f); /* adding 0.5 would round the float just below 0.5 up to 1 */
    if (!is_signed) return __builtin_convertvector(x + half, ivec);
    return __builtin_convertvector(x + (vec)(((ivec)x & INT32_MIN) | (ivec)half), ivec) + epilogue->zero;
}

INLINE bool is_signed_epilogue(const Epilogue *epilogue) { return epilogue->low < 0 || epilogue->zero; }

/* If an epilogue quantizes, this runs STORE(channels per word, is_signed) with constants, and returns. */
#define FOR_QUANTIZATION(epilogue, STORE)                                                                              \
    if ((epilogue).channels_per_word) {                                                                                \
        if ((epilogue).channels_per_word == 2) {                                                                       \
            STORE(2, true)                                                                                             \
        } else if (is_signed_epilogue(&(epilogue))) {                                                                  \
            STORE(4, true)                                                                                             \
        } else {                                                                                                       \
            STORE(4, false)                                                                                            \
        }                                                                                                              \
        return;                                                                                                        \
    }

/* Packs `count` integers into each 32-bit lane, the first in the lowest bits. */
INLINE vec pack_word(const ivec *integers, int count, bool is_signed) {
    const int bits = 32 / count;
    const uint32_t mask = is_signed ? (1u << bits) - 1 : UINT32_MAX;
    uvec word = (uvec)integers[count - 1] << (32 - bits);
    UNROLL for (int k = 0; k < count - 1; k++) word |= ((uvec)integers[k] & mask) << (k * bits);
    return (vec)word;
}

/* Quantizes `count` adjacent floats, padded with zeros to whole vectors.
 * Returns zeros, or a NaN in some lane if a value is not finite. */
INLINE vec quantize_run(float *to, const float *from, int64_t count, int channels_per_word, const Epilogue *epilogue) {
    ivec nonfinite = {0};
    for (; count > 0; count -= LANES, from += LANES, to += LANES / channels_per_word) {
        const vec x = load_upto(from, count);
        nonfinite |= (ivec)(x - x);
        store_narrowed(to, requantize(x, epilogue, true), channels_per_word);
    }
    return (vec)nonfinite;
}

INLINE void quantize_words(const QuantizeArgs *args, const Context *context, int channels_per_word) {
    const float *from = address_of(&args->from, context);
    float *to = address_of(&args->to, context);
    const Epilogue epilogue = args->epilogue;
    ivec integers[4];
    if (args->adjacent) {
        const Range shard = shard_words(args->count, LANES * channels_per_word, context);
        for (int64_t c = 0; c < args->channels; c++)
            quantize_run(to + c * args->to_stride + shard.start / channels_per_word,
                         from + c * args->from_stride + shard.start, shard.stop - shard.start, channels_per_word,
                         &epilogue);
        return;
    }
    const int64_t words = ceil_div(args->channels, channels_per_word);
    const Range shard = shard_range(words, context->shard, context->shards);
    for (int64_t w = shard.start; w < shard.stop; w++) {
        for (int64_t i = 0; i < args->count; i += LANES) {
            UNROLL for (int k = 0; k < channels_per_word;
                        k++) { /* the last channel pads its word; the weights there are zero */
                const float *channel =
                    from + min_i64(w * channels_per_word + k, args->channels - 1) * args->from_stride;
                integers[k] = requantize(load_upto(channel + i, args->count - i), &epilogue, true);
            }
            store_upto(to + w * args->to_stride + i, pack_word(integers, channels_per_word, true), args->count - i);
        }
    }
}

/* Quantizes as the epilogue says.
 * Requires: channels_per_word is 2 or 4, and the two buffers do not overlap.
 * Shards divide the packed channels or, with `adjacent`, the words of each. */
static void quantize_kernel(const void *arguments, const Context *context) {
    const QuantizeArgs *args = arguments;
    if (args->epilogue.channels_per_word == 2)
        quantize_words(args, context, 2);
    else
        quantize_words(args, context, 4);
}

INLINE void quantize_samples(const QuantizeInputArgs *args, const Context *context, int channels_per_word) {
    enum { CHUNK = 256, PITCH = CHUNK + LANES }; /* so many words of each sample wait in L1 to be transposed */
    const Epilogue epilogue = args->epilogue;
    const Range shard = shard_words(ceil_div(args->count, channels_per_word), LANES, context);
    const float *array = context->bases[args->array];
    float *to = address_of(&args->to, context), *waiting = context->scratch;
    vec nonfinite = splat(0);
    for (int lane = 0; lane < context->lanes; lane += LANES)
        for (int64_t w = shard.start; w < shard.stop; w += CHUNK) {
            const int64_t words = min_i64(CHUNK, shard.stop - w), done = w * channels_per_word;
            const int64_t count = min_i64(words * channels_per_word, args->count - done);
            for (int n = 0; n < LANES; n++) {
                const int64_t sample = context->row + min_i64(lane + n, context->valid_lanes - 1);
                const float *row = array + args->count * (context->order ? context->order[sample] : sample);
                nonfinite += quantize_run(waiting + n * PITCH, row + done, count, channels_per_word, &epilogue);
            }
            transpose_matrix(to + w * context->lanes + lane, context->lanes, waiting, PITCH, LANES, words);
        }
    if (args->check_finite && sum_lanes(nonfinite) != 0) report_nonfinite(context);
}

/* Quantizes samples before it transposes them, when they are a quarter or half the size. Lanes without a sample repeat
 * the last one. Requires: blocks of several samples. Shards divide the words of a sample. */
static void quantize_input_kernel(const void *arguments, const Context *context) {
    const QuantizeInputArgs *args = arguments;
    if (args->epilogue.channels_per_word == 2)
        quantize_samples(args, context, 2);
    else
        quantize_samples(args, context, 4);
}
