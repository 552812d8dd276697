/* Software prefetching of the operands that a kernel will need next, spread evenly over its present arithmetic.
 *
 * One core reads memory at a fraction of the rate at which it could use the values, and hardware prefetchers run only
 * a little ahead of the loads. So without this, a pass over memory and the arithmetic after it would take turns. */
#pragma once

#include "kernels/strided_gemm.h"

enum { MAX_LOOKAHEAD_REGIONS = 4 };

/* `runs` runs of `words` words, which begin `stride` words apart. */
typedef struct {
    const float *start;
    int64_t words, stride, runs;
} Region;

/* The memory that is still to be requested. It starts as zeros. */
typedef struct {
    Region regions[MAX_LOOKAHEAD_REGIONS]; /* what is left of them; the last one is requested first */
    int count;
    int64_t offset;          /* of the next line in its run */
    int64_t words, per_turn; /* in all regions, and in one call of `look_ahead` */
} Lookahead;

/* Adds a region to those that will be requested. */
INLINE void expect_region(Lookahead *ahead, Region region) {
    ahead->regions[ahead->count++] = region;
    ahead->words += ceil_div(region.words, CACHE_LINE_WORDS) * CACHE_LINE_WORDS * region.runs;
}

/* Says how often `look_ahead` will be called. */
INLINE void spread_over(Lookahead *ahead, int64_t turns) { ahead->per_turn = ceil_div(ahead->words, turns); }

/* Requests one turn's share of the cache lines. */
INLINE void look_ahead(Lookahead *ahead) {
    for (int64_t wanted = ahead->per_turn; wanted > 0 && ahead->count;) {
        Region *region = ahead->regions + ahead->count - 1;
        const float *line = region->start + ahead->offset;
        const float *end = region->start + min_i64(region->words, ahead->offset + wanted);
        wanted -= end - line;
        for (; line < end; line += CACHE_LINE_WORDS) __builtin_prefetch(line);
        ahead->offset = line - region->start;
        if (ahead->offset < region->words) return;
        ahead->offset = 0, region->start += region->stride;
        ahead->count -= !--region->runs;
    }
}
