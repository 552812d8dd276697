/* The depthwise layer of separable.h, a channel at a time.
 *
 * Both passes are stencils on a padded plane in the scratch space: the forward pass on the input, and the backward pass
 * on the output's gradient. In the latter, each load also serves the weight gradient, whose other factor is the input
 * at the very cell that is being computed. So the input is only ever normalized in a register. */
#pragma once

enum { CELLS_PER_TURN = 8 }; /* so many vectors are computed between two calls of `look_ahead` */

/* Computes one stencil for one vector of samples of channel `c`. `taps` is its number of taps. */
INLINE void apply_stencil(int taps, bool backward, const Layer *layer, const Stencil *where, int64_t c, int lane,
                          Lookahead *ahead) {
    const Stencil stencil = *where; /* local copies, which stores cannot alias */
    const StencilSteps steps = layer->args->steps;
    const float *filter = layer->weights + c * layer->args->taps, *plane = layer->scratch;
    const float *x = channel_of(layer->x, c);
    float *result = channel_of(backward ? layer->dx : layer->y, c);
    const bool passes_clamp = backward && stencil.is_last && layer->dx_sums;
    const vec start = splat(!backward && layer->bias ? layer->bias[c] : 0);
    const Normalizer by = input_normalizer(layer, c);
    vec weights[MAX_STENCIL_TAPS], d_weights[MAX_STENCIL_TAPS];
    UNROLL for (int t = 0; t < taps; t++) weights[t] = splat(filter[stencil.taps[t]]), d_weights[t] = splat(0);
    GradientSums sums = {splat(0), splat(0)};
    for (int64_t row = 0; row < stencil.rows; row++) {
        const float *source = plane + row * steps.source_row;
        int64_t cell = stencil.first_result + row * steps.result_row + lane;
        for (int64_t left = stencil.columns; left > 0; left -= CELLS_PER_TURN) {
            look_ahead(ahead);
            for (int64_t i = min_i64(left, CELLS_PER_TURN); i > 0; i--, source += steps.source, cell += steps.result) {
                const vec raw = backward ? load(x + cell) : splat(0), input = normalized(by, raw);
                vec chains[2] = {stencil.is_first ? start : load(result + cell), splat(0)}; /* to hide the latency */
                UNROLL for (int t = 0; t < taps; t++) {
                    const vec value = load(source + stencil.offsets[t]), held = backward ? in_register(value) : value;
                    chains[t % 2] = t == 1 ? held * weights[t] : mul_add(held, weights[t], chains[t % 2]);
                    if (backward) d_weights[t] = mul_add(held, input, d_weights[t]);
                }
                const vec total = taps > 1 ? chains[0] + chains[1] : chains[0];
                store(result + cell, passes_clamp ? through_clamp(by, raw, total, &sums) : total);
            }
        }
    }
    if (!backward) return;
    UNROLL for (int t = 0; t < taps; t++) layer->d_weights[c * layer->args->taps + stencil.taps[t]] +=
        sum_lanes(d_weights[t]);
    if (passes_clamp) add_gradient_sums(layer, c, sums);
}

#define EVERY_TAP_COUNT(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9)
#define DEFINE_STENCIL(name, taps, backward)                                                                           \
    static void name##_##taps(const Layer *layer, const Stencil *stencil, int64_t c, int lane, Lookahead *ahead) {     \
        apply_stencil(taps, backward, layer, stencil, c, lane, ahead);                                                 \
    }
#define DEFINE_STENCILS(taps) DEFINE_STENCIL(forward_stencil, taps, false) DEFINE_STENCIL(backward_stencil, taps, true)
#define LIST_STENCILS(taps) {forward_stencil_##taps, backward_stencil_##taps},

EVERY_TAP_COUNT(DEFINE_STENCILS)
static void (*const STENCILS[MAX_STENCIL_TAPS + 1][2])(const Layer *, const Stencil *, int64_t, int,
                                                       Lookahead *) = {EVERY_TAP_COUNT(LIST_STENCILS)};

/* Writes zeros around the image in the plane. */
static void clear_padding(float *plane, PaddedPlane shape) {
    int64_t done = 0;
    for (int64_t row = 0; row <= shape.rows; row++) {
        const int64_t next = row < shape.rows ? shape.origin + row * shape.row_stride : shape.words;
        for (; done < next; done += LANES) store(plane + done, splat(0));
        done += shape.columns * LANES;
    }
}

/* Computes the forward pass or, if there is a `dy`, the backward pass. Shards divide the channels. */
static void depthwise_kernel(const void *arguments, const Context *context) {
    const SeparableArgs *args = arguments;
    const Layer layer = resolve_layer(args, context);
    const bool backward = layer.dy.data;
    const Range channels = shard_range(args->inputs, context->shard, context->shards);
    const PaddedPlane plane = args->plane;
    start_sums(&layer, channels, channels, (Range){channels.start * args->taps, channels.stop * args->taps});
    clear_padding(layer.scratch, plane);
    int64_t turns = 0;
    for (const Stencil *stencil = args->stencils; stencil != args->stencils + args->stencil_count; stencil++)
        turns += stencil->rows * ceil_div(stencil->columns, CELLS_PER_TURN) * (context->lanes / LANES);

    for (int64_t c = channels.start; c < channels.stop; c++) {
        Lookahead ahead = {0}; /* the next channel may be another shard's, which is likely to follow on this thread */
        const Range next = {c + 1, min_i64(c + 2, args->inputs)};
        expect_operands(&ahead, &layer, next, next, (Range){0, args->x_cells}, (Range){0, args->y_cells});
        spread_over(&ahead, turns);
        for (int lane = 0; lane < context->lanes; lane += LANES) {
            const Piece piece = {
                c, 0, plane.rows, plane.columns, lane, layer.scratch + plane.origin, plane.row_stride, LANES};
            (backward ? stage_output_gradient : stage_input)(&layer, piece);
            for (const Stencil *stencil = args->stencils; stencil != args->stencils + args->stencil_count; stencil++)
                STENCILS[stencil->tap_count][backward](&layer, stencil, c, lane, &ahead);
        }
        if (layer.moments)
            add_moments(layer.moments + c, channel_of(layer.y, c), args->y_cells * context->lanes, context);
    }
}
