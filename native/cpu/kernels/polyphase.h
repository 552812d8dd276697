/* The polyphase decomposition (space to depth) of a padded image, and its inverse. See PolyphaseArgs in plan.h. */
#pragma once

#include "kernels/copy.h"

INLINE void fill_run(float *to, float value, int64_t count) {
    if (count > 0 && count < LANES) return store_partial(to, splat(value), (int)count);
    for (int64_t i = 0; i < count; i += LANES) store(to + min_i64(i, count - LANES), splat(value));
}

/* The cells q of a phase that lie inside the axis. */
static Range cells_inside(const PolyphaseAxis *axis, int64_t phase) {
    const int64_t start = min_i64(axis->length, ceil_div(max_i64(axis->offset - phase, 0), axis->stride));
    const int64_t stop = ceil_div(max_i64(axis->size + axis->offset - phase, 0), axis->stride);
    return (Range){start, max_i64(start, min_i64(axis->length, stop))};
}

/* Some rows of one row phase of some channels. */
typedef struct {
    float *image_row, *buffer;
    int64_t count, image_row_stride, channels;
} RowStrip;

/* Runs a statement with `image_row` and `buffer` at each channel of a strip. */
#define EACH_CHANNEL(args, rows)                                                                                       \
    for (float *image_row = (rows).image_row, *buffer = (rows).buffer,                                                 \
               *end = buffer + (rows).channels * (args).buffer_channel_stride;                                         \
         buffer != end; image_row += (args).image_channel_stride, buffer += (args).buffer_channel_stride)

/* Copies the `cells` of one column phase with scalar moves. */
static void copy_cells(const PolyphaseArgs *args, RowStrip rows, int64_t phase, Range cells) {
    const PolyphaseAxis *x = &args->columns;
    EACH_CHANNEL(*args, rows)
    for (int64_t q = cells.start; q < cells.stop; q++) {
        float *cell = image_row + q * x->stride + phase - x->offset, *copy = buffer + phase * args->phase_stride + q;
        if (args->to_image)
            copy_strided(cell, rows.image_row_stride, copy, x->length, rows.count);
        else
            copy_strided(copy, x->length, cell, rows.image_row_stride, rows.count);
    }
}

/* Splits image rows into their column phases. It goes from right to left, so that the last vector of a row may overrun
 * into the next row of the buffer, which is written afterwards. */
INLINE void split_phases(const PolyphaseArgs *original, RowStrip rows, int stride) {
    const PolyphaseArgs args = *original; /* a local copy, which stores cannot alias */
    const PolyphaseAxis x = args.columns;
    for (int64_t q = (x.length - 1) / LANES * LANES; q >= 0; q -= LANES) {
        const int64_t first = q * stride - x.offset;
        ivec masks[4];
        vec fills[4], v[4];
        UNROLL for (int r = 0; r < stride; r++) {
            masks[r] = first_lanes(x.size - first - r * LANES) & ~first_lanes(-first - r * LANES);
            fills[r] = zero_unless(~masks[r], splat(args.fill));
        }
        EACH_CHANNEL(args, rows) {
            const float *from = image_row + first;
            float *to = buffer + q;
            for (int64_t room = rows.count * x.length - q; room > 0; room -= x.length) {
                UNROLL for (int r = 0; r < stride; r++) v[r] =
                    (vec)((ivec)load_masked(from + r * LANES, masks[r]) | (ivec)fills[r]);
                interleave(v, stride, true);
                UNROLL for (int r = 0; r < stride; r++) if (r == 0 || r < x.phases)
                    store_upto(to + r * args.phase_stride, v[r], room);
                from += rows.image_row_stride, to += x.length;
            }
        }
    }
}

/* Interleaves the column phases back into image rows, over `cells`, which every phase must have. */
INLINE void merge_phases(const PolyphaseArgs *original, RowStrip rows, int stride, Range cells) {
    const PolyphaseArgs args = *original;
    const int64_t width = min_i64(cells.stop - cells.start, LANES);
    for (int64_t q = cells.start; q < cells.stop; q += LANES) {
        q = min_i64(q, cells.stop - width);
        EACH_CHANNEL(args, rows) {
            const float *from = buffer + q;
            float *to = image_row + q * stride - args.columns.offset;
            for (int64_t y = 0; y < rows.count; y++, from += args.columns.length, to += rows.image_row_stride) {
                vec v[4];
                UNROLL for (int r = 0; r < stride; r++) v[r] = load_upto(from + r * args.phase_stride, width);
                interleave(v, stride, false);
                UNROLL for (int r = 0; r < stride; r++) if (r * LANES < width * stride)
                    store_upto(to + r * LANES, v[r], width * stride - r * LANES);
            }
        }
    }
}

