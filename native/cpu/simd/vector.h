/* The portable SIMD layer that kernels are written in. An instruction set's file defines LANES and REGISTERS, includes
 * this, and then defines the functions that are only declared here. The rest uses the compiler's vector extensions. */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float vec4 __attribute__((vector_size(16)));

#ifdef INT8X4_SUPPORT
INLINE ivec dot_int8x4(ivec sums, ivec inputs, ivec weights); /* adds the products of each lane's four int8 */
#else
#define INT8X4_SUPPORT INT8X4_NEVER
#define dot_int8x4(sums, inputs, weights) (sums) /* in tiles that are never built */
#endif

#ifdef NATIVE_BFLOAT16
INLINE vec dot_bfloat16x2(vec sums, vec a, vec b); /* adds the products of each lane's two bfloat16 */
#else
#define NATIVE_BFLOAT16 false
#define dot_bfloat16x2(sums, a, b) (sums) /* in tiles that are never built */
#endif

INLINE vec splat(float x);
INLINE vec mul_add(vec a, vec b, vec c);
INLINE vec vec_max(vec bound, vec x); /* both propagate a NaN in x, but need not in `bound` */
INLINE vec vec_min(vec bound, vec x);
INLINE vec vec_sqrt(vec x);
INLINE vec vec_floor(vec x);
INLINE vec load_masked(const float *p, ivec mask);     /* touches only the chosen lanes; the others are zero */
INLINE void store_partial(float *p, vec x, int count); /* the first `count` lanes, fewer than LANES */
INLINE vec load_quads(const float *const *quads);      /* four floats from each of LANES / 4 places */
INLINE vec4 sum_lanes4(vec a, vec b, vec c, vec d);    /* the sum of each one's lanes */
INLINE ivec dot_int16x2(ivec sums, ivec a, ivec b);    /* adds the products of each lane's two int16 */
INLINE void zip(vec a, vec b, vec *low, vec *high);    /* a0 b0 a1 b1 ... */
INLINE void unzip(vec a, vec b, vec *even, vec *odd);
/* Writes LANES / `count` words, each with the low bits of `count` adjacent lanes. `count` is 2 or 4. */
INLINE void store_narrowed(float *p, ivec x, int count);
/* Saturates the lanes of 2 or 4 vectors to unsigned 16 or 8 bits: all those of x[0], then those of x[1], and so on. */
INLINE vec narrow_in_order(const ivec *x, int count);
INLINE vec narrow_to_words(const ivec *x); /* the same on 4, but lane i gets those of lane i, with x[0]'s lowest */
/* `x` holds 2 runs of LANES int16, or 4 runs of LANES bytes. Lane i of the result gets element i of each run. */
INLINE vec interleave_runs(vec x, int runs);

/* The shuffles of 16 bytes that do `interleave_runs`. */
#define INTERLEAVE_2_RUNS 0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15
#define INTERLEAVE_4_RUNS 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15

/* Interleaves `count` vectors lane by lane, or with `undo` deinterleaves them. `count` is a power of two. */
INLINE void interleave(vec *v, int count, bool undo) {
    vec w[LANES];
    UNROLL for (int pass = 0; pass < __builtin_ctz((unsigned)count); pass++) {
        UNROLL for (int r = 0; r < count / 2; r++) {
            if (undo)
                unzip(v[2 * r], v[2 * r + 1], &w[r], &w[r + count / 2]);
            else
                zip(v[r], v[r + count / 2], &w[2 * r], &w[2 * r + 1]);
        }
        UNROLL for (int r = 0; r < count; r++) v[r] = w[r];
    }
}

#ifndef OWN_TRANSPOSE
INLINE void transpose(vec rows[LANES]) { interleave(rows, LANES, false); }
#endif

/* An optimization barrier that pins a value in a register. The compiler can then neither reload it for each use nor
 * contract the operation that made it into a later one. */
INLINE vec in_register(vec x) {
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#else
    __asm__("" : "+w"(x));
#endif
    return x;
}

INLINE ivec lane_numbers(void) {
    ivec numbers = {0};
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

/* A mask of the first `count` lanes. The count may be negative or above LANES. */
INLINE ivec first_lanes(int64_t count) { return lane_numbers() < (int32_t)max_i64(0, min_i64(count, LANES)); }
INLINE vec load_partial(const float *p, int count) { return load_masked(p, first_lanes(count)); }
INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec x) { *(unaligned_vec *)p = x; }
INLINE vec load_upto(const float *p, int64_t count) { return count >= LANES ? load(p) : load_partial(p, (int)count); }

INLINE void store_upto(float *p, vec x, int64_t count) {
    if (count >= LANES)
        store(p, x);
    else
        store_partial(p, x, (int)count);
}

#ifndef OWN_LOAD_LANES
/* As load_masked, with a bit for each lane. */
INLINE vec load_lanes(const float *p, uint32_t bits) {
    return bits == (1u << LANES) - 1 ? load(p) : load_masked(p, (1 << lane_numbers() & (int32_t)bits) != 0);
}
#endif

INLINE vec vec_select(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec zero_unless(ivec mask, vec x) { return (vec)(mask & (ivec)x); }
INLINE vec vec_abs(vec x) { return (vec)((ivec)x & INT32_MAX); }
/* Unlike vec_max and vec_min, these propagate a NaN in either operand. */
INLINE vec maximum(vec a, vec b) { return vec_select((a > b) | (a != a), a, b); }
INLINE vec minimum(vec a, vec b) { return vec_select((a < b) | (a != a), a, b); }
INLINE vec leaky_relu(vec x, vec slope) { return vec_select(x > 0, x, x * slope); }
INLINE float sum_lanes(vec x) { return sum_lanes4(x, x, x, x)[0]; }

/* Rounds to the nearest bfloat16, ties to even, which is the high half of each result. A NaN stays one. */
INLINE uvec round_to_bfloat16(vec x) {
    const uvec bits = (uvec)x;
    return (uvec)vec_select(x != x, splat(NAN), (vec)(bits + 0x7FFF + (bits >> 16 & 1)));
}

INLINE vec pack_bfloat16x2(vec low, vec high) {
    return (vec)(round_to_bfloat16(low) >> 16 | (round_to_bfloat16(high) & 0xFFFF0000));
}

INLINE vec emulated_dot_bfloat16x2(vec sums, vec a, vec b) {
    sums = mul_add((vec)((uvec)a & 0xFFFF0000), (vec)((uvec)b & 0xFFFF0000), sums);
    return mul_add((vec)((uvec)a << 16), (vec)((uvec)b << 16), sums);
}
