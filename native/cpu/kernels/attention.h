/* Scaled dot-product attention and its gradients. See AttentionArgs in plan.h.
 *
 * One head of one sample is computed at a time, for a tile of queries that lie across the lanes. The scores of a tile
 * never leave the cache, and the gradient computes them again, as in FlashAttention. A causal tile ends at the last key
 * that it sees. */
#pragma once

#include <float.h>

#include "kernels/strided_gemm.h"

enum { QUERY_TILE = ATTENTION_TILE_VECTORS * LANES };

/* One head of one sample, as matrices of (features, steps) whose rows are `stride` words apart. */
typedef struct {
    float *tensors[ATTENTION_TENSORS];
    float *weights, *d_scores; /* (keys, QUERY_TILE) */
    float *transposed;         /* (QUERY_TILE, stride) */
    const float *mask;         /* null, or a value for each key, `mask_stride` words apart */
    int64_t mask_stride;
} Head;

/* Turns one vector of each of `keys` rows of scores into the numerators of their softmax, and returns the reciprocals
 * of the denominators. The first lane holds query number `query`. A query that sees no key gets zeros. */
INLINE vec softmax_numerators(const AttentionArgs *args, const Head *head, float *scores, int64_t keys, int64_t query) {
    enum { CHAINS = 4 };
    const int64_t seen = args->causal ? min_i64(keys, query + LANES) : keys;
    for (int64_t key = query + 1; args->causal && key < seen; key++)
        store(scores + key * QUERY_TILE,
              vec_select(first_lanes(key - query), splat(-INFINITY), load(scores + key * QUERY_TILE)));
    for (int64_t key = 0; head->mask && key < seen; key++)
        if (!(head->mask[key * head->mask_stride] > 0)) store(scores + key * QUERY_TILE, splat(-INFINITY));

    vec largest[CHAINS], sum = splat(0);
    UNROLL for (int i = 0; i < CHAINS; i++) largest[i] = splat(-FLT_MAX);
    for (int64_t key = 0; key < seen; key += CHAINS)
        UNROLL for (int i = 0; i < CHAINS; i++) largest[i] =
            vec_max(largest[i], load(scores + min_i64(key + i, seen - 1) * QUERY_TILE));
    const vec shift = vec_max(vec_max(largest[0], largest[1]), vec_max(largest[2], largest[3]));
    const float scale = args->scale;
    for (int64_t key = 0; key < seen; key++) {
        const vec numerator = vec_exp((load(scores + key * QUERY_TILE) - shift) * scale);
        store(scores + key * QUERY_TILE, numerator);
        sum += numerator;
    }
    for (int64_t key = seen; key < keys; key++) store(scores + key * QUERY_TILE, splat(0));
    return zero_unless(sum != 0, 1 / sum);
}

/* Normalizes one vector of each row of `weights`, and turns the gradients of those into the gradients of the scores. */
INLINE void softmax_gradient(float *weights, float *gradients, vec reciprocal, int64_t keys, float scale) {
    vec mean = splat(0);
    for (int64_t at = 0; at < keys * QUERY_TILE; at += QUERY_TILE) mean += load(weights + at) * load(gradients + at);
    mean *= reciprocal;
    for (int64_t at = 0; at < keys * QUERY_TILE; at += QUERY_TILE) {
        const vec weight = load(weights + at) * reciprocal;
        store(weights + at, weight);
        store(gradients + at, weight * scale * (load(gradients + at) - mean));
    }
}

