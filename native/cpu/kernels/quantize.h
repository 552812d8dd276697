/* Quantization, from floats to words that each hold two channels in 16 bits or four in 8. */
#pragma once

/* Clamps to [low, high] and rounds to the nearest integer, ties away from zero. Without `is_signed`, low >= 0. */
INLINE ivec round_to_int8(vec x, float low, float high, bool is_signed) {
    x = vec_min(splat(high), vec_max(splat(low), x));
    const vec half = splat(0.49999997f); /* adding 0.5 would round the float just below 0.5 up to 1 */
    return __builtin_convertvector(x + (is_signed ? (vec)(((ivec)x & INT32_MIN) | (ivec)half) : half), ivec);
}

/* Packs `count` integers into each 32-bit lane, the first in the lowest bits. */
INLINE vec pack_word(const ivec *integers, int count, bool is_signed) {
    const int bits = 32 / count;
    const uint32_t mask = is_signed ? (1u << bits) - 1 : UINT32_MAX;
    uvec word = (uvec)integers[count - 1] << (32 - bits);
    UNROLL for (int k = 0; k < count - 1; k++) word |= ((uvec)integers[k] & mask) << (k * bits);
    return (vec)word;
}

INLINE void quantize_words(const QuantizeArgs *args, const Context *context, int channels_per_word) {
    const float *from = address_of(&args->from, context);
    float *to = address_of(&args->to, context);
    const int64_t words = ceil_div(args->channels, channels_per_word);
    const float low = args->low, high = args->high;
    ivec integers[4];
    if (args->from_stride == 1) { /* one value in each channel, so adjacent values share a word */
        const Range shard = shard_words(words, LANES, context);
        for (int64_t w = shard.start; w < shard.stop; w += LANES) {
            vec x[4];
            UNROLL for (int k = 0; k < channels_per_word; k++) {
                const int64_t first = min_i64(w * channels_per_word + k * LANES, args->channels);
                x[k] = load_upto(from + first, args->channels - first);
            }
            interleave(x, channels_per_word, true);
            UNROLL for (int k = 0; k < channels_per_word; k++) integers[k] =
                round_to_int8(x[k] * args->inverse_scale, low, high, true);
            store_upto(to + w, pack_word(integers, channels_per_word, true), words - w);
        }
        return;
    }
    const Range shard = shard_range(words, context->shard, context->shards);
    for (int64_t w = shard.start; w < shard.stop; w++) {
        for (int64_t i = 0; i < args->count; i += LANES) {
            UNROLL for (int k = 0; k < channels_per_word;
                        k++) { /* the last channel pads its word; the weights there are zero */
                const float *channel =
                    from + min_i64(w * channels_per_word + k, args->channels - 1) * args->from_stride;
                integers[k] =
                    round_to_int8(load_upto(channel + i, args->count - i) * args->inverse_scale, low, high, true);
            }
            store_upto(to + w * args->to_stride + i, pack_word(integers, channels_per_word, true), args->count - i);
        }
    }
}

/* Writes round(clamp(from * inverse_scale, low, high)), with `channels_per_word` consecutive channels in each word.
 * Requires: channels_per_word is 2 or 4, and the two buffers do not overlap.
 * Shards divide the packed channels. */
static void quantize_kernel(const void *arguments, const Context *context) {
    const QuantizeArgs *args = arguments;
    if (args->channels_per_word == 2)
        quantize_words(args, context, 2);
    else
        quantize_words(args, context, 4);
}
