/* The kernel that resamples images through affine maps. See WarpArgs in plan.h.
 *
 * Gather instructions would cost four loads for each pixel. So each channel is first copied to a table in which every
 * cell lies beside the one below it. The four cells around any position are then adjacent, and come with one load. The
 * table has a border of `fill`, to which positions outside the image are clamped. */
#pragma once

/* The tables of the LANES samples whose first cell is at `image`, in a block of `lanes` samples. */
static void fill_warp_tables(const WarpArgs *args, float *tables, const float *image, int64_t lanes) {
    const int64_t height = args->height, width = args->width, table_words = args->table_words;
    const vec fill = splat(args->fill);
    for (int64_t y = -1; y <= height; y++) {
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

/* The table of the only sample of a block. */
static void fill_warp_table(const WarpArgs *args, float *table, const float *image) {
    const int64_t height = args->height, width = args->width;
    const vec fill = splat(args->fill);
    for (int64_t y = -1; y <= height; y++, table += args->table_row) {
        table[0] = table[1] = args->fill;
        for (int64_t x = 0; x < width + 2; x += LANES) {
            const ivec inside = first_lanes(width - x);
            vec rows[2] = {fill, fill};
            UNROLL for (int i = 0; i < 2; i++) if (0 <= y + i && y + i < height) rows[i] =
                vec_select(inside, load_masked(image + (y + i) * width + x, inside), fill);
            interleave(rows, 2, false);
            UNROLL for (int i = 0; i < 2; i++) store(table + 2 * (x + 1) + i * LANES, rows[i]);
        }
    }
}

/* A position along an axis of the table, whatever the number holds. The image's first cell is at 1. */
INLINE vec clamp_to_table(vec position, vec last) { return vec_min(last, zero_unless(position > 0, position)); }

/* The values at these positions of the tables, of which each lane's starts `starts` words after `tables`. */
INLINE vec sample_tables(const WarpArgs *args, const float *tables, ivec starts, vec y, vec x, bool nearest) {
    y = clamp_to_table(y, splat((float)args->height + 1));
    x = clamp_to_table(x, splat((float)args->width + 1));
    const ivec row = __builtin_convertvector(y, ivec), column = __builtin_convertvector(x, ivec);
    /* Offsets are read back from memory, which is quicker than extracting each from its register. */
    volatile union {
        ivec all;
        int32_t each[LANES];
    } offsets = {starts + row * args->table_row + column * 2};
    vec corners[4];
    UNROLL for (int k = 0; k < 4; k++) {
        const float *quads[LANES / 4];
        UNROLL for (int i = 0; i < LANES / 4; i++) quads[i] = tables + offsets.each[k * LANES / 4 + i];
        corners[k] = load_quads(quads);
    }
    interleave(corners, 4, true);
    if (nearest) return corners[0];
    const vec down = y - __builtin_convertvector(row, vec), across = x - __builtin_convertvector(column, vec);
    const vec left = mul_add(corners[1] - corners[0], down, corners[0]);
    return mul_add(mul_add(corners[3] - corners[2], down, corners[2]) - left, across, left);
}

/* Computes some rows of one channel: of LANES samples, or in a block of one sample LANES columns at a time. */
INLINE void warp_rows(WarpArgs args, const float *tables, const float *transform, float *to, Range rows, int64_t lanes,
                      bool nearest) {
    vec matrix[2][3];
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 3; j++) {
            const float *entry = transform + i * args.transform_stride + j * lanes;
            matrix[i][j] = lanes > 1 ? load(entry) : splat(*entry);
        }
    /* The table's centre, and half a cell more if truncation is to give the nearest cell. */
    matrix[0][2] += 0.5f * (float)(args.height + 1 + nearest);
    matrix[1][2] += 0.5f * (float)(args.width + 1 + nearest);
    const ivec starts = lanes > 1 ? lane_numbers() * args.table_words : (ivec){0};
    const vec lane_columns = lanes > 1 ? splat(0) : __builtin_convertvector(lane_numbers(), vec);
    const int step = lanes > 1 ? 1 : LANES;
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const vec from_centre = splat((float)row - 0.5f * (float)(args.rows - 1));
        const vec y = mul_add(matrix[0][0], from_centre, matrix[0][2]);
        const vec x = mul_add(matrix[1][0], from_centre, matrix[1][2]);
        vec columns = lane_columns - 0.5f * (float)(args.columns - 1);
        for (int64_t column = 0; column < args.columns; column += step, columns += (float)step) {
            const vec values = sample_tables(&args, tables, starts, mul_add(matrix[0][1], columns, y),
                                             mul_add(matrix[1][1], columns, x), nearest);
            store_upto(to + (row * args.columns + column) * lanes, values, lanes > 1 ? LANES : args.columns - column);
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
    for (int64_t plane = shard.start / args->rows; plane * args->rows < shard.stop; plane++) {
        const int64_t channel = plane % args->channels, lane = plane / args->channels * LANES;
        const Range rows = {max_i64(0, shard.start - plane * args->rows),
                            min_i64(args->rows, shard.stop - plane * args->rows)};
        const float *image = address_of(&args->from, context) + channel * args->from_stride + lane;
        const float *transform = address_of(&args->transform, context) + lane;
        float *to = address_of(&args->to, context) + channel * args->to_stride + lane;
        if (lanes > 1)
            fill_warp_tables(args, tables, image, lanes);
        else
            fill_warp_table(args, tables, image);
        if (args->nearest)
            warp_rows(*args, tables, transform, to, rows, lanes, true);
        else
            warp_rows(*args, tables, transform, to, rows, lanes, false);
    }
}
