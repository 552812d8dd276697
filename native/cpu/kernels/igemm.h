/* The indirect GEMM of direct convolution, and the pooling kernels, which walk the same tables. See GemmTask in plan.h.
 *
 * The micro-kernel's contract. One invocation computes an MR x NR tile of C in registers:
 *
 *     C[m.result + n.result] = epilogue(init + the sum over k of A[m.operand + k.a] * B[n.operand + k.b])
 *
 * - MicroKernel in plan.h says which of A, B and C hold scalars and which hold vectors of LANES words.
 * - A vector is always read or written whole, at any alignment, so the planner must make all its lanes addressable.
 * - MR and NR are compile-time constants that satisfy FITS. For any other tile, the function does nothing.
 * - There are no edge tiles. Tables repeat their last entries instead, so a tile may name an element of C twice.
 *   All loads of C come before all stores, which makes that harmless.
 * - K may be empty. The sum runs in the order of the K table, with one rounding for each multiply-add. A tile of up to
 *   MAX_SPLIT_TILE elements may add the entries to several sums in turn.
 * - The bfloat16 micro-kernels do two multiply-adds for each entry of K, the high halves first.
 * - C must not overlap A or B.
 * - Integer micro-kernels sum exactly in int32, from `initial_sums` or zero, and then apply the scale and the bias.
 *   They cannot continue from C, so their K is never taken in passes. */
#pragma once

#include "kernels/quantize.h"

/* The part of one GemmTask that one shard computes, with its addresses resolved. */
typedef struct {
    const float *a, *b, *bias, *initial_sums, *scale;
    float *c;
    const MnOffsets *m_entries, *m_end, *n_entries, *n_end;
    const KOffsets *k_entries, *k_end;
    const IgemmArgs *args;
    AccumulatorInit init;
    bool channels_in_n;    /* whether N, and not M, indexes the biases */
    bool leaky;            /* whether this pass ends in a leaky ReLU */
    bool clamps, backward; /* `backward` walks the M tiles from the last to the first */
} TaskShard;

enum { POINTER_REGISTERS = 10 }; /* general registers that the K loop can spare */

/* Whether a tile fits the registers. It needs a vector register for each accumulator, for each element of its shorter
 * side and for one more value (two with integers), and a general register for each M and N index. */
#define FITS(mr, nr, integers)                                                                                         \
    ((mr) * (nr) + ((mr) < (nr) ? (mr) : (nr)) + (integers) < REGISTERS && (mr) + (nr) <= POINTER_REGISTERS)
#define EACH(mr, nr) UNROLL for (int i = 0; i < mr; i++) UNROLL for (int j = 0; j < nr; j++)

typedef vec Accumulators[MAX_TILE][MAX_TILE];

INLINE vec multiply_accumulate(MicroKernel ukernel, vec sum, vec a, vec b) {
    if (ukernel == UKERNEL_INT16X2) return in_register((vec)dot_int16x2((ivec)sum, (ivec)a, (ivec)b));
    if (ukernel == UKERNEL_INT8X4) return in_register((vec)dot_int8x4((ivec)sum, (ivec)b, (ivec)a));
    if (ukernel == UKERNEL_INT8X4_SWAPPED) return in_register((vec)dot_int8x4((ivec)sum, (ivec)a, (ivec)b));
    if (ukernel == UKERNEL_BFLOAT16X2) return dot_bfloat16x2(sum, a, b);
    if (ukernel == UKERNEL_BFLOAT16X2_EMULATED) return emulated_dot_bfloat16x2(sum, a, b);
    return mul_add(a, b, sum);
}

/* A rank-1 update of the accumulators. The tile's shorter side is held in registers while the longer side streams
 * through one. */
