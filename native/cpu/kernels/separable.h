/* The two layers of a separable convolution, depthwise and pointwise, fused with the batch norms on either side of
 * them. See SeparableArgs in plan.h.
 *
 * These layers do few multiplications for each value, so their time is that of moving tensors through memory. Here each
 * tensor moves once in each pass. The operand that the layer multiplies is computed into scratch space a piece at a
 * time, which is a channel or a band of cells, and the result is summed while it is still in cache.
 *
 * Requires: blocks of whole vectors of samples. */
#pragma once

#include "kernels/activation.h"
#include "kernels/lookahead.h"

/* A tensor of a call, with its address resolved. */
typedef struct {
    float *data;
    int64_t stride;
} Channels;

/* SeparableArgs with their addresses resolved. */
typedef struct {
    const SeparableArgs *args;
    const Context *context;
    Channels x, y, dx, dy;
    Coefficients x_norm, y_norm;
    float *weights, *bias, *gain, *d_weights, *d_bias, *dx_sums, *dx_products, *scratch;
    Moment *moments;
} Layer;

static Layer resolve_layer(const SeparableArgs *args, const Context *context) {
#define AT(field) address_of(&args->field, context)
#define CHANNELS(name) .name = {AT(name.ref), args->name.stride}
#define COEFFICIENTS(name) .name = {AT(name.mean), AT(name.scale), AT(name.shift)}
#define POINTER(name) .name = (void *)AT(name)
    return (Layer){args,
                   context,
                   CHANNELS(x),
                   CHANNELS(y),
                   CHANNELS(dx),
                   CHANNELS(dy),
                   COEFFICIENTS(x_norm),
                   COEFFICIENTS(y_norm),
                   POINTER(weights),
                   POINTER(bias),
                   POINTER(gain),
                   POINTER(d_weights),
                   POINTER(d_bias),
                   POINTER(dx_sums),
                   POINTER(dx_products),
                   POINTER(scratch),
                   POINTER(moments)};
#undef AT
#undef CHANNELS
#undef COEFFICIENTS
#undef POINTER
}

INLINE float *channel_of(Channels tensor, int64_t c) { return tensor.data + c * tensor.stride; }

INLINE Normalizer input_normalizer(const Layer *layer, int64_t c) {
    return normalizer(layer->x_norm, c, layer->args->low, layer->args->high);
}

INLINE void add_gradient_sums(const Layer *layer, int64_t c, GradientSums sums) {
    const vec4 both = sum_lanes4(sums.plain, sums.centred, sums.plain, sums.centred);
    layer->dx_sums[c] += both[0], layer->dx_products[c] += both[1];
}

/* One vector of samples in each of `rows` runs of cells of a channel, and where they go in the scratch space. */
typedef struct {
    int64_t channel, offset, rows, columns; /* `offset` is that of the first cell in the channel */
    int lane;
    float *to;
    int64_t to_row, to_step;
} Piece;

/* Loops over a piece, with each cell's offset in its channel as `from`, and in the scratch space as `to`. */
#define EACH_CELL(piece, lanes)                                                                                        \
    for (int64_t row = 0, from = (piece).offset + (piece).lane; row < (piece).rows; row++)                             \
        for (int64_t to = row * (piece).to_row, end = from + (piece).columns * (lanes); from != end;                   \
             from += (lanes), to += (piece).to_step)

/* Computes a piece of the layer's input. Lanes without a sample become zero. */
static void stage_input(const Layer *layer, Piece piece) {
    const int64_t lanes = layer->context->lanes;
    const ivec samples = first_lanes(layer->context->valid_lanes - piece.lane);
    const Normalizer by = input_normalizer(layer, piece.channel);
    const float *x = channel_of(layer->x, piece.channel);
    EACH_CELL(piece, lanes) store(piece.to + to, zero_unless(samples, normalized(by, load(x + from))));
}

/* The same for the gradient of the layer's output, which it adds to that of the bias. */
static void stage_output_gradient(const Layer *layer, Piece piece) {
    const int64_t lanes = layer->context->lanes, c = piece.channel;
    const ivec samples = first_lanes(layer->context->valid_lanes - piece.lane);
    const float *dy = channel_of(layer->dy, c);
    if (!layer->gain) {
        EACH_CELL(piece, lanes) store(piece.to + to, zero_unless(samples, load(dy + from)));
        return;
    }
    const Normalizer by = normalizer(layer->y_norm, c, 0, 0);
    const float *y = channel_of(layer->y, c);
    const vec gain = splat(layer->gain[c]);
    vec sum = splat(0);
    EACH_CELL(piece, lanes) {
        const vec correction = mul_add(load(y + from) - by.mean, by.scale, by.shift);
        const vec gradient = zero_unless(samples, mul_add(load(dy + from), gain, correction));
        store(piece.to + to, gradient);
        sum += gradient;
    }
    if (layer->d_bias) layer->d_bias[c] += sum_lanes(sum);
}

/* In the thread group's first round, sets the sums of some input channels, output channels and weights to zero. */
static void start_sums(const Layer *layer, Range inputs, Range outputs, Range weights) {
#define CLEAR(name, range)                                                                                             \
    if (layer->name) memset(layer->name + range.start, 0, (size_t)(range.stop - range.start) * sizeof *layer->name)
    if (layer->context->round) return;
    CLEAR(dx_sums, inputs);
    CLEAR(dx_products, inputs);
    CLEAR(d_bias, outputs);
    CLEAR(moments, outputs);
    CLEAR(d_weights, weights);
#undef CLEAR
}

/* Adds to `ahead` the given cells and channels of those tensors that the call has. */
static void expect_operands(Lookahead *ahead, const Layer *layer, Range inputs, Range outputs, Range x_cells,
                            Range y_cells) {
    const Channels tensors[] = {layer->dx, layer->x, layer->y, layer->dy};
    const int64_t lanes = layer->context->lanes;
    for (int i = 0; i < MAX_LOOKAHEAD_REGIONS; i++) {
        const Range channels = i < 2 ? inputs : outputs, cells = i < 2 ? x_cells : y_cells;
        if (tensors[i].data && channels.start < channels.stop && cells.start < cells.stop)
            expect_region(ahead, (Region){channel_of(tensors[i], channels.start) + cells.start * lanes,
                                          (cells.stop - cells.start) * lanes, tensors[i].stride,
                                          channels.stop - channels.start});
    }
}

#include "kernels/separable_depthwise.h"
#include "kernels/separable_pointwise.h"
