/* The contract between the runner and the kernels of an instruction set. */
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

/* Where a call stands. A kernel does share `part` of `parts` and knows nothing else of threads. */
typedef struct {
    void *const *bases;
    const int64_t *order;
    void *scratch; /* SCRATCH_BYTES of this thread's own */
    _Atomic int64_t *failed;
    int64_t step, samples; /* the step's number and batch size */
    int64_t block, row;    /* the block's number in the step, and its first sample's in the run */
    int lanes, valid;      /* of the block's lanes, how many hold samples */
    int team, busy_teams, part, parts;
    int64_t round; /* how many blocks this team has done in this step */
} Context;

typedef struct {
    IsaInfo info;
    void (*kernels[KERNELS])(const void *arguments, const Context *context);
    double (*burn)(int64_t rounds);
} Isa;

typedef struct {
    int64_t start, stop;
} Range;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

static inline Range share(int64_t count, int part, int parts) {
    return parts == 1 ? (Range){0, count} : (Range){count * part / parts, count * (part + 1) / parts};
}

/* A part's share of `count` words, which it takes in whole `unit`s. */
static inline Range share_words(int64_t count, int64_t unit, const Context *at) {
    const Range units = share(ceil_div(count, unit), at->part, at->parts);
    return (Range){least(count, units.start * unit), least(count, units.stop * unit)};
}

static inline float *locate(const Ref *ref, const Context *at) {
    return (float *)((uintptr_t)at->bases[ref->base] +
                     (uintptr_t)(ref->offset + ref->round * at->round + ref->team * at->team + ref->part * at->part +
                                 ref->step * at->step));
}

/* Keeps the earliest step, since other threads may be a step ahead. */
static inline void fail(const Context *at) {
    int64_t none = RUN_OK;
    atomic_compare_exchange_strong(at->failed, &none, at->step);
}

/* An odometer over a nest. */
static inline void seek(int64_t *position, const int64_t *size, int rank, int64_t count) {
    for (int d = rank - 1; d >= 0; d--) {
        position[d] = count ? count % size[d] : 0;
        count = count ? count / size[d] : 0;
    }
}

static inline void advance(int64_t *position, const int64_t *size, int rank) {
    for (int d = rank - 1; d >= 0 && ++position[d] == size[d]; d--) position[d] = 0;
}

static inline int64_t offset_of(const int64_t *position, const int64_t *stride, int rank) {
    int64_t offset = 0;
    for (int d = 0; d < rank; d++) offset += position[d] * stride[d];
    return offset;
}