INLINE void rank1_update(int mr, int nr, MicroKernel ukernel, vec (*sums)[MAX_TILE], const float *const *a,
                         const float *const *b, const KOffsets *k) {
    const ptrdiff_t a_offset = k->a, b_offset = k->b;
    vec held[MAX_TILE];
#define LOAD_A(i)                                                                                                      \
    (ukernel == UKERNEL_DOT || ukernel == UKERNEL_LANEWISE ? load(a[i] + a_offset) : splat(a[i][a_offset]))
    if (mr < nr) {
        UNROLL for (int i = 0; i < mr; i++) held[i] = in_register(LOAD_A(i));
        UNROLL for (int j = 0; j < nr; j++) {
            vec x = mr > 1 ? in_register(load(b[j] + b_offset)) : load(b[j] + b_offset);
            UNROLL for (int i = 0; i < mr; i++) sums[i][j] = multiply_accumulate(ukernel, sums[i][j], held[i], x);
        }
    } else {
        UNROLL for (int j = 0; j < nr; j++) held[j] = in_register(load(b[j] + b_offset));
        UNROLL for (int i = 0; i < mr; i++) {
            vec x = nr > 1 ? in_register(LOAD_A(i)) : LOAD_A(i);
            UNROLL for (int j = 0; j < nr; j++) sums[i][j] = multiply_accumulate(ukernel, sums[i][j], x, held[j]);
        }
    }
#undef LOAD_A
}

/* The K loop. A small tile would wait for its own results, so it deals the entries out to several sets of sums. */
INLINE void accumulate(int mr, int nr, MicroKernel ukernel, Accumulators sums, const TaskShard *work,
                       const MnOffsets *m_entries, const MnOffsets *n_entries) {
    const int sets = mr * nr <= MAX_SPLIT_TILE ? MAX_SPLIT_TILE * 2 / max_i64(mr * nr, 2) : 1;
    const float *a[MAX_TILE], *b[MAX_TILE];
    UNROLL for (int i = 0; i < mr; i++) a[i] = work->a + m_entries[i].operand;
    UNROLL for (int j = 0; j < nr; j++) b[j] = work->b + n_entries[j].operand;
    const KOffsets *k = work->k_entries, *const end = work->k_end;
    if (sets > 1 && end - k >= 4 * sets) {
        UNROLL for (int s = 1; s < sets; s++) EACH(mr, nr) sums[s * mr + i][j] = splat(0);
        for (; end - k >= sets; k += sets)
            UNROLL for (int s = 0; s < sets; s++) rank1_update(mr, nr, ukernel, sums + s * mr, a, b, k + s);
        UNROLL for (int s = 1; s < sets; s++) EACH(mr, nr) sums[i][j] =
            ukernel >= UKERNEL_INT16X2 ? (vec)((uvec)sums[i][j] + (uvec)sums[s * mr + i][j])
                                       : sums[i][j] + sums[s * mr + i][j];
    }
    for (; k != end; k++) rank1_update(mr, nr, ukernel, sums, a, b, k);
}

/* The address of an M index in C. The volatile load and the empty asm make the compiler work it out where it is used.
 * Otherwise it does so before the K loop, and spills it. */
INLINE float *result_row(const TaskShard *work, const MnOffsets *m_entry) {
    float *start = work->c + *(const volatile int32_t *)&m_entry->result;
    __asm__("" : "+r"(start));
    return start;
}

/* Runs `statement` for each element (i, j) of a tile, with `result` pointing at its place in C. */
#define EACH_RESULT(mr, nr, statement)                                                                                 \
    UNROLL for (int i = 0; i < mr; i++) {                                                                              \
        float *const start = result_row(work, m_entries + i);                                                          \
        UNROLL for (int j = 0; j < nr; j++) {                                                                          \
            float *const result = start + n_entries[j].result;                                                         \
            statement;                                                                                                 \
        }                                                                                                              \
    }

/* Clamps the accumulators if the call asks for that, and stores them as vectors. */
INLINE void store_tile(int mr, int nr, Accumulators sums, const TaskShard *work, const MnOffsets *m_entries,
                       const MnOffsets *n_entries) {
    if (work->clamps) {
        EACH(mr, nr) sums[i][j] = vec_max(splat(work->args->epilogue.low), sums[i][j]);
        if (work->args->epilogue.high < INFINITY)
            EACH(mr, nr) sums[i][j] = vec_min(splat(work->args->epilogue.high), sums[i][j]);
    }
    EACH_RESULT(mr, nr, store(result, sums[i][j]))
}

/* The epilogue of a leaky ReLU or a PReLU. All tiles share it, so that it does not double the size of each. */
static __attribute__((noinline)) void store_leaky_tile(int mr, int nr, const vec *sums, const TaskShard *original,
                                                       const MnOffsets *m_entries, const MnOffsets *n_entries) {
    const TaskShard work = *original;
    const vec low = splat(work.args->epilogue.low), high = splat(work.args->epilogue.high);
    for (const MnOffsets *m = m_entries; m != m_entries + mr; m++)
        for (const MnOffsets *n = n_entries; n != n_entries + nr; n++, sums++) {
            const vec slope = work.channels_in_n ? load(work.scale + n->bias) : splat(work.scale[m->bias]);
            store(work.c + m->result + n->result, vec_min(high, vec_max(low, leaky_relu(*sums, slope))));
        }
}

