/* The pointwise layer of separable.h, a band of cells at a time.
 *
 * The scratch space holds the band of each input channel and, in the backward pass, of each output channel's gradient.
 * A product is computed for a few channels at a time, which are then finished while they are in L1. */
#pragma once

/* The tile of the weight gradient. Its columns are as many as `sum_lanes4` reduces at once. */
enum { DOT_ROWS = GEMM_MR, DOT_COLUMNS = POINTWISE_INPUT_MULTIPLE };

typedef struct {
    Range cells;
    int64_t vectors;
    Matrix inputs, gradients; /* in the scratch space, with a row for each channel */
    Lookahead ahead;
} Band;

/* Computes a band of each of `channels` into the scratch space at `to`, with the function `stage`. */
static void stage_band(const Layer *layer, const Band *band, void (*stage)(const Layer *, Piece), Matrix to,
                       int64_t channels) {
    const int lanes = layer->context->lanes;
    const int64_t cells = band->cells.stop - band->cells.start;
    for (int64_t c = 0; c < channels; c++)
        for (int lane = 0; lane < lanes; lane += LANES)
            stage(layer, (Piece){c, band->cells.start * lanes, 1, cells, lane, element(to, c, 0) + lane, 0, lanes});
}

/* Adds a band of channel `c` of the result to the sums that follow the layer. The input's gradient passes the clamp. */
INLINE void finish_channel(const Layer *layer, const Band *band, int64_t c, float *result, bool backward) {
    const int64_t words = band->vectors * LANES;
    if (!backward && layer->moments) add_moments(layer->moments + c, result, words, layer->context);
    if (!backward || !layer->dx_sums) return;
    const float *x = channel_of(layer->x, c) + band->cells.start * layer->context->lanes;
    const Normalizer by = input_normalizer(layer, c);
    GradientSums sums = {splat(0), splat(0)};
    for (int64_t i = 0; i < words; i += LANES)
        store(result + i, through_clamp(by, load(x + i), load(result + i), &sums));
    add_gradient_sums(layer, c, sums);
}

INLINE int64_t product_tiles(int64_t channels, int64_t vectors) {
    return ceil_div(channels, GEMM_MR) * ceil_div(vectors, GEMM_NR);
}

/* Computes a band of the output or of the input's gradient. */
static void multiply_band(const Layer *layer, Band *band, bool backward) {
    const SeparableArgs *args = layer->args;
    const Channels result = backward ? layer->dx : layer->y;
    const int64_t rows = backward ? args->inputs : args->outputs;
    vec biases[GEMM_MR];
    Gemm gemm = {.b = backward ? band->gradients : band->inputs, .depth = backward ? args->outputs : args->inputs};
    if (!backward && layer->bias) gemm.start = (Matrix){(float *)biases, LANES, 0};
    for (int panel = 0, panels = (int)ceil_div(rows, GEMM_MR); panel < panels; panel++) {
        const Range channels = shard_range(rows, panel, panels);
        const int64_t mr = channels.stop - channels.start;
        gemm.a = backward ? scalar_columns(layer->weights + channels.start, args->inputs)
                          : scalar_rows(layer->weights + channels.start * args->inputs, args->inputs);
        gemm.c =
            vector_rows(channel_of(result, channels.start) + band->cells.start * layer->context->lanes, result.stride);
        for (int i = 0; i < mr && gemm.start.data; i++) biases[i] = splat(layer->bias[channels.start + i]);
        for (int64_t column = 0; column < band->vectors; column += GEMM_NR) {
            look_ahead(&band->ahead);
            STRIDED_TILES[(mr - 1) * GEMM_NR + min_i64(GEMM_NR, band->vectors - column) - 1](&gemm, 0, column, 1);
        }
        for (int i = 0; i < mr; i++) finish_channel(layer, band, channels.start + i, element(gemm.c, i, 0), backward);
    }
}

/* Adds a band to the weight gradient, for `rows` output channels and DOT_COLUMNS input channels from `input` on.
 * Input channels past the last are zeros. */
