/* Batch norm and a clamp, and the clamp's gradient, as parts of a layer's kernel. */
#pragma once

/* The batch norm of all channels, or null pointers. */
typedef struct {
    const float *mean, *scale, *shift;
} Coefficients;

/* One channel's batch norm and clamp. Without a batch norm, it changes nothing. */
typedef struct {
    vec mean, scale, shift, low, high;
} Normalizer;

INLINE Normalizer normalizer(Coefficients from, int64_t c, float low, float high) {
    if (!from.mean) return (Normalizer){splat(0), splat(1), splat(0), splat(low), splat(high)};
    return (Normalizer){splat(from.mean[c]), splat(from.scale[c]), splat(from.shift[c]), splat(low), splat(high)};
}

INLINE vec normalized(Normalizer by, vec x) {
    return vec_min(by.high, vec_max(by.low, mul_add(x - by.mean, by.scale, by.shift)));
}

/* The sums that the gradient of the input's batch norm needs, lane by lane. */
typedef struct {
    vec plain, centred;
} GradientSums;

/* The gradient before the clamp, from the one after it. It is added to `sums`. */
INLINE vec through_clamp(Normalizer by, vec x, vec gradient, GradientSums *sums) {
    const vec output = normalized(by, x), passed = zero_unless((output > by.low) & (output < by.high), gradient);
    sums->plain += passed, sums->centred = mul_add(passed, x - by.mean, sums->centred);
    return passed;
}

/* ActivationRefs with their addresses resolved. */
typedef struct {
    Coefficients norm;
    float low, high;
} Activation;

INLINE Activation resolve_activation(const ActivationRefs *refs, const Context *context) {
    const NormRefs *norm = &refs->norm;
    return (Activation){
        {address_of(&norm->mean, context), address_of(&norm->scale, context), address_of(&norm->shift, context)},
        refs->low,
        refs->high};
}

INLINE Normalizer activation_of(const Activation *activation, int64_t c) {
    return normalizer(activation->norm, c, activation->low, activation->high);
}

/* ClampGradientRefs with their addresses resolved. */
typedef struct {
    const float *x;
    int64_t stride;
    Activation activation;
    float *sums, *centred_sums;
} ClampGradient;

static ClampGradient resolve_clamp_gradient(const ClampGradientRefs *refs, const Context *context) {
    return (ClampGradient){address_of(&refs->x.ref, context), refs->x.stride,
                           resolve_activation(&refs->activation, context), address_of(&refs->sums, context),
                           address_of(&refs->centred_sums, context)};
}

/* A lower bound that lets no gradient pass in lanes without a sample. The vector starts at `lane` of its block. */
INLINE vec closed_in_empty_lanes(float low, int64_t lane, const Context *context) {
    return vec_select(first_lanes(context->valid_lanes - lane), splat(low), splat(INFINITY));
}
