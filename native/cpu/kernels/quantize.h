/* Quantization, from floats to words that each hold two channels in 16 bits or four in 8. */
#pragma once

#include "kernels/copy.h"

/* Scales, clamps and rounds to the nearest integer, ties away from zero. Only the low 16 bits of each result count.
 * Setting a float's last bit moves a tie away from zero and changes no other result. Adding 1.5 * 2^23 then rounds. */
INLINE ivec requantize(vec x, const Epilogue *epilogue) {
    x = vec_min(splat(epilogue->high), vec_max(splat(epilogue->low), x * epilogue->inverse_scale));
    return (ivec)((vec)((ivec)x | 1) + (0x1.8p23f + (float)epilogue->zero));
}

/* Whether the lower bound is zero, to which narrowing saturates anyway. Functions that are told so by `saturates` skip
 * that clamp. */
INLINE bool saturates_at_zero(const Epilogue *epilogue) { return epilogue->low == 0 && !epilogue->zero; }

/* Requantizes `count` vectors, which are 2 or 4, to the integers that narrowing turns into 16 or 8 bits. */
INLINE void requantize_for_narrowing(ivec *to, const vec *x, int count, const Epilogue *epilogue, bool saturates) {
    const vec half = splat(0.49999997f); /* adding 0.5 would round the float just below 0.5 up to 1 */
    UNROLL for (int k = 0; k < count; k++) to[k] =
        saturates ? __builtin_convertvector(vec_min(splat(epilogue->high), x[k] * epilogue->inverse_scale) + half, ivec)
                  : requantize(x[k], epilogue) & (count == 4 ? 0xFF : 0xFFFF);
}

/* Requantizes `count` vectors into one, in which they follow each other. */
INLINE vec requantize_in_order(const vec *x, int count, const Epilogue *epilogue, bool saturates) {
    ivec integers[4];
    requantize_for_narrowing(integers, x, count, epilogue, saturates);
    return narrow_in_order(integers, count);
}

/* Requantizes `count` vectors into one of words, with the first in the lowest bits. */
INLINE vec requantize_words(const vec *x, int count, const Epilogue *epilogue, bool saturates) {
    if (count == 2) return (vec)(((uvec)requantize(x[0], epilogue) & 0xFFFF) | (uvec)requantize(x[1], epilogue) << 16);
    ivec integers[4];
    requantize_for_narrowing(integers, x, count, epilogue, saturates);
    return narrow_to_words(integers);
}

/* Requantizes four vectors into adjacent words, and stores those of the first `count`. */
INLINE void store_requantized(float *to, const vec *x, int64_t count, int per_word, const Epilogue *epilogue,
                              bool saturates) {
    UNROLL for (int k = 0; k < 4; k += per_word) if (k < count)
        store_upto(to + k * (LANES / per_word), requantize_in_order(x + k, per_word, epilogue, saturates),
                   (count - k) * (LANES / per_word));
}

/* If an epilogue quantizes, this runs STORE(channels per word, saturates) with constants, and returns. */
#define FOR_WORD_SIZE(epilogue, STORE, per_word)                                                                       \
    if ((epilogue).channels_per_word == per_word) {                                                                    \
        if (saturates_at_zero(&(epilogue))) {                                                                          \
            STORE(per_word, true);                                                                                     \
        } else {                                                                                                       \
            STORE(per_word, false);                                                                                    \
        }                                                                                                              \
        return;                                                                                                        \
    }
#define FOR_QUANTIZATION(epilogue, STORE) FOR_WORD_SIZE(epilogue, STORE, 2) FOR_WORD_SIZE(epilogue, STORE, 4)

/* Quantizes `count` adjacent floats, padded with zeros to whole vectors.
 * Returns zeros, or a NaN in some lane if a value is not finite. */
INLINE vec quantize_run(float *to, const float *from, int64_t count, int per_word, const Epilogue *epilogue,
                        bool saturates) {
    vec nonfinite = splat(0), x[4];
    for (; count >= 4 * LANES; count -= 4 * LANES, from += 4 * LANES, to += 4 * LANES / per_word) {
        UNROLL for (int k = 0; k < 4; k++) x[k] = load(from + k * LANES),
                                           nonfinite = mul_add(x[k], splat(0), nonfinite);
        store_requantized(to, x, 4, per_word, epilogue, saturates);
    }
    for (; count > 0; count -= LANES, from += LANES, to += LANES / per_word) {
        x[0] = load_upto(from, count), nonfinite = mul_add(x[0], splat(0), nonfinite);
        store_narrowed(to, requantize(x[0], epilogue), per_word);
    }
    return nonfinite;
}

INLINE void quantize_adjacent(const QuantizeArgs *args, const Context *context, int per_word, bool saturates) {
    const float *from = address_of(&args->from, context);
    float *to = address_of(&args->to, context);
    const Epilogue epilogue = args->epilogue;
    const Range shard = shard_words(args->columns.size, LANES * per_word, context);
    for (int64_t c = 0; c < args->channels; c++)
        quantize_run(to + c * args->to_stride + shard.start / per_word, from + c * args->from_stride + shard.start,
                     shard.stop - shard.start, per_word, &epilogue, saturates);
}

/* The bits of the lanes that lie inside a run of `size` floats, in the vector at its position `i`. */
INLINE uint32_t lanes_inside(int64_t i, int64_t size) {
    const int64_t start = max_i64(0, min_i64(-i, LANES)), stop = max_i64(start, min_i64(size - i, LANES));
    return (1u << stop) - (1u << start);
}

