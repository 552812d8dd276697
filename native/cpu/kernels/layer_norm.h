/* Layer norm over the channels, and its gradients. See LayerNormArgs in plan.h.
 *
 * A strip of cells goes through all passes while it is in L1. The statistics come from the corrected two-pass
 * algorithm, as in ops/normalization.py, and the backward pass computes them again. */
#pragma once

enum { STRIP_VECTORS = 4 };

#define EACH_OF_STRIP UNROLL for (int i = 0; i < vectors; i++)

/* Computes `vectors` vectors of every channel from word `start` on, of which the last has `count` words. `sums` has two
 * vectors for each channel, which the backward pass adds the gradients of the scale and the shift to. */
INLINE void normalize_strip(int vectors, bool backward, const LayerNormArgs *args, int64_t start, int64_t count,
                            unaligned_vec *sums, const Context *context) {
    const float *x = address_of(&args->x, context) + start, *dy = backward ? address_of(&args->dy, context) + start : x;
    const float *scale = address_of(&args->scale, context), *shift = address_of(&args->shift, context);
    float *result = address_of(&args->result, context) + start;
    const int64_t channels = args->channels, x_stride = args->x_stride, dy_stride = args->dy_stride;
    const int64_t result_stride = args->result_stride;
    const float share = 1 / (float)channels;
    ivec used[STRIP_VECTORS];
    EACH_OF_STRIP used[i] =
        first_lanes(context->lanes == 1 ? count : context->valid_lanes - (start + i * LANES) % context->lanes);
#define LOAD_ROW(tensor) load_upto(tensor + c * tensor##_stride + i * LANES, count)

    /* `estimate` is the first pass's mean of x, and `correction` the mean of what is left after subtracting it.
     * `inverse_std` holds the sum of squares until the second pass is over. */
    vec estimate[STRIP_VECTORS] = {{0}}, correction[STRIP_VECTORS] = {{0}}, inverse_std[STRIP_VECTORS] = {{0}};
    vec mean[STRIP_VECTORS] = {{0}}, slope[STRIP_VECTORS] = {{0}}; /* of the gradient, and of it times the output */
    for (int64_t c = 0; c < channels; c++) EACH_OF_STRIP estimate[i] += LOAD_ROW(x);
    EACH_OF_STRIP estimate[i] *= share;
    for (int64_t c = 0; c < channels; c++) {
        EACH_OF_STRIP {
            const vec residual = LOAD_ROW(x) - estimate[i];
            correction[i] += residual;
            inverse_std[i] = mul_add(residual, residual, inverse_std[i]);
            if (!backward) continue;
            const vec gradient = LOAD_ROW(dy) * scale[c];
            mean[i] += gradient;
            slope[i] = mul_add(gradient, residual, slope[i]);
        }
    }
    EACH_OF_STRIP {
        correction[i] *= share;
        const vec variance = vec_max(splat(0), inverse_std[i] * share - correction[i] * correction[i]);
        inverse_std[i] = 1 / vec_sqrt(variance + args->epsilon);
        mean[i] *= share;
        slope[i] = (slope[i] * share - mean[i] * correction[i]) * inverse_std[i];
    }

    for (int64_t c = 0; c < channels; c++) {
        const vec gain = splat(scale[c]), offset = backward ? gain : splat(shift[c]);
        vec d_scale = splat(0), d_shift = splat(0);
        EACH_OF_STRIP {
            const vec standard = zero_unless(used[i], (LOAD_ROW(x) - estimate[i] - correction[i]) * inverse_std[i]);
            vec value = mul_add(standard, gain, offset);
            if (backward) {
                const vec gradient = zero_unless(used[i], LOAD_ROW(dy));
                d_scale = mul_add(gradient, standard, d_scale), d_shift += gradient;
                value = (gradient * gain - mul_add(standard, slope[i], mean[i])) * inverse_std[i];
            }
            store_upto(result + c * result_stride + i * LANES, zero_unless(used[i], value), count);
        }
        if (backward) sums[2 * c] += d_scale, sums[2 * c + 1] += d_shift;
    }
#undef LOAD_ROW
}

#undef EACH_OF_STRIP

INLINE void normalize_shard(bool backward, const LayerNormArgs *args, unaligned_vec *sums, const Context *context) {
    const Range shard = shard_words(args->count, LANES, context);
    int64_t start = shard.start;
    for (; start + STRIP_VECTORS * LANES <= shard.stop; start += STRIP_VECTORS * LANES)
        normalize_strip(STRIP_VECTORS, backward, args, start, LANES, sums, context);
    for (; start < shard.stop; start += LANES)
        normalize_strip(1, backward, args, start, shard.stop - start, sums, context);
}

/* Writes the normalized, scaled and shifted x. Lanes without a sample become zero. Shards divide the cells. */
static void layer_norm_kernel(const void *arguments, const Context *context) {
    normalize_shard(false, arguments, NULL, context);
}

/* Writes the gradient of x in the same way. Each shard adds those of the scale and the shift to partial sums of its
 * own, which the thread group's first round starts afresh. */
static void layer_norm_gradient_kernel(const void *arguments, const Context *context) {
    const LayerNormArgs *args = arguments;
    unaligned_vec *sums = (unaligned_vec *)address_of(&args->scratch, context);
    memset(sums, 0, 2 * (size_t)args->channels * sizeof(vec));
    normalize_shard(true, args, sums, context);
    float *d_scale = address_of(&args->d_scale, context), *d_shift = address_of(&args->d_shift, context);
    for (int64_t c = 0; c < args->channels; c++) {
        const vec4 both = sum_lanes4(sums[2 * c], sums[2 * c + 1], sums[2 * c], sums[2 * c + 1]);
        d_scale[c] = both[0] + (context->round ? d_scale[c] : 0);
        d_shift[c] = both[1] + (context->round ? d_shift[c] : 0);
    }
}
