/* Kernels that give each sample the values of its neighbour in the batch. See RollArgs in plan.h. */
#pragma once

/* Moves the samples of a block by one lane, and saves the one that leaves it in `edge`. Lanes without a sample become
 * zero. Shards divide the channels. */
static void roll_lanes_kernel(const void *arguments, const Context *context) {
    const RollArgs *args = arguments;
    const int lanes = context->lanes, valid = context->valid_lanes;
    const int64_t words = args->cells * lanes;
    const Range shard = shard_range(args->channels, context->shard, context->shards);
    for (int64_t c = shard.start; c < shard.stop; c++) {
        const float *from = address_of(&args->from, context) + c * args->from_stride;
        float *to = address_of(&args->to, context) + c * args->to_stride;
        float *edge = address_of(&args->edge, context) + c * args->cells;
        if (lanes == 1) {
            copy_run(edge, from, words);
            continue;
        }
        copy_strided(edge, 1, from + (args->step > 0 ? 0 : valid - 1), lanes, args->cells);
        copy_run(to + (args->step < 0), from + (args->step > 0), words - 1);
        for (int64_t i = 0; valid < lanes && i < words; i += lanes)
            memset(to + i + valid, 0, (size_t)(lanes - valid) * sizeof(float));
    }
}

/* Fills the lane that `roll_lanes_kernel` left open, from the neighbouring block's edge. Requires: that kernel ran in
 * an earlier stage. Shards divide the channels. */
static void roll_edge_kernel(const void *arguments, const Context *context) {
    const RollArgs *args = arguments;
    const int64_t blocks = ceil_div(context->samples, context->lanes);
    const int64_t number = (context->block + args->step + blocks) % blocks;
    Context neighbour = *context;
    neighbour.thread_group = (int)(number % args->thread_groups);
    neighbour.slot = number / args->thread_groups;
    const Range shard = shard_range(args->channels, context->shard, context->shards);
    for (int64_t c = shard.start; c < shard.stop; c++) {
        const float *edge = address_of(&args->edge, &neighbour) + c * args->cells;
        float *to = address_of(&args->to, context) + c * args->to_stride;
        if (context->lanes == 1)
            copy_run(to, edge, args->cells);
        else
            copy_strided(to + (args->step > 0 ? context->valid_lanes - 1 : 0), context->lanes, edge, 1, args->cells);
    }
}
