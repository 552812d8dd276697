/* The kernels for AVX-512. */
#include "runtime/kernel.h"

#ifdef __x86_64__
#include <immintrin.h>
BEGIN_TARGET("avx2,fma,avx512f,avx512dq,avx512bw,avx512vl")

#define ISA tn_avx512
#define ISA_NAME "avx512"
#include "simd/avx512.h"

INLINE ivec dot_int16x2(ivec sums, ivec a, ivec b) { return sums + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#include "kernels/kernels.h"
END_TARGET
#endif
