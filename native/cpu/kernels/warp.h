/* The kernel that resamples images through affine maps. See WarpArgs in plan.h.
 *
 * Gather instructions would cost four loads for each pixel. So each channel is first copied to a table in which every
 * cell lies beside the one below it. The four cells around any position are then adjacent, and come with one load. The
 * table has a border of `fill`, to which positions outside the image are clamped. */
#pragma once

/* Some rows of the tables of the LANES samples whose first cell is at `image`, in a block of `lanes` samples. */
static void fill_warp_tables(const WarpArgs *args, float *tables, const float *image, Range rows, int64_t lanes) {
    const int64_t height = args->height, width = args->width, table_words = args->table_words;
    const vec fill = splat(args->fill);
    for (int64_t y = rows.start - 1; y < rows.stop - 1; y++) {
        const bool has_row[2] = {0 <= y && y < height, y + 1 < height};
        for (int64_t x = -1; x <= width + 1; x += LANES / 2) {
            vec tile[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                const bool inside = has_row[i % 2] && (uint64_t)(x + i / 2) < (uint64_t)width;
                tile[i] = inside ? load(image + ((y + i % 2) * width + x + i / 2) * lanes) : fill;
            }
            transpose(tile);
            float *to = tables + (y + 1) * args->table_row + 2 * (x + 1);
            UNROLL for (int n = 0; n < LANES; n++) store(to + n * table_words, tile[n]);
        }
    }
}

/* Some rows of the table of the only sample of a block. */
static void fill_warp_table(const WarpArgs *args, float *tables, const float *image, Range rows) {
    const int64_t height = args->height, width = args->width;
    const vec fill = splat(args->fill);
    for (int64_t y = rows.start - 1; y < rows.stop - 1; y++) {
        float *table = tables + (y + 1) * args->table_row;
        table[0] = table[1] = args->fill;
        for (int64_t x = 0; x < width + 2; x += LANES) {
            const ivec inside = first_lanes(width - x);
            vec pair[2] = {fill, fill};
            UNROLL for (int i = 0; i < 2; i++) if (0 <= y + i && y + i < height) pair[i] =
                vec_select(inside, load_masked(image + (y + i) * width + x, inside), fill);
            interleave(pair, 2, false);
            UNROLL for (int i = 0; i < 2; i++) store(table + 2 * (x + 1) + i * LANES, pair[i]);
        }
    }
}

/* One row of a transform, for the samples of a vector: it gives positions along one axis of their tables. */
typedef struct {
    vec per_row, per_column, centre, last;
} WarpAxis;

/* `size` is the image's. With half a cell more, truncating a position gives the nearest cell. */
INLINE WarpAxis load_warp_axis(const float *entries, int64_t lanes, int size, bool nearest) {
    vec row[3];
    UNROLL for (int j = 0; j < 3; j++) row[j] = lanes > 1 ? load(entries + j * lanes) : splat(entries[j]);
    return (WarpAxis){row[0], row[1], row[2] + 0.5f * (float)(size + 1 + nearest), splat((float)size + 1)};
}

/* The position that an output cell reads, which lies in the table whatever the transform holds. */
INLINE vec table_position(const WarpArgs *args, WarpAxis axis, int64_t row, vec column) {
    const vec on_centre_column = mul_add(axis.per_row, splat((float)row - 0.5f * (float)(args->rows - 1)), axis.centre);
    const vec position = mul_add(axis.per_column, column - 0.5f * (float)(args->columns - 1), on_centre_column);
    return vec_min(axis.last, zero_unless(position > 0, position));
}

/* The rows of the tables that some rows of the output read. Their corners read the first and the last. */
static Range table_rows_read(const WarpArgs *args, const WarpAxis *y_axis, Range rows) {
    Range read = {INT64_MAX, 0};
    for (int corner = 0; corner < 4; corner++) {
        const vec column = splat(corner % 2 ? (float)args->columns - 1 : 0);
        const vec y = table_position(args, *y_axis, corner / 2 ? rows.stop - 1 : rows.start, column);
        for (int n = 0; n < LANES; n++)
            read = (Range){min_i64(read.start, (int64_t)y[n]), max_i64(read.stop, (int64_t)y[n] + 1)};
    }
    return read;
}

enum { WARP_STRIP = 16 }; /* so many vectors of positions are worked out before any is read */