/* `cells` has the range of each column phase that lies inside the image. Their ragged ends take scalar moves. */
INLINE void copy_vectors(const PolyphaseArgs *args, RowStrip rows, int stride, const Range *cells) {
    if (!args->to_image) return split_phases(args, rows, stride);
    const Range common = {cells[0].start, max_i64(cells[0].start, cells[stride - 1].stop)};
    merge_phases(args, rows, stride, common);
    UNROLL for (int phase = 0; phase < stride; phase++) {
        if (cells[phase].start < common.start)
            copy_cells(args, rows, phase, (Range){cells[phase].start, min_i64(common.start, cells[phase].stop)});
        if (common.stop < cells[phase].stop) copy_cells(args, rows, phase, (Range){common.stop, cells[phase].stop});
    }
}

/* Copies a strip with vectors if its column stride allows that, and otherwise cell by cell. Towards the image, vectors
 * also need every column phase to be present. */
static void copy_rows(const PolyphaseArgs *args, RowStrip rows, const Range *cells) {
    const PolyphaseAxis *x = &args->columns;
    switch (args->to_image && x->phases < x->stride ? 0 : x->stride) {
    case 1: return copy_vectors(args, rows, 1, cells);
    case 2: return copy_vectors(args, rows, 2, cells);
    case 4: return copy_vectors(args, rows, 4, cells);
    }
    for (int64_t phase = 0; phase < x->phases; phase++) {
        float *first = rows.buffer + phase * args->phase_stride;
        for (int64_t c = 0; c < rows.channels && !args->to_image; c++)
            fill_run(first + c * args->buffer_channel_stride, args->fill, rows.count * x->length);
        copy_cells(args, rows, phase, cells_inside(x, phase));
    }
}

/* Copies an image into its stride phases, or back. Column strides of 1, 2 and 4 move whole vectors.
 * Towards the buffer, all `phase_stride` words of every phase are written, with `fill` wherever the image has no cell.
 * Towards the image, only the cells that the buffer holds are written. Requires: one sample in a block, and buffers
 * that do not overlap. Shards divide the channels or, with `split_rows`, the rows of each phase. */
static void polyphase_kernel(const void *arguments, const Context *context) {
    enum { STRIP_WORDS = 2048 }; /* a strip stays in L1 while its columns are walked */
    const PolyphaseArgs *args = arguments;
    const PolyphaseAxis *y = &args->rows, *x = &args->columns;
    Range cells[4];
    for (int phase = 0; phase < min_i64(x->phases, 4); phase++) cells[phase] = cells_inside(x, phase);
    const Range channels =
        args->split_rows ? (Range){0, args->channels} : shard_range(args->channels, context->shard, context->shards);
    const Range shard =
        args->split_rows ? shard_range(y->length, context->shard, context->shards) : (Range){0, y->length};
    const int64_t strip_rows = ceil_div(STRIP_WORDS, x->length * x->phases);
    const int64_t strip_channels = ceil_div(strip_rows, y->length);
    /* The shard with the last rows also fills the padding at the end of each phase. */
    const int64_t end =
        shard.stop == y->length && shard.start < shard.stop ? args->phase_stride : shard.stop * x->length;
    float *image = address_of(&args->image, context), *buffer = address_of(&args->buffer, context);
    for (int64_t phase = 0; phase < y->phases; phase++) {
        const Range image_rows = cells_inside(y, phase);
        const int64_t start = min_i64(max_i64(shard.start, image_rows.start), shard.stop),
                      stop = max_i64(start, min_i64(shard.stop, image_rows.stop));
        for (int64_t c = channels.start; c < channels.stop; c += strip_channels) {
            const int64_t count = min_i64(strip_channels, channels.stop - c);
            float *first = buffer + c * args->buffer_channel_stride + phase * x->phases * args->phase_stride;
            for (int64_t k = 0; k < count && !args->to_image; k++)
                for (int64_t r = 0; r < x->phases; r++) {
                    float *cells_of_phase = first + k * args->buffer_channel_stride + r * args->phase_stride;
                    fill_run(cells_of_phase + shard.start * x->length, args->fill, (start - shard.start) * x->length);
                    fill_run(cells_of_phase + stop * x->length, args->fill, end - stop * x->length);
                }
            for (int64_t top = start; top < stop; top += strip_rows) {
                float *image_row =
                    image + c * args->image_channel_stride + (top * y->stride + phase - y->offset) * x->size;
                copy_rows(args,
                          (RowStrip){image_row, first + top * x->length, min_i64(strip_rows, stop - top),
                                     y->stride * x->size, count},
                          cells);
            }
        }
    }
}
