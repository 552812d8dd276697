/* The vector vocabulary of NEON, apart from dot products. */
#pragma once

#define LANES 4
#define REGISTERS 32
#include "simd/vector.h"

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec mul_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_max(vec bound, vec x) { return vmaxq_f32(bound, x); }
INLINE vec vec_min(vec bound, vec x) { return vminq_f32(bound, x); }
INLINE vec vec_sqrt(vec x) { return vsqrtq_f32(x); }
INLINE vec vec_floor(vec x) { return vrndmq_f32(x); }
INLINE vec load_quads(const float *const *quads) { return vld1q_f32(quads[0]); }
INLINE vec load_masked(const float *p, ivec mask) {
    return (vec){mask[0] ? p[0] : 0, mask[1] ? p[1] : 0, mask[2] ? p[2] : 0, mask[3] ? p[3] : 0};
}

INLINE void store_partial(float *p, vec x, int count) {
    UNROLL for (int i = 0; i < LANES - 1; i++) if (i < count) p[i] = x[i];
}

INLINE vec4 sum_lanes4(vec a, vec b, vec c, vec d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

INLINE ivec dot_int16x2(ivec sums, ivec a, ivec b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sums + (ivec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE void zip(vec a, vec b, vec *low, vec *high) { *low = vzip1q_f32(a, b), *high = vzip2q_f32(a, b); }
INLINE void unzip(vec a, vec b, vec *even, vec *odd) { *even = vuzp1q_f32(a, b), *odd = vuzp2q_f32(a, b); }

INLINE vec interleave_runs(vec x, int runs) {
    return (vec)vqtbl1q_u8((uint8x16_t)x,
                           runs == 4 ? (uint8x16_t){INTERLEAVE_4_RUNS} : (uint8x16_t){INTERLEAVE_2_RUNS});
}

INLINE vec narrow_in_order(const ivec *x, int count) {
    if (count == 2) return (vec)vqmovun_high_s32(vqmovun_s32((int32x4_t)x[0]), (int32x4_t)x[1]);
    const int16x8_t low = vqmovn_high_s32(vqmovn_s32((int32x4_t)x[0]), (int32x4_t)x[1]);
    const int16x8_t high = vqmovn_high_s32(vqmovn_s32((int32x4_t)x[2]), (int32x4_t)x[3]);
    return (vec)vqmovun_high_s16(vqmovun_s16(low), high);
}

INLINE vec narrow_to_words(const ivec *x) { return interleave_runs(narrow_in_order(x, 4), 4); }

INLINE void store_narrowed(float *p, ivec x, int count) {
    const int16x4_t halves = vmovn_s32((int32x4_t)x);
    if (count == 4)
        vst1_lane_f32(p, (float32x2_t)vmovn_s16(vcombine_s16(halves, halves)), 0);
    else
        vst1_f32(p, (float32x2_t)halves);
}