/* Where some vectors of output cells read their tables. */
typedef struct {
    ivec offsets[WARP_STRIP];
    vec down[WARP_STRIP], across[WARP_STRIP]; /* the fractions of the way to the next row and column */
} WarpStrip;

/* The values of vector `at` of a strip. Offsets come from memory, which is quicker than from the lanes of a register.
 */
INLINE vec sample_tables(const float *tables, const WarpStrip *strip, int at, bool nearest) {
    vec corners[4];
    UNROLL for (int k = 0; k < 4; k++) {
        const float *quads[LANES / 4];
        UNROLL for (int i = 0; i < LANES / 4; i++) quads[i] = tables + strip->offsets[at][k * LANES / 4 + i];
        corners[k] = load_quads(quads);
    }
    interleave(corners, 4, true);
    if (nearest) return corners[0];
    const vec left = mul_add(corners[1] - corners[0], strip->down[at], corners[0]);
    const vec right = mul_add(corners[3] - corners[2], strip->down[at], corners[2]);
    return mul_add(right - left, strip->across[at], left);
}

/* Computes some rows of one channel: of LANES samples, or in a block of one sample LANES columns at a time. */
INLINE void warp_rows(WarpArgs args, const float *tables, WarpAxis y_axis, WarpAxis x_axis, float *to, Range rows,
                      int64_t lanes, bool nearest) {
    const ivec starts = lanes > 1 ? lane_numbers() * args.table_words : (ivec){0};
    const vec lane_columns = lanes > 1 ? splat(0) : __builtin_convertvector(lane_numbers(), vec);
    const int step = lanes > 1 ? 1 : LANES;
    WarpStrip strip;
    for (int64_t row = rows.start; row < rows.stop; row++) {
        vec columns = lane_columns;
        for (int64_t column = 0; column < args.columns;) {
            const int count = (int)min_i64(WARP_STRIP, ceil_div(args.columns - column, step));
            for (int i = 0; i < count; i++, columns += (float)step) {
                const vec y = table_position(&args, y_axis, row, columns);
                const vec x = table_position(&args, x_axis, row, columns);
                const ivec top = __builtin_convertvector(y, ivec), left = __builtin_convertvector(x, ivec);
                strip.offsets[i] = starts + top * args.table_row + left * 2;
                strip.down[i] = y - __builtin_convertvector(top, vec);
                strip.across[i] = x - __builtin_convertvector(left, vec);
            }
            for (int i = 0; i < count; i++, column += step)
                store_upto(to + (row * args.columns + column) * lanes, sample_tables(tables, &strip, i, nearest),
                           lanes > 1 ? LANES : args.columns - column);
        }
    }
}

/* Requires: `tables` holds a table for each lane of a vector, or one in blocks of one sample. Shards divide the rows of
 * all channels of all vectors of samples. */
static void warp_kernel(const void *arguments, const Context *context) {
    const WarpArgs *args = arguments;
    const int64_t lanes = context->lanes, planes = ceil_div(lanes, LANES) * args->channels;
    const Range shard = shard_range(planes * args->rows, context->shard, context->shards);
    float *tables = address_of(&args->tables, context);
    for (int64_t plane = shard.start / args->rows; shard.start < shard.stop && plane * args->rows < shard.stop;
         plane++) {
        const int64_t channel = plane % args->channels, lane = plane / args->channels * LANES;
        const Range rows = {max_i64(0, shard.start - plane * args->rows),
                            min_i64(args->rows, shard.stop - plane * args->rows)};
        const float *image = address_of(&args->from, context) + channel * args->from_stride + lane;
        const float *transform = address_of(&args->transform, context) + lane;
        float *to = address_of(&args->to, context) + channel * args->to_stride + lane;
        const WarpAxis y_axis = load_warp_axis(transform, lanes, args->height, args->nearest);
        const WarpAxis x_axis = load_warp_axis(transform + args->transform_stride, lanes, args->width, args->nearest);
        const Range read = table_rows_read(args, &y_axis, rows);
        if (lanes > 1)
            fill_warp_tables(args, tables, image, read, lanes);
        else
            fill_warp_table(args, tables, image, read);
        if (args->nearest)
            warp_rows(*args, tables, y_axis, x_axis, to, rows, lanes, true);
        else
            warp_rows(*args, tables, y_axis, x_axis, to, rows, lanes, false);
    }
}
