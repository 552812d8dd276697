/* The kernel that resamples images through affine maps. See WarpArgs in plan.h.
 *
 * Gather instructions would cost four loads for each pixel. So each channel is first copied to a table in which every
 * cell lies beside the one below it. The four cells around any position are then adjacent, and come with one load. The
 * table has a border of `fill`, to which positions outside the image are clamped.
 *
 * A program's input is read from the caller's array, where each sample's cells are adjacent already. That saves
 * transposing it into a block and back into the tables. */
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

/* Stores the cells of two rows as pairs. */
INLINE void store_pairs(float *to, vec upper, vec lower, bool both_halves) {
    vec pairs[2] = {upper, lower};
    interleave(pairs, 2, false);
    store(to, pairs[0]);
    if (both_halves) store(to + LANES, pairs[1]);
}

/* One row of a table, from the row of an image at `upper` and the one below it, of which one may be absent. The same
 * row of the image `next` is prefetched. Stores are aligned if the table's second cell is. */
INLINE void fill_table_row(float *table, const float *upper, const float *next, int64_t width, float value,
                           bool has_upper, bool has_lower) {
    const vec fill = splat(value);
    const float *lower = upper + width;
    float *to = table + 2;
    int64_t x = 0;
    table[0] = table[1] = value;
    for (; x + LANES <= width; x += LANES, to += 2 * LANES) {
        __builtin_prefetch(next + x);
        store_pairs(to, has_upper ? load(upper + x) : fill, has_lower ? load(lower + x) : fill, true);
    }
    if (x < width) {
        const ivec inside = first_lanes(width - x);
        __builtin_prefetch(next + x);
        store_pairs(to, has_upper ? vec_select(inside, load_masked(upper + x, inside), fill) : fill,
                    has_lower ? vec_select(inside, load_masked(lower + x, inside), fill) : fill, width - x > LANES / 2);
    }
    UNROLL for (int i = 0; i < 4; i++) table[2 * (width + 1) + i] = value;
}

/* Some rows of the table of one sample whose cells are adjacent. */
INLINE void fill_warp_table(const WarpArgs *args, float *tables, const float *image, const float *next, Range rows) {
    const int64_t height = args->height, width = args->width, table_row = args->table_row;
    const float fill = args->fill;
    for (int64_t y = rows.start - 1; y < rows.stop - 1; y++) {
        float *table = tables + (y + 1) * table_row;
        if (0 <= y && y + 1 < height)
            fill_table_row(table, image + y * width, next + y * width, width, fill, true, true);
        else
            fill_table_row(table, image + y * width, image, width, fill, 0 <= y && y < height, y + 1 < height);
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

/* For each lane, the first and the last row of its table that are read. */
typedef struct {
    ivec first, last;
} WarpRowsRead;

/* What some rows of the output read. Their corners read the extremes. */
static WarpRowsRead table_rows_read(const WarpArgs *args, const WarpAxis *y_axis, Range rows) {
    vec low = y_axis->last, high = splat(0);
    for (int corner = 0; corner < 4; corner++) {
        const vec column = splat(corner % 2 ? (float)args->columns - 1 : 0);
        const vec y = table_position(args, *y_axis, corner / 2 ? rows.stop - 1 : rows.start, column);
        low = vec_min(low, y), high = vec_max(high, y);
    }
    return (WarpRowsRead){__builtin_convertvector(low, ivec), __builtin_convertvector(high, ivec)};
}

/* One channel of the sample in lane `lane` of the block, in the caller's array. Lanes without a sample take the last.
 */
INLINE const float *warp_source(const WarpArgs *args, const Context *context, int64_t lane, int64_t channel) {
    const int64_t position = context->row + min_i64(lane, context->valid_lanes - 1);
    const int64_t sample = context->order ? context->order[position] : position;
    return (const float *)context->bases[args->array] +
           (sample * args->channels + channel) * args->height * args->width;
}

/* Fills the rows `read` of the tables of one channel, for the vector of samples that begins at `lane`. Returns where
 * in `scratch` the tables begin. */
static float *fill_tables_of_plane(const WarpArgs *args, const Context *context, float *scratch, int64_t lane,
                                   int64_t channel, const WarpRowsRead *read) {
    const int64_t lanes = context->lanes;
    const float *block = args->array ? NULL : address_of(&args->from, context) + channel * args->from_stride + lane;
    if (block && lanes > 1) {
        Range rows = {INT64_MAX, 0};
        for (int n = 0; n < LANES; n++)
            rows = (Range){min_i64(rows.start, read->first[n]), max_i64(rows.stop, read->last[n] + 1)};
        fill_warp_tables(args, scratch, block, rows, lanes);
        return scratch;
    }
    float *tables = scratch + LANES - 2;
    for (int n = 0; n < min_i64(lanes, LANES); n++) {
        const float *image = block ? block : warp_source(args, context, lane + n, channel);
        const float *next = block ? block : warp_source(args, context, lane + n + 1, channel);
        fill_warp_table(args, tables + n * args->table_words, image, next, (Range){read->first[n], read->last[n] + 1});
    }
    return tables;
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
    float *scratch = address_of(&args->tables, context);
    for (int64_t plane = shard.start / args->rows; shard.start < shard.stop && plane * args->rows < shard.stop;
         plane++) {
        const int64_t channel = plane % args->channels, lane = plane / args->channels * LANES;
        const Range rows = {max_i64(0, shard.start - plane * args->rows),
                            min_i64(args->rows, shard.stop - plane * args->rows)};
        const float *transform = address_of(&args->transform, context) + lane;
        float *to = address_of(&args->to, context) + channel * args->to_stride + lane;
        const WarpAxis y_axis = load_warp_axis(transform, lanes, args->height, args->nearest);
        const WarpAxis x_axis = load_warp_axis(transform + args->transform_stride, lanes, args->width, args->nearest);
        const WarpRowsRead read = table_rows_read(args, &y_axis, rows);
        const float *tables = fill_tables_of_plane(args, context, scratch, lane, channel, &read);
        if (args->nearest)
            warp_rows(*args, tables, y_axis, x_axis, to, rows, lanes, true);
        else
            warp_rows(*args, tables, y_axis, x_axis, to, rows, lanes, false);
    }
}
