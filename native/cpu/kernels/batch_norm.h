/* Batch norm's statistics in one pass over memory. Each chunk uses the shifted-data algorithm in float, and chunks are
 * merged in double. */
#pragma once

enum { MOMENTS_CHUNK_WORDS = 4096, NCHWC_CHUNK_CELLS = 256, CENTRE_FRACTION = 8 };

typedef struct {
    double count, mean, squares; /* `squares` is the sum of squared deviations from the mean */
} Moment;

/* The pairwise update of Chan, Golub and LeVeque. */
static inline Moment merged(Moment a, Moment b) {
    const double count = a.count + b.count, delta = b.mean - a.mean, weight = b.count ? b.count / count : 0;
    return (Moment){count, a.mean + delta * weight, a.squares + b.squares + delta * delta * a.count * weight};
}

/* The moments of `count` values, from the sum of their deviations from `centre` and that of the squared deviations. */
static inline Moment moment_about(double centre, double count, double sum, double squares) {
    return (Moment){count, centre + sum / count, squares - sum * sum / count};
}

/* Sums the deviations from `centre` and their squares, lane by lane, over vectors that are `stride` words apart and
 * start below `count`. The last may be cut short there. */
INLINE void sum_vectors(const float *x, int64_t count, int64_t stride, vec centre, vec *sum, vec *squares) {
    vec sums[UNROLL_VECTORS] = {{0}}, square_sums[UNROLL_VECTORS] = {{0}};
    int64_t i = 0;
    for (; i + (UNROLL_VECTORS - 1) * stride + LANES <= count; i += UNROLL_VECTORS * stride) {
        UNROLL for (int k = 0; k < UNROLL_VECTORS; k++) {
            const vec d = load(x + i + k * stride) - centre;
            sums[k] += d, square_sums[k] = mul_add(d, d, square_sums[k]);
        }
    }
    for (; i < count; i += stride) {
        const vec d = zero_unless(first_lanes(count - i), load_upto(x + i, count - i) - centre);
        sums[0] += d, square_sums[0] = mul_add(d, d, square_sums[0]);
    }
    *sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    *squares = (square_sums[0] + square_sums[1]) + (square_sums[2] + square_sums[3]);
}

/* The same over the lanes that hold samples. In a partial block, each vector of a cell is summed and then masked. */
INLINE void sum_deviations(const float *x, int64_t count, float centre, vec *sum, vec *squares,
                           const Context *context) {
    if (context->valid_lanes == context->lanes) return sum_vectors(x, count, LANES, splat(centre), sum, squares);
    *sum = *squares = splat(0);
    for (int lane = 0; lane < context->valid_lanes; lane += LANES) {
        vec part, part_squares;
        sum_vectors(x + lane, count - lane, context->lanes, splat(centre), &part, &part_squares);
        *sum += zero_unless(first_lanes(context->valid_lanes - lane), part);
        *squares += zero_unless(first_lanes(context->valid_lanes - lane), part_squares);
    }
}

/* Merges `count` words of a channel, which are whole cells, into `moment`. Lanes without a sample are ignored. */
static void add_moments(Moment *moment, const float *x, int64_t count, const Context *context) {
    const int64_t chunk = ceil_div(MOMENTS_CHUNK_WORDS, context->lanes) * context->lanes;
    for (int64_t start = 0; start < count; start += chunk) {
        const int64_t words = min_i64(chunk, count - start), cells = words / context->lanes;
        const double values = (double)(cells * context->valid_lanes);
        vec sum, squares;
        /* The mean of the first eighth is within three standard deviations of the chunk's mean, so subtracting it
         * leaves little cancellation in the variance. */
        const int64_t first_cells = ceil_div(cells, CENTRE_FRACTION);
        sum_deviations(x + start, first_cells * context->lanes, 0, &sum, &squares, context);
        const float centre = sum_lanes(sum) / (float)(first_cells * context->valid_lanes);
        sum_deviations(x + start, words, centre, &sum, &squares, context);
        const vec4 both = sum_lanes4(sum, squares, sum, squares);
        *moment = merged(*moment, moment_about(centre, values, both[0], both[1]));
    }
}

/* The same for the first `channels` of a channel block in NCHWc layout. */
static void add_nchwc_moments(Moment *moments, int64_t channels, const float *x, int64_t count) {
    for (int64_t start = 0; start < count; start += NCHWC_CHUNK_CELLS * LANES) {
        const int64_t cells = min_i64(NCHWC_CHUNK_CELLS, (count - start) / LANES);
        const int64_t first_cells = ceil_div(cells, CENTRE_FRACTION);
        vec sum, squares;
        sum_vectors(x + start, first_cells * LANES, LANES, splat(0), &sum, &squares);
        const vec centre = sum / (float)first_cells;
        sum_vectors(x + start, cells * LANES, LANES, centre, &sum, &squares);
        for (int c = 0; c < channels; c++)
            moments[c] = merged(moments[c], moment_about(centre[c], (double)cells, sum[c], squares[c]));
    }
}

/* Merges one block's count, mean and squared deviations, for each channel, into `partials`. The thread group's first
 * round starts them afresh. Shards divide the channels or, if row_ranges > 1, the image; each shard then needs partials
 * of its own. */
static void moments_kernel(const void *arguments, const Context *context) {
    const MomentsArgs *args = arguments;
    const int64_t together = args->nchwc ? LANES : 1, cell = args->nchwc ? LANES : context->lanes;
    const Range shard =
        args->row_ranges > 1 ? (Range){0, args->channels} : shard_words(args->channels, together, context);
    const Range rows = args->row_ranges > 1 ? shard_words(args->count, cell, context) : (Range){0, args->count};
    Moment *partials = (Moment *)address_of(&args->partials, context);
    for (int64_t c = shard.start; c < shard.stop && !context->round; c++) partials[c] = (Moment){0, 0, 0};
    const float *from = address_of(&args->from, context) + shard.start / together * args->from_stride + rows.start;
    for (int64_t c = shard.start; c < shard.stop; c += together, from += args->from_stride) {
        if (args->nchwc)
            add_nchwc_moments(partials + c, min_i64(LANES, shard.stop - c), from, rows.stop - rows.start);
        else
            add_moments(partials + c, from, rows.stop - rows.start, context);
    }
}

/* Merges the partials of every thread group that had a block, in a fixed order, and writes each channel's mean and
 * biased variance. Requires: one shard. */
static void merge_moments_kernel(const void *arguments, const Context *context) {
    const MomentsArgs *args = arguments;
    double *partials = (double *)address_of(&args->partials, context);
    const Moment *earlier = (const Moment *)address_of(&args->earlier, context);
    float *mean = address_of(&args->mean, context), *variance = address_of(&args->variance, context);
    for (int64_t c = 0; c < args->channels; c++) {
        Moment all = earlier ? earlier[c] : (Moment){0, 0, 0};
        for (int partial = 0; partial < context->busy_thread_groups * args->row_ranges; partial++)
            all = merged(all, ((const Moment *)(partials + partial * args->partial_stride))[c]);
        ((Moment *)partials)[c] = all;
        mean[c] = (float)all.mean;
        variance[c] = all.squares < 0 ? 0 : (float)(all.squares / all.count);
    }
}
