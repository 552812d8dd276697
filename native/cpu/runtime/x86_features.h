/* What an x86 processor can run, read from CPUID and XGETBV. The compilers' own __builtin_cpu_supports needs a support
 * library, and where a toolchain stubs that out, it denies every feature. */
#pragma once

#include <cpuid.h>
#include <stdbool.h>

typedef struct {
    unsigned eax, ebx, ecx, edx;
} CpuidLeaf;

enum { LEAF_VENDOR = 0, LEAF_FEATURES = 1, LEAF_EXTENDED_FEATURES = 7 };

/* The bits of XCR0 for the registers that the operating system must save when it switches threads. */
enum { STATE_AVX = 0x06, STATE_AVX512 = 0xE6 };

/* All zeros if the processor has no such leaf. */
static inline CpuidLeaf read_cpuid(unsigned leaf, unsigned subleaf) {
    CpuidLeaf result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

static inline bool has_bits(unsigned value, unsigned bits) { return (value & bits) == bits; }

static inline bool system_saves(unsigned state) {
    if (!has_bits(read_cpuid(LEAF_FEATURES, 0).ecx, bit_OSXSAVE)) return false; /* XGETBV would fault */
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_bits(low, state);
}

static inline bool has_avx2_and_fma(void) {
    return system_saves(STATE_AVX) && has_bits(read_cpuid(LEAF_FEATURES, 0).ecx, bit_AVX | bit_FMA) &&
           has_bits(read_cpuid(LEAF_EXTENDED_FEATURES, 0).ebx, bit_AVX2);
}

static inline bool has_avx512(void) {
    const unsigned subsets = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return has_avx2_and_fma() && system_saves(STATE_AVX512) &&
           has_bits(read_cpuid(LEAF_EXTENDED_FEATURES, 0).ebx, subsets);
}

static inline bool has_avx512_vnni(void) {
    return has_avx512() && has_bits(read_cpuid(LEAF_EXTENDED_FEATURES, 0).ecx, bit_AVX512VNNI);
}

static inline bool has_avx512_bfloat16(void) {
    const unsigned last_subleaf = read_cpuid(LEAF_EXTENDED_FEATURES, 0).eax;
    return has_avx512() && last_subleaf >= 1 && has_bits(read_cpuid(LEAF_EXTENDED_FEATURES, 1).eax, bit_AVX512BF16);
}

static inline bool is_amd(void) { return read_cpuid(LEAF_VENDOR, 0).ebx == signature_AMD_ebx; }