/* The micro-kernels whose accumulators are the vectors of floats in C. `work` is a local copy of `original`. */
INLINE void float_tile(int mr, int nr, MicroKernel ukernel, const TaskShard *work, const TaskShard *original,
                       const MnOffsets *m_entries, const MnOffsets *n_entries) {
    Accumulators sums;
    if (work->init == INIT_M_BIAS) {
        EACH(mr, nr) sums[i][j] = splat(work->bias[m_entries[i].bias]);
    } else if (work->init == INIT_N_BIAS) {
        EACH(mr, nr) sums[i][j] = load(work->bias + n_entries[j].bias);
    } else if (work->init == INIT_RESULT) {
        EACH_RESULT(mr, nr, sums[i][j] = load(result))
    } else {
        EACH(mr, nr) sums[i][j] = splat(0);
    }
    accumulate(mr, nr, ukernel, sums, work, m_entries, n_entries);
    if (ukernel == UKERNEL_LANEWISE || __builtin_expect(!original->leaky, true))
        return store_tile(mr, nr, sums, work, m_entries, n_entries);
    vec spilled[MAX_TILE * MAX_TILE];
    EACH(mr, nr) spilled[i * nr + j] = sums[i][j];
    store_leaky_tile(mr, nr, spilled, original, m_entries, n_entries);
}

/* Clamps four floats to the bounds of an epilogue. A NaN stays a NaN. */
INLINE vec4 clamp4(vec4 x, const Epilogue *bounds) {
    typedef int32_t ivec4 __attribute__((vector_size(16)));
    const vec4 low = bounds->low - (vec4){0}, high = bounds->high - (vec4){0};
    const ivec4 below = x<low, above = x> high;
    return (vec4)((below & (ivec4)low) | (above & (ivec4)high) | (~(below | above) & (ivec4)x));
}

/* UKERNEL_DOT. It does not support INIT_N_BIAS. */
INLINE void dot_tile(int mr, int nr, const TaskShard *work, const MnOffsets *m_entries, const MnOffsets *n_entries) {
    Accumulators sums;
    EACH(mr, nr) sums[i][j] = splat(0);
    accumulate(mr, nr, UKERNEL_DOT, sums, work, m_entries, n_entries);
    vec4 results[MAX_TILE * MAX_TILE / 4];
#define SUM(k) sums[min_i64(k, mr * nr - 1) / nr][min_i64(k, mr * nr - 1) % nr]
#define BIAS(k) work->bias[m_entries[min_i64(k, mr * nr - 1) / nr].bias]
#define RESULT(i, j) results[((i) * nr + (j)) / 4][((i) * nr + (j)) % 4]
    UNROLL for (int k = 0; k < mr * nr; k += 4) results[k / 4] = sum_lanes4(SUM(k), SUM(k + 1), SUM(k + 2), SUM(k + 3));
    /* All loads come before the stores, because a repeated table entry names one element twice. */
    if (work->init == INIT_RESULT) EACH_RESULT(mr, nr, RESULT(i, j) += *result)
    if (work->init == INIT_M_BIAS)
        UNROLL for (int k = 0; k < mr * nr; k += 4) results[k / 4] +=
            (vec4){BIAS(k), BIAS(k + 1), BIAS(k + 2), BIAS(k + 3)};
    if (work->clamps)
        UNROLL for (int k = 0; k < mr * nr; k += 4) results[k / 4] = clamp4(results[k / 4], &work->args->epilogue);
    EACH_RESULT(mr, nr, *result = RESULT(i, j))
#undef SUM
#undef BIAS
#undef RESULT
}

/* Requantizes each `per_word` consecutive M indices into one vector of C. They are either the channels of its words or,
 * with `in_order`, adjacent cells. */
