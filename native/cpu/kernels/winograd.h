/* Fused Winograd convolution and its weight gradient. See WinogradArgs in plan.h.
 *
 * Both are one GEMM for each of the n x n points, between transforms. Only a small group of tile vectors is transformed
 * at a time, and each register tile is transformed back as soon as it has all its points, so nothing transformed but
 * the filters ever leaves L2.
 *
 *                    M, broadcast       N, vectors         K
 *     convolution    output channels    tile vectors       input channels
 *     gradient       input channels     output channels    tile vectors times their lanes */
#pragma once

#include "kernels/winograd_panels.h"

/* What the kernels keep in the thread's scratch space. */
typedef struct {
    vec products[WINOGRAD_MAX_MR * WINOGRAD_MAX_NR][MAX_TILE_POINTS]; /* [MR][NR][point] */
    TileVector inputs[WINOGRAD_MAX_GROUP], outputs[WINOGRAD_MAX_GROUP], upcoming[WINOGRAD_MAX_GROUP];
    TileLines input_lines, output_lines, upcoming_lines, filter_lines;
} WinogradScratch;

_Static_assert(sizeof(WinogradScratch) <= SCRATCH_BYTES, "the scratch space is too small");

/* A shard's tile vectors and its panels of A. Shards divide one of the two, and each has all of the other. */
typedef struct {
    Range tiles, panels;
} WinogradShard;

static WinogradShard winograd_shard(const WinogradArgs *args, int64_t rows, const Context *context) {
    WinogradShard shard = {{0, args->tile_vectors}, {0, ceil_div(rows, args->mr)}};
    if (args->split_tiles)
        shard.tiles = shard_words(args->tile_vectors, args->split_tiles, context);
    else
        shard.panels = shard_range(shard.panels.stop, context->shard, context->shards);
    return shard;
}

/* Up to `size` items from `start` on, which end by `stop`. */
INLINE Range up_to(int64_t start, int64_t size, int64_t stop) { return (Range){start, min_i64(start + size, stop)}; }

/* The tile vectors from `start` on that are located and prefetched together. They may lie in the next shard, which is
 * likely to follow on the same thread. */
INLINE Range group_at(const WinogradArgs *args, int64_t start) { return up_to(start, args->group, args->tile_vectors); }

/* A panel's share of so many channels, if a shard's panels take turns to prefetch them. */
INLINE Range share_of(int64_t channels, int64_t panel, Range panels) {
    return shard_range(channels, (int)(panel - panels.start), (int)(panels.stop - panels.start));
}

/* The words from one point's panel of filters to the next. */
INLINE int64_t filter_panel_stride(const WinogradArgs *args, bool int16) {
    return panel_stride(ceil_div(line_words(int16, args->input.channels), LANES) * args->mr + header_vectors(args));
}

/* The sizes of a convolution's GEMMs. Filters that are balanced in place keep the room that they took as floats. */
static PointGemms convolution_gemms(const WinogradArgs *args) {
    const int64_t inputs = args->input.channels;
    return (PointGemms){.a_stride =
                            filter_panel_stride(args, args->arithmetic.panels == PANELS_INT16 && !args->fuses_filters),
                        .a_block = args->mr * LANES,
                        .depth = inputs,
                        .points = tile_points(args),
                        .arithmetic = args->arithmetic,
                        .b_panel = (inputs + PANEL_HEADER_VECTORS) * LANES};
}

/* Transforms the filters of some output channels into a panel of A for each point, which is not yet balanced. */
static __attribute__((noinline)) void pack_filters(const WinogradArgs *args, const float *from, Range rows, float *to) {
    const WinogradFilters filters = args->filters;
    const int64_t inputs = args->input.channels, stride = filter_panel_stride(args, false);
    to += header_vectors(args) * LANES;
    for (int64_t c = 0; c < inputs; c += LANES)
        for (int64_t row = rows.start; row < rows.stop; row++)
            FOR_FORM(args, transform_filters, &filters, from + row * filters.output_stride + c * filters.input_stride,
                     inputs - c, to + c * args->mr + (row - rows.start) * LANES, stride);
}

/* Transforms the filters, into [output channel / MR][point][panel].
 * Requires: filters have at most WINOGRAD_MAX_FILTER_TAPS taps; with balanced panels, `scratch` holds one of floats for
 * each point. Shards divide the panels. */
static void winograd_filters_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    const int64_t outputs = args->output.channels, mr = args->mr;
    const PointGemms gemms = convolution_gemms(args);
    const Range panels = shard_range(ceil_div(outputs, mr), context->shard, context->shards);
    float *staging = address_of(&args->scratch, context);
    for (int64_t panel = panels.start; panel < panels.stop; panel++) {
        const Range rows = up_to(panel * mr, mr, outputs);
        float *to = address_of(&args->transformed, context) + panel * gemms.points * gemms.a_stride;
        pack_filters(args, address_of(&args->filters.ref, context), rows, args->arithmetic.panels ? staging : to);
        for (int point = 0; args->arithmetic.panels && point < gemms.points; point++)
            balance_transformed_rows(&gemms, rows.stop - rows.start, staging + point * filter_panel_stride(args, false),
                                     to + point * gemms.a_stride);
    }
}

