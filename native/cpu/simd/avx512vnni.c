/* The kernels for AVX-512 with its integer dot products. */
#include "runtime/kernel.h"

#ifdef __x86_64__
#include <immintrin.h>
BEGIN_TARGET("avx2,fma,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")

#define ISA tn_avx512vnni
#define ISA_NAME "avx512vnni"
#define INT8X4_SUPPORT INT8X4_NOT_NEGATIVE /* the instruction takes one side as unsigned */
#define NATIVE_BFLOAT16 true
#include "simd/avx512.h"

INLINE ivec dot_int16x2(ivec sums, ivec a, ivec b) {
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE ivec dot_int8x4(ivec sums, ivec inputs, ivec weights) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)inputs, (__m512i)weights);
}

/* In assembly, so that the compiler uses AVX512-BF16 nowhere else: not every processor with VNNI has it. */
INLINE vec dot_bfloat16x2(vec sums, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

#include "kernels/kernels.h"
END_TARGET
#endif
