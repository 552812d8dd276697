/* Winograd convolution of one sample in NCHWc layout. See WinogradArgs in plan.h.
 *
 * A cell is a vector of channels, so the transforms are those of winograd.h for samples, with no shuffles, and even an
 * image of one tile fills the lanes. In the GEMM of each point, M is the tiles, N the vectors of output channels and K
 * the input channels. The images count channels singly, but their `channel_stride` leads to the next channel block. */
#pragma once

#include "kernels/winograd.h"

/* The words from one point's panel of filters to the next. */
INLINE int64_t nchwc_filter_stride(const WinogradArgs *args) { return panel_stride(args->input.channels * args->nr); }

/* Transforms the filters, into [output channel block / NR][point][panel].
 * Requires: filters have at most WINOGRAD_MAX_FILTER_TAPS taps. Shards divide the output channel blocks. */
static void winograd_nchwc_filters_kernel(const void *arguments, const Context *context) {
    const WinogradArgs *args = arguments;
    const int64_t outputs = args->output.channels, blocks = ceil_div(outputs, LANES);
    const int64_t stride = nchwc_filter_stride(args);
    WinogradFilters swapped = args->filters; /* `transform_filters` puts its inputs across the lanes */
    swapped.input_stride = swapped.output_stride;
    const Range shard = shard_range(blocks, context->shard, context->shards);
    for (int64_t block = shard.start; block < shard.stop; block++) {
        const int64_t j = block % args->nr, nr = min_i64(args->nr, blocks - (block - j));
        const float *from = address_of(&args->filters.ref, context) + block * LANES * args->filters.output_stride;
        float *panel = address_of(&args->transformed, context) + block / args->nr * tile_points(args) * stride;
        for (int64_t c = 0; c < args->input.channels; c++)
            FOR_FORM(args, transform_filters, &swapped, from + c * args->filters.input_stride, outputs - block * LANES,
                     panel + (c * nr + j) * LANES, stride);
    }
}

/* Computes the output. Requires: `scratch` holds a panel of A for each point, of MR tiles. */
static void winograd_nchwc_kernel(const void *arguments, const Context *context) {
    static const TileLines no_lines; /* a tile's rows are long runs, which hardware prefetchers follow */
    const WinogradArgs *args = arguments;
    WinogradScratch *scratch = context->scratch;
    const int m = args->form.m, n = input_size(args);
    const int64_t input_blocks = ceil_div(args->input.channels, LANES), blocks = ceil_div(args->output.channels, LANES);
    const float *bias = address_of(&args->bias, context);
    const float *filters = address_of(&args->transformed, context), *slopes = address_of(&args->slopes, context);
    float *output = address_of(&args->output.ref, context), *a = address_of(&args->scratch, context);
    Range tiles = {0, args->tile_vectors}, panels = {0, ceil_div(blocks, args->nr)};
    Range *divided = args->split_tiles ? &tiles : &panels;
    *divided = shard_range(divided->stop, context->shard, context->shards);
    PointGemms gemms = {
        .a = a, .a_block = args->mr * LANES, .depth = args->input.channels, .points = tile_points(args)};
    gemms.a_stride = panel_stride(input_blocks * args->mr), gemms.b_stride = nchwc_filter_stride(args);
    gemms.prefetches[0].lines = gemms.prefetches[1].lines = &no_lines;

    for (int64_t first = tiles.start; first < tiles.stop; first += args->mr) {
        const int64_t count = min_i64(args->mr, tiles.stop - first);
        for (int64_t i = 0; i < count; i++) {
            const TileVector tile = locate_tiles(args, &args->input, n, first + i, LANES);
            pack_inputs(args, context, (Range){0, input_blocks}, &tile,
                        (PanelSlots){a + i * LANES, gemms.a_block, gemms.a_stride});
            scratch->outputs[i] = locate_tiles(args, &args->output, m, first + i, LANES);
        }
        for (int64_t panel = panels.start; panel < panels.stop; panel++) {
            const int64_t block = panel * args->nr, nr = min_i64(args->nr, blocks - block);
            gemms.b = filters + panel * gemms.points * gemms.b_stride;
            multiply_panels(count, nr, &gemms, scratch->products);
            const ChannelVectors vectors = {bias, slopes, block, true};
            for (int64_t i = 0; i < count; i++)
                FOR_FORM(args, transform_outputs, false, args, output + block * args->output.channel_stride, nr,
                         scratch->outputs + i, scratch->products[i * nr], 1, vectors);
        }
    }
}