INLINE void store_quantized(int mr, int nr, int per_word, bool saturates, bool in_order, Accumulators sums,
                            const Epilogue *epilogue, const TaskShard *work, const MnOffsets *m_entries,
                            const MnOffsets *n_entries) {
    EACH(mr / per_word, nr) {
        vec x[4];
        UNROLL for (int k = 0; k < per_word; k++) x[k] = sums[i * per_word + k][j];
        store(result_row(work, m_entries + i * per_word) + n_entries[j].result,
              in_order ? requantize_in_order(x, per_word, epilogue, saturates)
                       : requantize_words(x, per_word, epilogue, saturates));
    }
}

/* Dequantizes a sum. The product is rounded before the addition, as on every back end, so that the next layer gets the
 * same integers everywhere. */
INLINE vec rescale(vec sum, vec scale, vec bias) {
    return in_register(__builtin_convertvector((ivec)sum, vec) * scale) + bias;
}

/* The vector that a tile's element takes from values for each output channel, such as the biases. */
#define PER_CHANNEL(values, in_n) ((in_n) ? load((values) + n_entries[j].bias) : splat((values)[m_entries[i].bias]))

/* The integer micro-kernels. Output channels are in N if A holds the activations, and otherwise in M. To requantize the
 * latter, MR must be a multiple of `channels_per_word`. */
INLINE void integer_tile(int mr, int nr, MicroKernel ukernel, const TaskShard *work, const MnOffsets *m_entries,
                         const MnOffsets *n_entries) {
    Accumulators sums;
    if (ukernel != UKERNEL_INT16X2 && work->initial_sums) {
        EACH(mr, nr) sums[i][j] = PER_CHANNEL(work->initial_sums, ukernel == UKERNEL_INT8X4_SWAPPED);
    } else {
        EACH(mr, nr) sums[i][j] = splat(0);
    }
    accumulate(mr, nr, ukernel, sums, work, m_entries, n_entries);
    const Epilogue epilogue = work->args->epilogue;
#define STORE_CELLS(per_word, saturates)                                                                               \
    store_quantized(mr, nr, per_word, saturates, true, sums, &epilogue, work, m_entries, n_entries)
#define STORE_CHANNELS(per_word, saturates)                                                                            \
    store_quantized(mr, nr, per_word, saturates, false, sums, &epilogue, work, m_entries, n_entries)
#define STORE_IN_N(per_word)                                                                                           \
    if (mr % per_word == 0 && work->args->adjacent_cells) FOR_WORD_SIZE(epilogue, STORE_CELLS, per_word)               \
    if (epilogue.channels_per_word == per_word) {                                                                      \
        EACH_RESULT(mr, nr, store_narrowed(result, requantize(sums[i][j], &epilogue), per_word))                       \
        return;                                                                                                        \
    }
    if (ukernel == UKERNEL_INT8X4_SWAPPED || (ukernel == UKERNEL_INT16X2 && work->channels_in_n)) {
        EACH(mr, nr) sums[i][j] = rescale(sums[i][j], PER_CHANNEL(work->scale, true), PER_CHANNEL(work->bias, true));
        STORE_IN_N(2)
        STORE_IN_N(4)
    } else {
        EACH(mr, nr) sums[i][j] = rescale(sums[i][j], PER_CHANNEL(work->scale, false), PER_CHANNEL(work->bias, false));
        if (mr % 2 == 0 && epilogue.channels_per_word == 2) return STORE_CHANNELS(2, false);
        if (mr % 4 == 0) FOR_WORD_SIZE(epilogue, STORE_CHANNELS, 4)
    }
#undef STORE_IN_N
#undef STORE_CHANNELS
#undef STORE_CELLS
    store_tile(mr, nr, sums, work, m_entries, n_entries);
}

/* The macro-kernel. N is the outer loop, so that a panel of B stays in L1 while the M tiles pass over it. */
INLINE void macro_kernel(int mr, int nr, MicroKernel ukernel, const TaskShard *original) {
    if (!FITS(mr, nr, ukernel >= UKERNEL_INT16X2) || (ukernel >= UKERNEL_INT8X4 && INT8X4_SUPPORT == INT8X4_NEVER))
        return;
    if (ukernel == UKERNEL_BFLOAT16X2 && !NATIVE_BFLOAT16) return;
    if (ukernel == UKERNEL_BFLOAT16X2_EMULATED && (mr > MAX_EMULATED_TILE || nr > MAX_EMULATED_TILE)) return;
    const TaskShard work = *original; /* a local copy, which stores to C cannot alias */
    const MnOffsets *const first = work.backward ? work.m_end - mr : work.m_entries, *const last =
                                                                                         work.backward
                                                                                             ? work.m_entries
                                                                                             : work.m_end - mr;
    for (const MnOffsets *n_entries = work.n_entries; n_entries != work.n_end; n_entries += nr) {
        for (const MnOffsets *m_entries = first;; m_entries += work.backward ? -mr : mr) {
            if (ukernel == UKERNEL_DOT)
                dot_tile(mr, nr, &work, m_entries, n_entries);
            else if (ukernel < UKERNEL_INT16X2)
                float_tile(mr, nr, ukernel, &work, original, m_entries, n_entries);
            else
                integer_tile(mr, nr, ukernel, &work, m_entries, n_entries);
            if (m_entries == last) break;
        }
    }
}

