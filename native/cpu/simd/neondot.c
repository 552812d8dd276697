/* The kernels for NEON with its integer dot products. */
#include "runtime/kernel.h"

#ifdef __aarch64__
#include <arm_neon.h>
#ifdef __clang__
BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD) /* naming an architecture would lower this build's own */
BEGIN_TARGET("+dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define ISA tn_neondot
#define ISA_NAME "neondot"
#define INT8X4_SUPPORT INT8X4_ALWAYS
#include "simd/neon.h"

/* Not vdotq_s32, which some compilers offer only if the whole file is built for a later architecture. */
INLINE ivec dot_int8x4(ivec sums, ivec inputs, ivec weights) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(inputs), "w"(weights));
    return sums;
}

#include "kernels/kernels.h"
END_TARGET
#endif