/* Lists the cache lines of an output channel's filters, or one of each unless they are packed, as far as they fit. */
static void list_filter_lines(const WinogradArgs *args, TileLines *lines) {
    const WinogradFilters *filters = &args->filters;
    const int taps = filters->packed ? filters->rows * filters->columns : 1, step = filters->packed ? LANES : 1;
    lines->count =
        (int)min_i64(ceil_div(args->input.channels, step) * taps, sizeof lines->offsets / sizeof *lines->offsets);
    for (int i = 0; i < lines->count; i++) {
        const int tap = filters->packed ? tap_at(filters, i % taps / filters->columns, i % filters->columns) : 0;
        lines->offsets[i] = (int32_t)(i / taps * step * filters->input_stride + tap * LANES);
    }
}

/* The rows of the panel that a shard takes after this one, which after its last is its first again. */
INLINE Range next_rows(int64_t panel, Range panels, int64_t mr, int64_t rows) {
    return up_to((panel + 1 == panels.stop ? panels.start : panel + 1) * mr, mr, rows);
}

/* Computes the output. Requires: `group` is NR; `scratch` holds a panel of B for each point; with `fuses_filters`,
 * `transformed` is each thread's own, and holds a panel of A for each point. */
static void winograd_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    WinogradScratch *scratch = context->scratch;
    const int m = args->form.m, n = input_size(args), lanes = context->lanes;
    const int64_t inputs = args->input.channels, outputs = args->output.channels, mr = args->mr;
    const float *input = address_of(&args->input.ref, context), *bias = address_of(&args->bias, context);
    float *output = address_of(&args->output.ref, context), *b = address_of(&args->scratch, context);
    const float *slopes = address_of(&args->slopes, context);
    const ClampGradient clamp = resolve_clamp_gradient(&args->clamp, context);
    const WinogradShard shard = winograd_shard(args, outputs, context);
    PointGemms gemms = convolution_gemms(args);
    vec votes = splat(0);
    gemms.b = b;
    float *a = address_of(&args->transformed, context);
    const float *filters = address_of(&args->filters.ref, context);
    if (args->fuses_filters) list_filter_lines(args, &scratch->filter_lines);

    Range next = group_at(args, shard.tiles.start);
    locate_group(args, &args->input, n, next, lanes, scratch->inputs, &scratch->input_lines);
    while (next.start < shard.tiles.stop) {
        const Range group = up_to(next.start, args->group, shard.tiles.stop);
        const int64_t nr = group.stop - group.start;
        gemms.b_stride = panel_stride((inputs + header_vectors(args)) * nr);
        for (int64_t j = 0; j < nr; j++)
            pack_inputs(args, context, (Range){0, inputs}, scratch->inputs + j, slots_of_b(&gemms, b, j, nr));
        locate_group(args, &args->output, m, group, lanes, scratch->outputs, &scratch->output_lines);
        next = group_at(args, group.stop);
        locate_group(args, &args->input, n, next, lanes, scratch->inputs, &scratch->input_lines);

        for (int64_t panel = shard.panels.start; panel < shard.panels.stop; panel++) {
            const Range rows = up_to(panel * mr, mr, outputs);
            if (args->fuses_filters) {
                pack_filters(args, filters, rows, a);
                gemms.unbalanced_rows = rows.stop - rows.start;
                gemms.prefetches[2] = (Prefetch){&scratch->filter_lines, filters, args->filters.output_stride,
                                                 next_rows(panel, shard.panels, mr, outputs)};
            }
            gemms.a = args->fuses_filters ? a : a + panel * gemms.points * gemms.a_stride;
            gemms.prefetches[0] = (Prefetch){&scratch->output_lines, output, args->output.channel_stride, rows};
            gemms.prefetches[1] = (Prefetch){&scratch->input_lines, input, args->input.channel_stride,
                                             share_of(inputs, panel, shard.panels)};
            if (clamp.x) gemms.prefetches[3] = (Prefetch){&scratch->output_lines, clamp.x, clamp.stride, rows};
            gemms.votes = rows.stop - rows.start >= VOTING_ROWS ? &votes : NULL; /* missing rows hold anything */
            gemms.unbalanced_vectors = panel == shard.panels.start ? nr : 0;
            multiply_panels(rows.stop - rows.start, nr, &gemms, scratch->products);
            for (int64_t j = 0; j < nr && clamp.x; j++)
                FOR_FORM(args, transform_through_clamp, args, output, rows, scratch->outputs + j, scratch->products[j],
                         nr, &clamp, context);
            for (int64_t j = 0; j < nr && !clamp.x; j++)
                FOR_LAYOUT(args, lanes == 1, transform_outputs, output + rows.start * args->output.channel_stride,
                           rows.stop - rows.start, scratch->outputs + j, scratch->products[j], nr,
                           (ChannelVectors){bias, slopes, rows.start, false});
        }
    }
    count_votes(votes, context);
}