/* These macros define one function for each micro-kernel and tile, and the table TILES of them all. */
#define EVERY_NR(X, mr) X(mr, 1) X(mr, 2) X(mr, 3) X(mr, 4) X(mr, 5) X(mr, 6) X(mr, 7) X(mr, 8)
#define EVERY_MR(X, Y) X(Y, 1) X(Y, 2) X(Y, 3) X(Y, 4) X(Y, 5) X(Y, 6) X(Y, 7) X(Y, 8)
#define EVERY_UKERNEL(X, mr, nr)                                                                                       \
    X(BROADCAST, mr, nr)                                                                                               \
    X(DOT, mr, nr)                                                                                                     \
    X(LANEWISE, mr, nr)                                                                                                \
    X(BFLOAT16X2, mr, nr) X(BFLOAT16X2_EMULATED, mr, nr) X(INT16X2, mr, nr) X(INT8X4, mr, nr) X(INT8X4_SWAPPED, mr, nr)
#define DEFINE_UKERNEL(ukernel, mr, nr)                                                                                \
    static void tiles_##ukernel##_##mr##x##nr(const TaskShard *work) { macro_kernel(mr, nr, UKERNEL_##ukernel, work); }
#define LIST_UKERNEL(ukernel, mr, nr) tiles_##ukernel##_##mr##x##nr,
#define DEFINE_TILE(mr, nr) EVERY_UKERNEL(DEFINE_UKERNEL, mr, nr)
#define LIST_TILE(mr, nr) {EVERY_UKERNEL(LIST_UKERNEL, mr, nr)},
#define COUNT_FLOAT(mr, nr) +FITS(mr, nr, false)
#define COUNT_INTEGER(mr, nr) +FITS(mr, nr, true)
#define MAX_NR(count, mr) EVERY_NR(count, mr),

EVERY_MR(EVERY_NR, DEFINE_TILE)
static void (*const TILES[MAX_TILE * MAX_TILE][UKERNEL_POOL_MAX])(const TaskShard *) = {EVERY_MR(EVERY_NR, LIST_TILE)};

enum { POOL_TILE = 4 }; /* so many windows go side by side, since each is one chain of dependent operations */

/* NR vectors of a pooling result. The maximum propagates NaN, and the first of equal taps wins. */
INLINE void pool_tile(MicroKernel ukernel, int nr, const TaskShard *work, const MnOffsets *m_entry,
                      const MnOffsets *n_entries) {
    const bool searches = ukernel == UKERNEL_POOL_MAX || ukernel == UKERNEL_POOL_ARGMAX;
    vec results[POOL_TILE], winners[POOL_TILE];
    UNROLL for (int j = 0; j < nr; j++) results[j] = splat(searches ? -INFINITY : 0), winners[j] = splat(0);
    for (const KOffsets *k = work->k_entries; k != work->k_end; k++) {
        const vec tap = splat((float)(m_entry->operand + k->a));
        UNROLL for (int j = 0; j < nr; j++) {
            const int64_t cell = n_entries[j].operand + k->b;
            const vec x = load(work->b + cell);
            if (searches) {
                winners[j] = vec_select(x > results[j], tap, winners[j]);
                results[j] = maximum(results[j], x);
            } else {
                results[j] +=
                    zero_unless(load(work->a + (ukernel == UKERNEL_POOL_PICK ? n_entries[j].result : cell)) == tap, x);
            }
        }
    }
    UNROLL for (int j = 0; j < nr; j++) store(work->c + m_entry->result + n_entries[j].result,
                                              ukernel == UKERNEL_POOL_ARGMAX ? winners[j] : results[j]);
}

