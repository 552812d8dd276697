/* Elementary functions on vectors, to a few units in the last place. Denormals count as zero. */
#pragma once

#define POLYNOMIAL(x, ...) polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

/* Horner's rule. The coefficient of the highest power comes first. */
INLINE vec polynomial(vec x, const float *coefficients, int count) {
    vec sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = mul_add(sum, x, splat(coefficients[i]));
    return sum;
}

/* Rounds to the nearest whole number, ties to even, as adding 2^23 does. Larger floats are whole already. */
INLINE vec vec_round(vec x) {
    const vec rounder = (vec)(((ivec)x & INT32_MIN) | (ivec)splat(0x1p23f));
    return vec_select(vec_abs(x) < 0x1p23f, (x + rounder) - rounder, x);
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

/* tanh |x| = t / (t + 2) with t = exp(2|x|) - 1, which is 2^n (p + 1) - 1 for a minimax polynomial p in the reduced
 * argument. It is accurate near 0, and also near 1, which it reaches exactly, so that a saturated unit has a slope of
 * zero. */
INLINE vec vec_tanh(vec x) {
    const float rounder = 12582912.0f + 127;
    const vec magnitude = vec_min(splat(10.0f), vec_abs(x));
    const vec shifted = mul_add(magnitude, splat(2.88539008f), splat(rounder)), power = (vec)((uvec)shifted << 23);
    const vec r = mul_add(shifted - rounder, splat(-0.346573590f), magnitude);
    const vec p = r * POLYNOMIAL(r, 0.0888480485f, 0.267730575f, 0.666675229f, 1.33332345f, 2.0f, 2.0f);
    const vec t = mul_add(power, p, power - 1);
    return (vec)((ivec)(t / (t + 2)) | ((ivec)x & INT32_MIN));
}

INLINE vec vec_sigmoid(vec x) { return 1 / (1 + vec_exp(-x)); }

/* The derivatives of tanh and of the sigmoid, from their values. */
INLINE vec tanh_slope(vec y) { return 1 - y * y; }
INLINE vec sigmoid_slope(vec y) { return y - y * y; }

/* Huge angles need far more bits of pi than a vector formula has, and are rare, so the C library takes them. */
static __attribute__((noinline, cold)) void sine_of_huge_angles(const vec *x, vec *y, float limit, int quarter_turns) {
    for (int i = 0; i < LANES; i++)
        if (fabsf((*x)[i]) > limit) (*y)[i] = quarter_turns ? cosf((*x)[i]) : sinf((*x)[i]);
}

/* sin(x + quarter_turns * pi/2), for 0 or 1 quarter turns. Cody-Waite range reduction, x = n pi/2 + r with pi/2 in
 * three parts, and then the Taylor polynomial of the sine or the cosine of r, as the quadrant n requires. */
INLINE vec vec_sine(vec x, int quarter_turns) {
    const float rounder = 12582912.0f, limit = 262144.0f;
    const vec shifted = mul_add(x, splat(0.636619772f), splat(rounder)), n = shifted - rounder;
    const vec r =
        mul_add(n, splat(1.71512451e-15f), mul_add(n, splat(4.37113883e-8f), mul_add(n, splat(-1.57079637f), x)));
    const vec t = r * r;
    const vec sine = mul_add(r * t, POLYNOMIAL(t, 1 / 362880.0f, -1 / 5040.0f, 1 / 120.0f, -1 / 6.0f), r);
    const vec cosine = POLYNOMIAL(t, -1 / 3628800.0f, 1 / 40320.0f, -1 / 720.0f, 1 / 24.0f, -0.5f, 1.0f);
    const uvec quadrant = (uvec)shifted + (unsigned)quarter_turns;
    const vec y = (vec)((uvec)vec_select((quadrant & 1) != 0, cosine, sine) ^ (quadrant >> 1 << 31));
    if (sum_lanes(zero_unless(vec_abs(x) > limit, splat(1))) == 0) return y;
    vec angles = x, patched = y;
    sine_of_huge_angles(&angles, &patched, limit, quarter_turns);
    return patched;
}

/* GELU or its derivative, by the formulas of ops/activations.py. */
INLINE vec vec_gelu(vec x, bool derivative) {
    const vec density = vec_exp(mul_add(x * x, splat(-0.5f), splat(-0.918938533f)));
    const vec t = 1 / mul_add(vec_abs(x), splat(0.2316419f), splat(1));
    const vec tail = density * t * POLYNOMIAL(t, 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.31938153f);
    if (derivative) return mul_add(x, density, vec_select(x > 0, 1 - tail, tail));
    return mul_add(-vec_abs(x), tail, vec_max(splat(0), x));
}
