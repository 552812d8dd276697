/* The vector vocabulary of AVX-512, apart from integer products. */
#pragma once

#define LANES 16
#define REGISTERS 32
#define OWN_LOAD_LANES
#define OWN_TRANSPOSE
#include "simd/vector.h"
#include "simd/x86_bytes.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec bound, vec x) { return _mm512_max_ps(bound, x); }
INLINE vec vec_min(vec bound, vec x) { return _mm512_min_ps(bound, x); }
INLINE vec vec_sqrt(vec x) { return _mm512_sqrt_ps(x); }
INLINE vec vec_floor(vec x) { return _mm512_floor_ps(x); }
INLINE vec load_masked(const float *p, ivec mask) {
    return _mm512_maskz_loadu_ps(_mm512_movepi32_mask((__m512i)mask), p);
}
INLINE vec load_lanes(const float *p, uint32_t bits) { return _mm512_maskz_loadu_ps((__mmask16)bits, p); }
INLINE void store_partial(float *p, vec x, int count) { _mm512_mask_storeu_ps(p, (__mmask16)((1u << count) - 1), x); }

INLINE vec load_quads(const float *const *quads) {
    const __m512 first = _mm512_castps128_ps512(_mm_loadu_ps(quads[0]));
    const __m512 two = _mm512_insertf32x4(first, _mm_loadu_ps(quads[1]), 1);
    return _mm512_insertf32x4(_mm512_insertf32x4(two, _mm_loadu_ps(quads[2]), 2), _mm_loadu_ps(quads[3]), 3);
}

INLINE vec4 sum_lanes4(vec a, vec b, vec c, vec d) {
    vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

/* As many shuffles as four rounds of `zip`, but half of them stay within 128 bits, and none needs a copy of a source.
 */
INLINE void transpose(vec rows[LANES]) {
    vec v[LANES], w[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2) {
        v[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        v[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL for (int i = 0; i < LANES / 2; i++) {
        const int from = i / 2 * 4 + i % 2;
        w[2 * i] = _mm512_shuffle_ps(v[from], v[from + 2], 0x44);
        w[2 * i + 1] = _mm512_shuffle_ps(v[from], v[from + 2], 0xEE);
    }
    UNROLL for (int i = 0; i < LANES / 2; i++) {
        const int from = i / 4 * 8 + i % 4;
        v[from] = _mm512_shuffle_f32x4(w[from], w[from + 4], 0x88);
        v[from + 4] = _mm512_shuffle_f32x4(w[from], w[from + 4], 0xDD);
    }
    UNROLL for (int i = 0; i < LANES / 2; i++) {
        rows[i] = _mm512_shuffle_f32x4(v[i], v[i + 8], 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(v[i], v[i + 8], 0xDD);
    }
}

INLINE vec from_pair(vec a, vec b, ivec lanes) { return _mm512_permutex2var_ps(a, (__m512i)lanes, b); }

INLINE void zip(vec a, vec b, vec *low, vec *high) {
    const ivec lanes = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
    *low = from_pair(a, b, lanes);
    *high = from_pair(a, b, lanes + LANES / 2);
}

INLINE void unzip(vec a, vec b, vec *even, vec *odd) {
    *even = from_pair(a, b, lane_numbers() * 2);
    *odd = from_pair(a, b, lane_numbers() * 2 + 1);
}

INLINE vec permute(vec x, ivec lanes) { return _mm512_permutexvar_ps((__m512i)lanes, x); }
INLINE vec shuffle_quads(vec x, __m128i bytes) {
    return (vec)_mm512_shuffle_epi8((__m512i)x, _mm512_broadcast_i32x4(bytes));
}

INLINE vec pack_quads(const ivec *x, int count) {
    if (count == 2) return (vec)_mm512_packus_epi32((__m512i)x[0], (__m512i)x[1]);
    return (vec)_mm512_packus_epi16(_mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
                                    _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]));
}

INLINE void store_narrowed(float *p, ivec x, int count) {
    if (count == 4)
        _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8((__m512i)x));
    else
        _mm256_storeu_si256((__m256i *)p, _mm512_cvtepi32_epi16((__m512i)x));
}
