/* Quantizing: floats to words that each hold two channels as int16, or four as int8. */
#pragma once

enum { LIMIT = 127 };

/* The nearest whole number within bounds, ties away from zero. */
INLINE ivec to_steps(vec x, float low, float high, bool has_sign) {
    x = at_most(splat(high), at_least(splat(low), x));
    const vec half = splat(0.49999997f); /* 0.5 would carry the number just below it up to 1 */
    return __builtin_convertvector(x + (has_sign ? (vec)(((ivec)x & INT32_MIN) | (ivec)half) : half), ivec);
}

INLINE vec pack(const ivec *steps, int count, bool has_sign) {
    const int bits = 32 / count;
    const uint32_t mask = has_sign ? (1u << bits) - 1 : UINT32_MAX;
    uvec word = (uvec)steps[count - 1] << (32 - bits);
    UNROLL for (int k = 0; k < count - 1; k++) word |= ((uvec)steps[k] & mask) << (k * bits);
    return (vec)word;
}

INLINE void quantize_words(const Quantize *q, const Context *at, int packs) {
    const float *from = locate(&q->from, at);
    float *to = locate(&q->to, at);
    const int64_t words = ceil_div(q->channels, packs);
    ivec steps[4];
    if (q->from_stride == 1) { /* a plain vector: neighbours share a word */
        const Range mine = share_words(words, LANES, at);
        for (int64_t w = mine.start; w < mine.stop; w += LANES) {
            vec x[4];
            UNROLL for (int k = 0; k < packs; k++) {
                const int64_t first = least(w * packs + k * LANES, q->channels);
                x[k] = load_upto(from + first, q->channels - first);
            }
            interleave(x, packs, true);
            UNROLL for (int k = 0; k < packs; k++) steps[k] = to_steps(x[k] * q->inverse, -LIMIT, LIMIT, true);
            store_upto(to + w, pack(steps, packs, true), words - w);
        }
        return;
    }
    const Range mine = share(words, at->part, at->parts);
    for (int64_t w = mine.start; w < mine.stop; w++) {
        for (int64_t i = 0; i < q->count; i += LANES) {
            UNROLL for (int k = 0; k < packs; k++) { /* the last channel fills up a word; its weights there are zero */
                const float *plane = from + least(w * packs + k, q->channels - 1) * q->from_stride;
                steps[k] = to_steps(load_upto(plane + i, q->count - i) * q->inverse, -LIMIT, LIMIT, true);
            }
            store_upto(to + w * q->to_stride + i, pack(steps, packs, true), q->count - i);
        }
    }
}

static void quantize(const void *arguments, const Context *at) {
    const Quantize *q = arguments;
    if (q->packs == 2)
        quantize_words(q, at, 2);
    else
        quantize_words(q, at, 4);
}
