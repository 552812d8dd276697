/* The kernels for AVX2 with FMA. */
#include "runtime/kernel.h"

#ifdef __x86_64__
#include <immintrin.h>
BEGIN_TARGET("avx2,fma")

#define ISA tn_avx2
#define ISA_NAME "avx2"
#define LANES 8
#define REGISTERS 16
#define INT8X4_SUPPORT INT8X4_EMULATED
#define OWN_TRANSPOSE
#include "simd/vector.h"
#include "simd/x86_bytes.h"

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec bound, vec x) { return _mm256_max_ps(bound, x); }
INLINE vec vec_min(vec bound, vec x) { return _mm256_min_ps(bound, x); }
INLINE vec vec_sqrt(vec x) { return _mm256_sqrt_ps(x); }
INLINE vec vec_floor(vec x) { return _mm256_floor_ps(x); }
INLINE vec load_masked(const float *p, ivec mask) { return _mm256_maskload_ps(p, (__m256i)mask); }
INLINE vec load_quads(const float *const *quads) { return _mm256_loadu2_m128(quads[1], quads[0]); }

/* Stores 4, 2 and 1 lanes in turn, because masked stores are slow on AMD processors. */
INLINE void store_partial(float *p, vec x, int count) {
    __m128 part = _mm256_castps256_ps128(x);
    if (count & 4) _mm_storeu_ps(p, part), part = _mm256_extractf128_ps(x, 1), p += 4;
    if (count & 2) memcpy(p, &part, 8), part = _mm_movehl_ps(part, part), p += 2;
    if (count & 1) _mm_store_ss(p, part);
}

INLINE vec4 sum_lanes4(vec a, vec b, vec c, vec d) {
    vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    vec all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

INLINE ivec dot_int16x2(ivec sums, ivec a, ivec b) { return sums + (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

/* Two products of inputs from 0 to 127 cannot saturate 16 bits. */
INLINE ivec dot_int8x4(ivec sums, ivec inputs, ivec weights) {
    return dot_int16x2(sums, (ivec)_mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights), (ivec)_mm256_set1_epi16(1));
}

INLINE void halves(vec a, vec b, vec *low, vec *high) {
    *low = _mm256_permute2f128_ps(a, b, 0x20);
    *high = _mm256_permute2f128_ps(a, b, 0x31);
}

INLINE void zip(vec a, vec b, vec *low, vec *high) {
    halves(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), low, high);
}

INLINE void unzip(vec a, vec b, vec *even, vec *odd) {
    halves(a, b, &a, &b);
    *even = _mm256_shuffle_ps(a, b, 0x88);
    *odd = _mm256_shuffle_ps(a, b, 0xDD);
}

INLINE vec permute(vec x, ivec lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }
INLINE vec shuffle_quads(vec x, __m128i bytes) {
    return (vec)_mm256_shuffle_epi8((__m256i)x, _mm256_broadcastsi128_si256(bytes));
}

INLINE vec pack_quads(const ivec *x, int count) {
    if (count == 2) return (vec)_mm256_packus_epi32((__m256i)x[0], (__m256i)x[1]);
    return (vec)_mm256_packus_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                    _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
}

/* A shuffle of bytes stays within a half, so the halves are narrowed first and then joined. */
INLINE void store_narrowed(float *p, ivec x, int count) {
    const __m256i bytes = _mm256_set1_epi64x(count == 4 ? 0x0C080400 : 0x0D0C090805040100);
    const __m256i halves = _mm256_shuffle_epi8((__m256i)x, bytes);
    const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    if (count == 4)
        _mm_storel_epi64((__m128i *)p, _mm_unpacklo_epi32(low, high));
    else
        _mm_storeu_si128((__m128i *)p, _mm_unpacklo_epi64(low, high));
}

/* Half the shuffles of three rounds of `zip`. */
INLINE void transpose(vec rows[LANES]) {
    vec pairs[LANES], fours[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const int from = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLL for (int i = 0; i < 4; i++) halves(fours[i], fours[i + 4], &rows[i], &rows[i + 4]);
}

#include "kernels/kernels.h"
END_TARGET
#endif