INLINE void pool_windows(MicroKernel ukernel, const TaskShard *work) {
    const MnOffsets *n_entry = work->n_entries;
    for (; work->n_end - n_entry >= POOL_TILE; n_entry += POOL_TILE)
        for (const MnOffsets *m_entry = work->m_entries; m_entry != work->m_end; m_entry++)
            pool_tile(ukernel, POOL_TILE, work, m_entry, n_entry);
    for (; n_entry != work->n_end; n_entry++)
        for (const MnOffsets *m_entry = work->m_entries; m_entry != work->m_end; m_entry++)
            pool_tile(ukernel, 1, work, m_entry, n_entry);
}

static void run_pooling(const TaskShard *original) {
    const TaskShard work = *original; /* a local copy, which stores to C cannot alias */
    switch (work.args->ukernel) {
    case UKERNEL_POOL_MAX: pool_windows(UKERNEL_POOL_MAX, &work); break;
    case UKERNEL_POOL_ARGMAX: pool_windows(UKERNEL_POOL_ARGMAX, &work); break;
    case UKERNEL_POOL_PICK: pool_windows(UKERNEL_POOL_PICK, &work); break;
    default: pool_windows(UKERNEL_POOL_PLACE, &work);
    }
}

/* How many of a task's `count` tiles or K entries belong to the shards before `shard`. */
static int64_t before_shard(const GemmTask *task, int64_t count, int shard, int shards) {
    if (shard == 0) return 0;
    if (shard == shards) return count;
    const double within =
        ((double)shard / shards - task->interval[0]) / ((double)task->interval[1] - task->interval[0]);
    return within <= 0 ? 0 : within >= 1 ? count : (int64_t)(within * (double)count + 0.5);
}

/* The last vector of an image row may overlap the one before it, and both then store to the words that they share. Two
 * threads must not do that, so a boundary between shards moves on to the first N tile that separates no such pair. */
static int64_t past_overlap(const GemmTask *task, const MnOffsets *n_entries, int64_t tile) {
    for (; tile > 0 && tile < task->n_tiles; tile++) {
        const MnOffsets *next = n_entries + tile * task->nr;
        if (next->result < next[-1].result || next->result >= next[-1].result + LANES) break;
    }
    return tile;
}

/* This shard's range of a task's `count` tiles or K entries, which is all unless shards divide that dimension. */
INLINE Range own_range(const IgemmArgs *args, const GemmTask *task, Split dimension, int64_t count,
                       const Context *context) {
    if (args->split != dimension || context->shards == 1) return (Range){0, count};
    return (Range){before_shard(task, count, context->shard, context->shards),
                   before_shard(task, count, context->shard + 1, context->shards)};
}

/* Runs the tiles of a matrix A that is too large for L2. M is the outer loop, so that A is read once, and is prefetched
 * meanwhile: hardware prefetchers do not follow the short runs that a tile reads. */
static void run_streaming_a(TaskShard work, int mr, void (*run_tiles)(const TaskShard *)) {
    const PrefetchPattern pattern = work.args->prefetch;
    for (const MnOffsets *end = work.m_end; work.m_entries != end; work.m_entries += mr) {
        for (int i = 0; i < mr; i += pattern.m_step)
            for (int64_t k = 0; k < work.k_end - work.k_entries; k += pattern.k_step)
                __builtin_prefetch(work.a + pattern.distance + work.m_entries[i].operand + work.k_entries[k].a, 0, 2);
        work.m_end = work.m_entries + mr;
        run_tiles(&work);
    }
}

/* The call's depth, also where that is known only at run time. */
INLINE int64_t depth_of(const IgemmArgs *args, const Context *context) {
    if (args->depth == DEPTH_OF_STEP) return ceil_div(context->samples, context->lanes);
    return args->depth == DEPTH_OF_BLOCK ? context->valid_lanes : args->depth;
}

