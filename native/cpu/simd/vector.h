/* The vector vocabulary that kernels are written in. An instruction set's file defines LANES and REGISTERS, includes
 * this, and then defines the functions declared here; the rest is the compiler's vector arithmetic. */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float loose_vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float quad __attribute__((vector_size(16)));

#ifdef QUADS
INLINE ivec add_quads(ivec sums, ivec inputs, ivec weights); /* adds the products of each lane's four int8 */
#else
#define QUADS QUADS_NEVER
#define add_quads(sums, inputs, weights) (sums) /* in tiles that are never built */
#endif

INLINE vec splat(float x);
INLINE vec mul_add(vec a, vec b, vec c);
INLINE vec at_least(vec bound, vec x); /* both pass on a NaN in x */
INLINE vec at_most(vec bound, vec x);
INLINE vec root(vec x);
INLINE vec round_down(vec x);
INLINE vec load_lanes(const float *p, ivec mask); /* touches only the chosen lanes; the others are zero */
INLINE void store_some(float *p, vec x, int count);
INLINE quad totals(vec a, vec b, vec c, vec d);     /* the sum of each one's lanes */
INLINE ivec add_pairs(ivec sums, ivec a, ivec b);   /* adds the products of each lane's two int16 */
INLINE void zip(vec a, vec b, vec *low, vec *high); /* a0 b0 a1 b1 ... */
INLINE void unzip(vec a, vec b, vec *even, vec *odd);

/* Interleaves `count` vectors, a power of two, lane by lane; or undoes that. */
INLINE void interleave(vec *v, int count, bool undo) {
    vec w[LANES];
    UNROLL for (int round = 0; round < __builtin_ctz((unsigned)count); round++) {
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

/* Stops the compiler from loading a value again for each use, or fusing its rounding away. */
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

INLINE ivec first_lanes(int64_t count) { return lane_numbers() < (int32_t)most(0, least(count, LANES)); }
INLINE vec load_some(const float *p, int count) { return load_lanes(p, first_lanes(count)); }
INLINE vec load(const float *p) { return *(const loose_vec *)p; }
INLINE void store(float *p, vec x) { *(loose_vec *)p = x; }
INLINE vec load_upto(const float *p, int64_t count) { return count >= LANES ? load(p) : load_some(p, (int)count); }

INLINE void store_upto(float *p, vec x, int64_t count) {
    if (count >= LANES)
        store(p, x);
    else
        store_some(p, x, (int)count);
}

INLINE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec keep(ivec mask, vec x) { return (vec)(mask & (ivec)x); }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec larger(vec a, vec b) { return choose((a > b) | (a != a), a, b); }
INLINE vec smaller(vec a, vec b) { return choose((a < b) | (a != a), a, b); }
INLINE float total(vec x) { return totals(x, x, x, x)[0]; }