/* Fills `rows` rows of words from those of their channels. Each channel is read `shift` floats further right. */
INLINE void quantize_rows(float *to, const float *const *channels, int64_t rows, PaddedAxis x, int shift, int per_word,
                          const Epilogue *epilogue, bool saturates) {
    for (int64_t i = 0; i < x.padded_size; i += LANES) {
        const int64_t first = i - x.before;
        vec values[4];
        if (first >= 0 && first + (per_word - 1) * shift + LANES <= x.size) {
            for (int64_t row = 0; row < rows; row++) {
                UNROLL for (int k = 0; k < per_word; k++) values[k] =
                    load(channels[k] + row * x.size + first + k * shift);
                store(to + row * x.padded_size + i, requantize_words(values, per_word, epilogue, saturates));
            }
            continue;
        }
        uint32_t lanes[4];
        UNROLL for (int k = 0; k < per_word; k++) lanes[k] = lanes_inside(first + k * shift, x.size);
        for (int64_t row = 0; row < rows; row++) {
            UNROLL for (int k = 0; k < per_word; k++) values[k] =
                load_lanes(channels[k] + row * x.size + first + k * shift, lanes[k]);
            store_upto(to + row * x.padded_size + i, requantize_words(values, per_word, epilogue, saturates),
                       x.padded_size - i);
        }
    }
}

/* The same for one row of one channel, in cells of whole vectors. Each is quantized once, and then shifted from word to
 * word. */
INLINE void quantize_neighbours(float *to, const float *row, PaddedAxis x, int64_t cell, int per_word,
                                const Epilogue *epilogue) {
    const int bits = 32 / per_word;
    for (int64_t lane = 0; lane < cell; lane += LANES) {
        uvec word = {0};
        for (int64_t i = x.padded_size + (per_word - 2) * cell + lane; i >= 0; i -= cell) {
            const bool inside = i >= x.before && i < x.before + x.size;
            const uvec integers = (uvec)requantize(inside ? load(row + i - x.before) : splat(0), epilogue);
            word = word << bits | (integers & ((1u << bits) - 1));
            if (i < x.padded_size) store(to + i, (vec)word);
        }
    }
}

/* Quantizes and pads this shard's rows. `w` counts the result's channels, each of which takes `per_word` inputs. */
INLINE void quantize_planes(const QuantizeArgs *args, const Context *context, int per_word, bool saturates) {
    const float *from = address_of(&args->from, context);
    float *to = address_of(&args->to, context);
    const Epilogue epilogue = args->epilogue;
    const PaddedAxis y = args->rows;
    enum { STRIP_WORDS = 1024 }; /* so much of each channel stays in L1 while its columns are walked */
    const int64_t strip_rows = args->neighbour >= LANES ? 1 : ceil_div(STRIP_WORDS, args->columns.padded_size);
    const Range shard =
        shard_range(ceil_div(args->channels, per_word) * y.padded_size, context->shard, context->shards);
    for (int64_t w = shard.start / y.padded_size; w * y.padded_size < shard.stop; w++) {
        const int64_t stop = min_i64(shard.stop - w * y.padded_size, y.padded_size);
        for (int64_t row = max_i64(shard.start - w * y.padded_size, 0), end; row < stop; row = end) {
            const bool above = row < y.before, below = row >= y.before + y.size;
            end = min_i64(min_i64(row + strip_rows, stop), above ? y.before : below ? stop : y.before + y.size);
            PaddedAxis x = args->columns;
            const float *channels[4]; /* the last channel pads its word; the weights there are zero */
            UNROLL for (int k = 0; k < per_word; k++) channels[k] =
                from + min_i64(w * per_word + k, args->channels - 1) * args->from_stride + (row - y.before) * x.size;
            x.size = above || below ? 0 : x.size;
            float *words = to + w * args->to_stride + row * x.padded_size;
            if (args->neighbour >= LANES)
                quantize_neighbours(words, channels[0], x, args->neighbour, per_word, &epilogue);
            else
                quantize_rows(words, channels, end - row, x, args->neighbour, per_word, &epilogue, saturates);
        }
    }
}

/* Quantizes as the epilogue says.
 * Requires: channels_per_word is 2 or 4, and the two buffers do not overlap.
 * Shards divide the rows of the packed channels or, with `adjacent`, the words of each. */
static void quantize_kernel(const void *arguments, const Context *context) {
    const QuantizeArgs *args = arguments;
#define QUANTIZE(per_word, saturates)                                                                                  \
    if (args->adjacent)                                                                                                \
        quantize_adjacent(args, context, per_word, saturates);                                                         \
    else                                                                                                               \
        quantize_planes(args, context, per_word, saturates)
    FOR_QUANTIZATION(args->epilogue, QUANTIZE)
#undef QUANTIZE
}

INLINE void quantize_samples(const QuantizeInputArgs *args, const Context *context, int channels_per_word,
                             bool saturates) {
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
                nonfinite +=
                    quantize_run(waiting + n * PITCH, row + done, count, channels_per_word, &epilogue, saturates);
            }
            transpose_matrix(to + w * context->lanes + lane, context->lanes, waiting, PITCH, LANES, words);
        }
    if (args->check_finite && sum_lanes(nonfinite) != 0) report_nonfinite(context);
}

/* Quantizes samples before it transposes them, when they are a quarter or half the size. Lanes without a sample repeat
 * the last one. Requires: blocks of several samples. Shards divide the words of a sample. */
static void quantize_input_kernel(const void *arguments, const Context *context) {
    const QuantizeInputArgs *args = arguments;
#define QUANTIZE(per_word, saturates) quantize_samples(args, context, per_word, saturates)
    FOR_QUANTIZATION(args->epilogue, QUANTIZE)
#undef QUANTIZE
}