/* Computes the result or, if `backward`, the gradients for the queries from `first` on that fit a tile. */
static void attend_tile(const AttentionArgs *args, const Head *head, int64_t first, bool backward) {
    const int64_t queries = min_i64(QUERY_TILE, args->queries - first), size = args->head_size, stride = args->stride;
    /* A causal tile takes whole vectors of keys. The keys' gradients are stored as whole vectors, so a partial one
     * would add its padding to the keys that follow. */
    const int64_t keys = args->causal ? min_i64(args->keys, first + ceil_div(queries, LANES) * LANES) : args->keys;
    float *query = head->tensors[ATTENTION_QUERY] + first, *result = head->tensors[ATTENTION_RESULT] + first;
    float *key = head->tensors[ATTENTION_KEY], *value = head->tensors[ATTENTION_VALUE];
    const Matrix weights = vector_rows(head->weights, QUERY_TILE), d_scores = vector_rows(head->d_scores, QUERY_TILE);

    vec reciprocals[ATTENTION_TILE_VECTORS];
    multiply(weights, ZERO_MATRIX, scalar_columns(key, stride), vector_rows(query, stride), keys, queries, size);
    for (int64_t at = 0; at < queries; at += LANES)
        reciprocals[at / LANES] = softmax_numerators(args, head, weights.data + at, keys, first + at);
    if (!backward) {
        multiply(vector_rows(result, stride), ZERO_MATRIX, scalar_rows(value, stride), weights, size, queries, keys);
        for (int64_t at = 0; at < queries; at += LANES)
            for (float *row = result + at; row != result + at + size * stride; row += stride)
                store(row, load(row) * reciprocals[at / LANES]);
        return;
    }

    multiply(d_scores, ZERO_MATRIX, scalar_columns(value, stride), vector_rows(result, stride), keys, queries, size);
    for (int64_t at = 0; at < queries; at += LANES)
        softmax_gradient(weights.data + at, d_scores.data + at, reciprocals[at / LANES], keys, args->scale);
    multiply(vector_rows(head->tensors[ATTENTION_D_QUERY] + first, stride), ZERO_MATRIX, scalar_rows(key, stride),
             d_scores, size, queries, keys);

    /* These two sum over the queries, so they need the keys across the lanes. */
    const Matrix transposed = vector_rows(head->transposed, stride);
    const Matrix d_key = vector_rows(head->tensors[ATTENTION_D_KEY], stride);
    const Matrix d_value = vector_rows(head->tensors[ATTENTION_D_VALUE], stride);
    transpose_matrix(transposed.data, stride, d_scores.data, QUERY_TILE, keys, queries);
    multiply(d_key, d_key, scalar_rows(query, stride), transposed, size, keys, queries);
    transpose_matrix(transposed.data, stride, weights.data, QUERY_TILE, keys, queries);
    multiply(d_value, d_value, scalar_rows(result, stride), transposed, size, keys, queries);
}

/* Copies one head of a tensor, for up to LANES samples from `lane` on, to their `matrices` or back. */
static void move_head(const AttentionArgs *args, AttentionTensor which, int64_t head, int lane, float *matrices,
                      bool to_matrices, const Context *context) {
    const bool of_keys = which == ATTENTION_KEY || which == ATTENTION_VALUE || which >= ATTENTION_D_KEY;
    const int64_t steps = of_keys ? args->keys : args->queries, channel_stride = args->channel_strides[which];
    const int64_t samples = min_i64(LANES, context->valid_lanes - lane);
    float *channel = address_of(args->tensors + which, context) + head * args->head_size * channel_stride;
    for (int64_t i = 0; i < args->head_size; i++, channel += channel_stride, matrices += args->stride) {
        if (context->lanes == 1) {
            copy_run(to_matrices ? matrices : channel, to_matrices ? channel : matrices, steps);
        } else if (to_matrices) {
            transpose_matrix(matrices, args->sample_stride, channel + lane, context->lanes, steps, samples);
        } else {
            transpose_matrix(channel + lane, context->lanes, matrices, args->sample_stride, samples, steps);
            if (!lane) clear_empty_lanes(channel, steps, context);
        }
    }
}

/* Either pass for this shard's heads. A vector of samples is transposed into the scratch space at a time. */
static void attend(const AttentionArgs *args, bool backward, const Context *context) {
    const int inputs = backward ? ATTENTION_D_QUERY : ATTENTION_RESULT,
              count = backward ? ATTENTION_TENSORS : inputs + 1;
    const int64_t matrix_words = args->head_size * args->stride, tile_words = QUERY_TILE * args->stride;
    float *scratch = address_of(&args->scratch, context), *matrices = scratch + ATTENTION_TILES * tile_words;
    const float *mask = address_of(&args->mask, context);
    Head head = {{NULL}, scratch, scratch + tile_words, scratch + 2 * tile_words, NULL, context->lanes};
    const Range heads = shard_range(args->heads, context->shard, context->shards);
    for (int64_t number = heads.start; number < heads.stop; number++) {
        for (int lane = 0; lane < context->valid_lanes; lane += LANES) {
            for (int i = 0; i < inputs; i++)
                move_head(args, i, number, lane, matrices + i * matrix_words, true, context);
            for (int sample = 0; sample < min_i64(LANES, context->valid_lanes - lane); sample++) {
                for (int i = 0; i < count; i++)
                    head.tensors[i] = matrices + sample * args->sample_stride + i * matrix_words;
                head.mask = mask ? mask + lane + sample : NULL;
                for (int i = ATTENTION_D_KEY; i < count; i++)
                    memset(head.tensors[i], 0, (size_t)matrix_words * sizeof(float));
                for (int64_t first = 0; first < args->queries; first += QUERY_TILE)
                    attend_tile(args, &head, first, backward);
            }
            for (int i = inputs; i < count; i++)
                move_head(args, i, number, lane, matrices + i * matrix_words, false, context);
        }
    }
}

/* Writes the result. Lanes without a sample become zero. Shards divide the heads. */
static void attention_kernel(const void *arguments, const Context *context) { attend(arguments, false, context); }
/* Writes the gradients of the query, the key and the value in the same way. The tensor ATTENTION_RESULT then holds the
 * gradient of the result. */
static void attention_gradient_kernel(const void *arguments, const Context *context) {
    attend(arguments, true, context);
}
