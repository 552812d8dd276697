// Functions whose built-in forms are too rough for float32 on some drivers, or undefined for NaN.

bvec4 is_nan(vec4 x) { return greaterThan(floatBitsToUint(x) << 1, uvec4(0xFF000000u)); }
bvec4 is_not_finite(uvec4 bits) { return greaterThanEqual(bits << 1, uvec4(0xFF000000u)); }

// NaN wins, as in NumPy, so that it reaches the check for finite values.
vec4 maximum(vec4 a, vec4 b) { return mix(mix(b, a, greaterThan(a, b)), a, is_nan(a)); }
vec4 minimum(vec4 a, vec4 b) { return mix(mix(b, a, lessThan(a, b)), a, is_nan(a)); }

// log(whole), where part = whole - 1. The built-in bounds only the absolute error near 1.
vec4 logarithm(vec4 whole, vec4 part) {
    vec4 s = part / (part + 2.0), z = s * s;
    vec4 near = s * (2.0 + z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9 + z * (2.0 / 11))))));
    return mix(log(whole), near, lessThan(abs(part), vec4(0.375)));
}

vec4 hyperbolic_tangent(vec4 x) {
    vec4 z = x * x;
    vec4 near = x + x * z * (-1.0 / 3 + z * (2.0 / 15 + z * (-17.0 / 315 + z * (62.0 / 2835))));
    vec4 far = 1.0 - 2.0 / (exp(2.0 * x) + 1.0);
    return mix(far, near, lessThan(z, vec4(0.09)));
}

// Ties go away from zero; adding a half would round twice.
ivec4 quantized(vec4 x) {
    precise vec4 steps = clamp(x, -127.0, 127.0), whole = trunc(steps), rest = steps - whole;
    return ivec4(whole) + ivec4(rest * 2.0);
}

// The hash of backends/reference.py.
uvec4 mixed(uvec4 bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return bits ^ bits >> 16;
}
