/* The kernels for NEON, which every 64-bit Arm processor has. */
#include "runtime/kernel.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define ISA tn_neon
#define ISA_NAME "neon"
#include "simd/neon.h"

#include "kernels/kernels.h"
#endif