/* Takes the tiles in `work` through every pass over K. Each later pass continues from the sums in C. */
INLINE void run_passes(TaskShard work, const GemmTask *task, const Context *context) {
    const IgemmArgs *args = work.args;
    const KOffsets *k_table = (const KOffsets *)(args->indirection + task->k_table);
    const int tile = (task->mr - 1) * MAX_TILE + task->nr - 1;
    work.init = task->init;
    work.channels_in_n = task->init == INIT_N_BIAS;
    if (work.init == INIT_RESULT_AFTER_FIRST_BLOCK) work.init = context->round == 0 ? INIT_ZERO : INIT_RESULT;
    for (int64_t left = depth_of(args, context); left > 0;
         left -= args->pass_depth, work.a += args->a_pass, work.b += args->b_pass, work.init = INIT_RESULT) {
        const Range k = own_range(args, task, SPLIT_K, task->k_count * min_i64(left, args->pass_depth), context);
        if (args->split == SPLIT_K && context->shards > 1 && k.start == k.stop) continue;
        work.k_entries = k_table + k.start;
        work.k_end = k_table + k.stop;
        work.clamps = args->clamps && left <= args->pass_depth; /* only complete sums are clamped */
        work.leaky = work.scale && left <= args->pass_depth;
        if (args->ukernel >= UKERNEL_POOL_MAX)
            run_pooling(&work);
        else if (args->prefetch.distance)
            run_streaming_a(work, task->mr, TILES[tile][args->ukernel]);
        else
            TILES[tile][args->ukernel](&work);
    }
}

/* Runs this shard's part of a task, for one convolution group. */
INLINE void run_task(TaskShard work, const GemmTask *task, const Context *context) {
    const IgemmArgs *args = work.args;
    const MnOffsets *m_table = (const MnOffsets *)(args->indirection + task->m_table);
    const MnOffsets *n_table = (const MnOffsets *)(args->indirection + task->n_table);
    const Range m = own_range(args, task, SPLIT_M, task->m_tiles, context);
    Range n = own_range(args, task, SPLIT_N, task->n_tiles, context);
    if (args->split == SPLIT_N && args->ukernel != UKERNEL_DOT)
        n = (Range){past_overlap(task, n_table, n.start), past_overlap(task, n_table, n.stop)};
    if (m.start == m.stop) return;
    work.m_entries = m_table + m.start * task->mr;
    work.m_end = m_table + m.stop * task->mr;
    const int64_t block = args->n_block ? ceil_div(args->n_block, task->nr) : task->n_tiles;
    for (int64_t tile = n.start; tile < n.stop; tile += block) {
        work.n_entries = n_table + tile * task->nr;
        work.n_end = n_table + min_i64(tile + block, n.stop) * task->nr;
        run_passes(work, task, context);
    }
}

/* Runs the tasks in order, for each convolution group. Requires: with `initial_sums`, there is one group.
 * Shards divide the dimension that `split` names. They do not wait for each other between tasks, so tasks that add to
 * the same elements of C must give those elements to the same shard. */
static void igemm_kernel(const void *arguments, const Context *context) {
    const IgemmArgs *args = arguments;
    const float *a = address_of(&args->a, context), *b = address_of(&args->b, context),
                *bias = address_of(&args->bias, context);
    const float *scale = address_of(&args->scale, context), *initial_sums = address_of(&args->initial_sums, context);
    float *c = address_of(&args->c, context);
    const Range groups = args->split == SPLIT_GROUPS ? shard_range(args->groups, context->shard, context->shards)
                                                     : (Range){0, args->groups};
    TaskShard work = {.args = args, .initial_sums = initial_sums};
    /* Hardware prefetchers run past a shard's last M index, and would steal cache lines that the next shard is writing.
     * So the first shard walks away from that boundary. */
    work.backward = args->split == SPLIT_M && context->shards > 1 && context->shard == 0;
    for (int64_t g = groups.start; g < groups.stop; g++) {
        work.a = a + g * args->a_group;
        work.b = b + g * args->b_group;
        work.c = c + g * args->c_group;
        work.bias = bias + g * args->bias_group;
        work.scale = scale ? scale + g * args->bias_group : NULL;
        for (int task = 0; task < args->task_count; task++) run_task(work, args->tasks + task, context);
    }
}

/* Does nothing but multiply-adds, to measure their peak rate. Returns the number of floating-point operations. */
static double fma_loop(int64_t iterations) {
    enum { CHAINS = 12 }; /* enough independent sums to hide the latency */
    vec sums[CHAINS], factor = in_register(splat(0.5f));
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat((float)i);
    for (int64_t iteration = 0; iteration < iterations; iteration++)
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = in_register(mul_add(sums[i], factor, factor));
    UNROLL for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    return sum_lanes(sums[0]) > 0 ? 2.0 * CHAINS * LANES * (double)iterations : 0;
}
