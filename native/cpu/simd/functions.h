/* Elementary functions on vectors, to a few units in the last place. Denormals count as zero. */
#pragma once

#define POLYNOMIAL(x, ...) polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

/* Horner's rule. The coefficient of the highest power comes first. */
INLINE vec polynomial(vec x, const float *coefficients, int count) {
    vec sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = mul_add(sum, x, splat(coefficients[i]));
    return sum;
}

/* Cody-Waite range reduction, x = n ln 2 + r with ln 2 in two parts, and then a Taylor polynomial in r. */
INLINE vec vec_exp(vec x) {
    const float rounder = 12582912.0f + 126; /* adding 1.5 * 2^23 leaves the nearest whole number in the low bits */
    x = vec_min(splat(89.0f), vec_max(splat(-87.5f), x));
    vec shifted = mul_add(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    /* Twice the series times 2^(n-1), so that the largest results do not overflow early. */
    vec twice = POLYNOMIAL(r, 2 / 720.0f, 2 / 120.0f, 2 / 24.0f, 2 / 6.0f, 1.0f, 2.0f, 2.0f);
    return twice * (vec)((uvec)shifted << 23);
}

/* With x = mantissa * 2^exponent, log(mantissa) = 2 atanh(s), which is summed as a series in s. */
INLINE vec vec_log(vec x) {
    ivec exponent = (ivec)((uvec)x - 0x3F3504F3) >> 23; /* leaves a mantissa between sqrt(1/2) and sqrt(2) */
    vec mantissa = (vec)((uvec)x - ((uvec)exponent << 23)), s = (mantissa - 1) / (mantissa + 1);
    vec series = s * POLYNOMIAL(s * s, 2 / 9.0f, 2 / 7.0f, 2 / 5.0f, 2 / 3.0f, 2.0f);
    vec y = mul_add(__builtin_convertvector(exponent, vec), splat(0.693147181f), series);
    return vec_select(x > 0, vec_select(x < INFINITY, y, x), vec_select(x == 0, splat(-INFINITY), splat(NAN)));
}

INLINE vec vec_log1p(vec x) {
    vec u = x + 1; /* the factor x / (u - 1) cancels the error of this rounding */
    return vec_select((u == 1) | (u == INFINITY), x, vec_log(u) * (x / (u - 1)));
}

/* A minimax rational approximation. Beyond 8.12, tanh is within two units in the last place of 1. */
INLINE vec vec_tanh(vec x) {
    x = vec_min(splat(8.12f), vec_max(splat(-8.12f), x));
    vec t = x * x;
    return x * POLYNOMIAL(t, 1.4332902e-8f, 2.12992927e-5f, 0.0035370728f, 0.134158552f, 1.0f) /
           POLYNOMIAL(t, 8.17183718e-7f, 0.000335376331f, 0.0260344688f, 0.467491806f, 1.0f);
}