/* Adds to the gradient of the filters, which has output channels across the lanes: a tap is a vector, and
 * `output_stride` leads to the next LANES output channels. Lanes past the last channel get arbitrary values.
 * Requires: `scratch` holds, for each point, a panel of A, one of B for every NR vectors of output channels, and one
 * more vector of B in floats if panels are balanced; with `split_tiles`, each shard has its own gradient. */
static void winograd_gradient_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    WinogradScratch *scratch = context->scratch;
    const WinogradFilters *filters = &args->filters;
    const int m = args->form.m, n = input_size(args), lanes = context->lanes;
    const int64_t inputs = args->input.channels, outputs = args->output.channels, mr = args->mr;
    const int64_t vectors = ceil_div(outputs, LANES);
    const float *input = address_of(&args->input.ref, context), *output = address_of(&args->output.ref, context);
    const WinogradShard shard = winograd_shard(args, inputs, context);
    const int header = header_vectors(args);
    PointGemms gemms = {.a_block = mr * LANES, .points = tile_points(args), .arithmetic = args->arithmetic};
    gemms.a_stride = panel_stride(args->group * mr + header),
    gemms.b_panel = (line_words(args->arithmetic.panels == PANELS_INT16, args->group * LANES) + header) * LANES;
    gemms.b_stride = panel_stride(gemms.b_panel / LANES * args->nr);
    float *gradient = address_of(&filters->ref, context), *a = address_of(&args->scratch, context);
    float *b = a + gemms.points * gemms.a_stride;
    const PanelSlots staging = {b + ceil_div(vectors, args->nr) * gemms.points * gemms.b_stride, LANES,
                                panel_stride(args->group * LANES)};
    const Activation activation = resolve_activation(&args->output.activation, context);
    gemms.a = a;

    Range next = group_at(args, shard.tiles.start);
    locate_group(args, &args->output, m, next, lanes, scratch->outputs, &scratch->output_lines);
    while (next.start < shard.tiles.stop) {
        const Range group = up_to(next.start, args->group, shard.tiles.stop);
        const int64_t count = group.stop - group.start;
        gemms.depth = count * LANES;
        for (int64_t v = 0; v < vectors; v++) {
            const int64_t j = v % args->nr, nr = min_i64(args->nr, vectors - (v - j));
            const PanelSlots slots = slots_of_b(&gemms, b + v / args->nr * gemms.points * gemms.b_stride, j, nr);
            const PanelSlots floats = header ? staging : slots;
            for (int64_t t = 0; t < count; t++)
                FOR_LAYOUT(args, lanes == 1, transform_output_gradients, output, (Range){v * LANES, outputs},
                           &activation, scratch->outputs + t,
                           (PanelSlots){floats.start + t * LANES * floats.stride, floats.stride, floats.point_stride},
                           (vec *)scratch->products);
            for (int point = 0; header && point < gemms.points; point++)
                balance_columns(gemms.arithmetic, floats.start + point * floats.point_stride, LANES, gemms.depth,
                                slots.start - PANEL_HEADER + point * slots.point_stride);
        }
        locate_group(args, &args->input, n, group, lanes, scratch->inputs, &scratch->input_lines);
        next = group_at(args, group.stop);
        locate_group(args, &args->output, m, next, lanes, scratch->outputs, &scratch->output_lines);
        locate_group(args, &args->input, n, next, lanes, scratch->upcoming, &scratch->upcoming_lines);

        for (int64_t panel = shard.panels.start; panel < shard.panels.stop; panel++) {
            const Range rows = up_to(panel * mr, mr, inputs);
            for (int64_t t = 0; t < count; t++)
                pack_inputs(args, context, rows, scratch->inputs + t,
                            (PanelSlots){a + header * LANES + t * gemms.a_block, LANES, gemms.a_stride});
            const bool is_last = panel + 1 == shard.panels.stop; /* the first panel of the next group follows */
            gemms.prefetches[0] = (Prefetch){is_last ? &scratch->upcoming_lines : &scratch->input_lines, input,
                                             args->input.channel_stride, next_rows(panel, shard.panels, mr, inputs)};
            gemms.prefetches[1] = (Prefetch){&scratch->output_lines, output, args->output.channel_stride,
                                             share_of(outputs, panel, shard.panels)};
            for (int64_t v = 0; v < vectors; v += args->nr) {
                const int64_t nr = min_i64(args->nr, vectors - v);
                gemms.b = b + v / args->nr * gemms.points * gemms.b_stride;
                gemms.unbalanced_rows = v ? 0 : rows.stop - rows.start;
                multiply_panels(rows.stop - rows.start, nr, &gemms, scratch->products);
                gemms.prefetches[0].channels = gemms.prefetches[1].channels = (Range){0, 0};
                for (int64_t j = 0; j < nr; j++)
                    FOR_FORM(args, transform_filter_gradients, filters,
                             gradient + (v + j) * filters->output_stride + rows.start * filters->input_stride,
                             rows.stop - rows.start, scratch->products[j], nr);
            }
        }
    }
}
