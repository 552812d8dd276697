/* The contract between the runner and the kernels.
 *
 * A kernel is a function of its arguments (a struct from plan.h) and a Context. Every kernel:
 * - computes shard `context->shard` of `context->shards`, and knows nothing else about threads;
 * - writes only words that no other shard of the call touches, so that it needs no locks;
 * - gives results that depend on the plan and the data alone, never on timing;
 * - accepts any address that is aligned to 4 bytes;
 * - allocates nothing, and keeps large temporaries in `context->scratch`;
 * - runs with denormals flushed to zero. */
#pragma once

#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "plan.h"

/* Code between these may use more than the baseline instruction set, with no compiler flags. */
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

/* Kernels keep nothing large on the stack, since the caller's thread may have a small one. */
enum { SCRATCH_BYTES = 160 * 1024, SCRATCH_ALIGNMENT = 64 };

enum { CACHE_LINE_WORDS = 16 };

/* What a kernel knows about the step, block and shard that it is working on. */
typedef struct {
    void *const *bases;
    const int64_t *order;    /* the rows of the input arrays to use, or null for all in order */
    void *scratch;           /* SCRATCH_BYTES of this thread's own */
    _Atomic int64_t *failed; /* what tn_run is to return */
    int64_t step, batch;     /* the step's number, and the samples in it */
    int64_t samples;         /* those of them in the remainder if the call is for that, and else those before it */
    int64_t block;           /* the block's number among the blocks of these samples */
    int64_t sample, row;     /* the number of the block's first sample in the step, and in the run */
    int lanes, valid_lanes;  /* the block's lanes, and how many of them hold samples */
    int thread_group, busy_thread_groups; /* the owner's group, and how many groups have a block in this step */
    int shard, shards;
    int owner, thread; /* see Ref; the thread is not the owner if it has stolen the shard */
    int64_t slot;      /* the block's number among those of its thread group */
    int64_t round;     /* how many blocks this thread group has finished in this stage */
    int64_t iteration; /* of the loop that the call is in */
} Context;

/* The kernels as compiled for one instruction set. */
typedef struct {
    IsaInfo info;
    void (*kernels[KERNELS])(const void *arguments, const Context *context);
    double (*fma_loop)(int64_t iterations);
} Isa;

typedef struct {
    int64_t start, stop;
} Range;

static inline int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

/* One of `shards` consecutive ranges of nearly equal length that cover 0 to `count`. */
static inline Range shard_range(int64_t count, int shard, int shards) {
    return shards == 1 ? (Range){0, count} : (Range){count * shard / shards, count * (shard + 1) / shards};
}

/* The same, cut at multiples of `unit`. */
static inline Range range_of_words(int64_t count, int64_t unit, int shard, int shards) {
    const Range units = shard_range(ceil_div(count, unit), shard, shards);
    return (Range){min_i64(count, units.start * unit), min_i64(count, units.stop * unit)};
}

/* This shard's range of `count` words, cut at multiples of `unit`. */
static inline Range shard_words(int64_t count, int64_t unit, const Context *context) {
    return range_of_words(count, unit, context->shard, context->shards);
}

static inline float *address_of(const Ref *ref, const Context *context) {
    return (float *)((uintptr_t)context->bases[ref->base] +
                     (uintptr_t)(ref->offset + ref->per_slot * context->slot +
                                 ref->per_thread_group * context->thread_group + ref->per_shard * context->shard +
                                 ref->per_step * context->step + ref->per_iteration * context->iteration +
                                 ref->per_owner * context->owner + ref->per_thread * context->thread));
}

/* Fails the step. */
static inline void report_nonfinite(const Context *context) { atomic_store(context->failed, context->step); }
static inline void report_imprecise(const Context *context) {
    atomic_store(context->failed, RUN_IMPRECISE - context->step);
}

/* Sets `position` to the indices of iteration number `count` of a loop nest. */
static inline void unravel_index(int64_t *position, const int64_t *size, int rank, int64_t count) {
    for (int d = rank - 1; d >= 0; d--) {
        position[d] = count ? count % size[d] : 0;
        count = count ? count / size[d] : 0;
    }
}

/* Moves `position` to the next iteration of a loop nest. */
static inline void next_index(int64_t *position, const int64_t *size, int rank) {
    for (int d = rank - 1; d >= 0 && ++position[d] == size[d]; d--) position[d] = 0;
}

static inline int64_t offset_of(const int64_t *position, const int64_t *stride, int rank) {
    int64_t offset = 0;
    for (int d = 0; d < rank; d++) offset += position[d] * stride[d];
    return offset;
}
