/* Every kernel. Each instruction set's file defines ISA and the vector functions, and then includes this.
 * runtime/kernel.h states the contract that all kernels share. */
#pragma once

#include "kernels/elementwise.h"
#include "kernels/batch_norm.h"
#include "kernels/copy.h"
#include "kernels/rows.h"
#include "kernels/roll.h"
#include "kernels/warp.h"
#include "kernels/polyphase.h"
#include "kernels/igemm.h"
#include "kernels/packed_gemm.h"
#include "kernels/sliding_window.h"
#include "kernels/column_pairs.h"
#include "kernels/winograd.h"
#include "kernels/winograd_nchwc.h"
#include "kernels/winograd_1d.h"
#include "kernels/recurrence.h"
#include "kernels/attention.h"
#include "kernels/layer_norm.h"
#include "kernels/separable.h"

INLINE void add_to(float *sum, const float *other, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store(sum + i, load(sum + i) + load(other + i));
}

/* Sums partial results into the first of them, always in the same order, and optionally checks that the sum is finite.
 * Requires: each partial is padded to whole vectors. The padding of the first is overwritten.
 * Shards divide the words. */
static void reduce_partials_kernel(const void *arguments, const Context *context) {
    enum { CHUNK = 128 * LANES }; /* so much of the sum stays in L1 from one partial to the next */
    const ReducePartialsArgs *args = arguments;
    const Range shard = shard_words(args->count, LANES, context);
    const float *remainder = address_of(&args->remainder, context);
    vec nonfinite = splat(0);
    for (int64_t start = shard.start; start < shard.stop; start += CHUNK) {
        float *sum = address_of(&args->sum, context) + start;
        const int64_t count = min_i64(CHUNK, shard.stop - start);
        for (int partial = 1; partial < context->busy_thread_groups * args->partials_per_thread_group; partial++)
            add_to(sum, sum + partial * args->stride, count);
        if (remainder && context->samples < context->batch) add_to(sum, remainder + start, count);
        if (args->check_finite) nonfinite += any_nonfinite(sum, count);
    }
    if (sum_lanes(nonfinite) != 0) report_nonfinite(context);
}

/* An xorshift-multiply integer hash. It must match `_hashed` in reference.py. */
INLINE uvec hash32(uvec bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return bits ^ bits >> 16;
}

/* A counter-based generator: writes numbers that are uniform in (0, 1). Each is a hash of the stream, the step, the
 * salt and the element's index in the whole batch, so it does not depend on the partition. Shards divide the channels.
 */
static void random_kernel(const void *arguments, const Context *context) {
    const RandomArgs *args = arguments;
    const uvec stream = (uvec){0} + (uint32_t)*address_of(&args->stream, context);
    const uvec key = hash32(hash32(hash32(stream) + (uint32_t)*address_of(&args->step, context)) + args->salt);
    const int lanes = args->batched ? context->lanes : 1;
    const uint32_t size = (uint32_t)(args->channels * args->cells), first = (uint32_t)context->sample * size;
    const uvec lane_offsets = (uvec)lane_numbers() * (lanes > 1 ? size : 1);
    const Range shard = shard_range(args->channels, context->shard, context->shards);
    for (int64_t c = shard.start; c < shard.stop; c++) {
        float *to = address_of(&args->to, context) + c * args->channel_stride;
        for (int64_t i = 0, cell = 0, lane = 0; i < args->cells * lanes; i += LANES) {
            const uvec index = lane_offsets + (first + (uint32_t)lane * size + (uint32_t)(c * args->cells + cell));
            const ivec mantissa = (ivec)(hash32(hash32(index) ^ key) >> 9); /* the top 23 bits */
            store_upto(to + i, (__builtin_convertvector(mantissa, vec) + 0.5f) * 0x1p-23f, args->cells * lanes - i);
            lane += LANES;
            if (lane >= lanes) {
                lane = 0;
                cell += lanes > 1 ? 1 : LANES;
            }
        }
    }
}

/* Writes the number of samples in this step, as one float. Requires: one shard. */
static void batch_size_kernel(const void *arguments, const Context *context) {
    *address_of(arguments, context) = (float)context->batch;
}

const Isa ISA = {
    .info = {ISA_NAME,
             LANES,
             REGISTERS,
             INT8X4_SUPPORT,
             {{EVERY_MR(MAX_NR, COUNT_FLOAT)}, {EVERY_MR(MAX_NR, COUNT_INTEGER)}}},
    .kernels =
        {
            [KERNEL_IGEMM] = igemm_kernel,
            [KERNEL_PACK_PANELS] = pack_panels_kernel,
            [KERNEL_PACKED_GEMM] = packed_gemm_kernel,
            [KERNEL_CHECK_PACKED_GEMM] = check_packed_gemm_kernel,
            [KERNEL_WINOGRAD_FILTERS] = winograd_filters_kernel,
            [KERNEL_WINOGRAD] = winograd_kernel,
            [KERNEL_WINOGRAD_GRADIENT] = winograd_gradient_kernel,
            [KERNEL_WINOGRAD_NCHWC_FILTERS] = winograd_nchwc_filters_kernel,
            [KERNEL_WINOGRAD_NCHWC] = winograd_nchwc_kernel,
            [KERNEL_WINOGRAD_1D_FILTERS] = winograd_1d_filters_kernel,
            [KERNEL_WINOGRAD_1D] = winograd_1d_kernel,
            [KERNEL_SLIDING_WINDOW] = sliding_window_kernel,
            [KERNEL_WINDOW_FILTERS] = window_filters_kernel,
            [KERNEL_COLUMN_PAIRS] = column_pairs_kernel,
            [KERNEL_ELEMENTWISE] = elementwise_kernel,
            [KERNEL_COPY] = copy_kernel,
            [KERNEL_CLEAR] = clear_kernel,
            [KERNEL_POLYPHASE] = polyphase_kernel,
            [KERNEL_PACK_INPUT] = pack_input_kernel,
            [KERNEL_QUANTIZE_INPUT] = quantize_input_kernel,
            [KERNEL_UNPACK_OUTPUT] = unpack_output_kernel,
            [KERNEL_REDUCE_PARTIALS] = reduce_partials_kernel,
            [KERNEL_TAKE_ROWS] = take_rows_kernel,
            [KERNEL_ADD_ROWS] = add_rows_kernel,
            [KERNEL_WARP] = warp_kernel,
            [KERNEL_ROLL_LANES] = roll_lanes_kernel,
            [KERNEL_ROLL_EDGE] = roll_edge_kernel,
            [KERNEL_STEP_ROWS] = step_rows_kernel,
            [KERNEL_RECURRENCE] = recurrence_kernel,
            [KERNEL_RECURRENCE_GRADIENT] = recurrence_gradient_kernel,
            [KERNEL_ATTENTION] = attention_kernel,
            [KERNEL_ATTENTION_GRADIENT] = attention_gradient_kernel,
            [KERNEL_LAYER_NORM] = layer_norm_kernel,
            [KERNEL_LAYER_NORM_GRADIENT] = layer_norm_gradient_kernel,
            [KERNEL_RANDOM] = random_kernel,
            [KERNEL_QUANTIZE] = quantize_kernel,
            [KERNEL_MOMENTS] = moments_kernel,
            [KERNEL_MERGE_MOMENTS] = merge_moments_kernel,
            [KERNEL_DEPTHWISE] = depthwise_kernel,
            [KERNEL_POINTWISE] = pointwise_kernel,
            [KERNEL_BATCH_SIZE] = batch_size_kernel,
        },
    .fma_loop = fma_loop,
};