INLINE void add_dot_tile(int rows, const Layer *layer, Band *band, int64_t output, int64_t input) {
    const float *a = element(band->gradients, output, 0), *b = element(band->inputs, input, 0);
    const ptrdiff_t stride = band->inputs.row;
    Accumulators sums;
    EACH(rows, DOT_COLUMNS) sums[i][j] = splat(0);
    for (int64_t left = band->vectors; left > 0; left -= CELLS_PER_TURN) {
        look_ahead(&band->ahead);
        for (int64_t k = min_i64(left, CELLS_PER_TURN); k > 0; k--, a += LANES, b += LANES) {
            __asm__("" : "+r"(a), "+r"(b)); /* or each channel gets a pointer of its own to advance */
            vec held[DOT_ROWS];
            UNROLL for (int i = 0; i < rows; i++) held[i] = in_register(load(a + i * stride));
            UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
                const vec x = in_register(load(b + j * stride));
                UNROLL for (int i = 0; i < rows; i++) sums[i][j] = mul_add(held[i], x, sums[i][j]);
            }
        }
    }
    const int64_t inputs = layer->args->inputs;
    UNROLL for (int i = 0; i < rows; i++) {
        const vec4 four = sum_lanes4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
        float *to = layer->d_weights + (output + i) * inputs + input;
        UNROLL for (int j = 0; j < DOT_COLUMNS; j++) if (input + j < inputs) to[j] += four[j];
    }
}

/* Adds a band to the whole weight gradient. The unrolled loop over `count` makes a tile's height a constant. */
static void add_weight_gradient(const Layer *layer, Band *band) {
    const int panels = (int)ceil_div(layer->args->outputs, DOT_ROWS);
    for (int panel = 0; panel < panels; panel++) {
        const Range rows = shard_range(layer->args->outputs, panel, panels);
        for (int64_t input = 0; input < layer->args->inputs; input += DOT_COLUMNS)
            UNROLL for (int count = 1; count <= DOT_ROWS; count++) if (rows.stop - rows.start == count)
                add_dot_tile(count, layer, band, rows.start, input);
    }
}

/* Computes the forward pass or, if there is a `dy`, the backward pass. Shards divide the bands, and need sums of their
 * own. Requires: the weights are [output][input]. */
static void pointwise_kernel(const void *arguments, const Context *context) {
    const SeparableArgs *args = arguments;
    const Layer layer = resolve_layer(args, context);
    const bool backward = layer.dy.data;
    const Range inputs = {0, args->inputs}, outputs = {0, args->outputs};
    const Range bands = shard_range(args->bands, context->shard, context->shards);
    start_sums(&layer, inputs, outputs, (Range){0, args->inputs * args->outputs});

    const int64_t padded_inputs = ceil_div(args->inputs, DOT_COLUMNS) * DOT_COLUMNS, stride = args->band_stride;
    Band band = {.inputs = vector_rows(layer.scratch, stride)};
    band.gradients = vector_rows(element(band.inputs, padded_inputs, 0), stride);
    memset(element(band.inputs, args->inputs, 0), 0, (size_t)((padded_inputs - args->inputs) * stride) * sizeof(float));
    for (int number = (int)bands.start; number < bands.stop; number++) {
        band.cells = shard_range(args->x_cells, number, args->bands);
        band.vectors = (band.cells.stop - band.cells.start) * context->lanes / LANES;
        const Range next = {band.cells.stop, min_i64(args->x_cells, 2 * band.cells.stop - band.cells.start)};
        band.ahead = (Lookahead){0};
        expect_operands(&band.ahead, &layer, inputs, outputs, next, next);
        stage_band(&layer, &band, stage_input, band.inputs, args->inputs);
        if (backward) {
            const int64_t dot_tiles = ceil_div(args->outputs, DOT_ROWS) * (padded_inputs / DOT_COLUMNS);
            spread_over(&band.ahead,
                        dot_tiles * ceil_div(band.vectors, CELLS_PER_TURN) + product_tiles(args->inputs, band.vectors));
            stage_band(&layer, &band, stage_output_gradient, band.gradients, args->outputs);
            add_weight_gradient(&layer, &band);
        } else {
            spread_over(&band.ahead, product_tiles(args->outputs, band.vectors));
        }
        multiply_band(&layer, &band, backward);
    }
}
