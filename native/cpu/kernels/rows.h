/* Kernels that read rows of a table by index, and that add to them. See RowsArgs in plan.h. */
#pragma once

/* The row that an index names: the nearest one in the table, whatever the word holds. */
INLINE int64_t row_at(const RowsArgs *args, const float *index) {
    if (args->integer_indices) {
        int32_t row;
        memcpy(&row, index, sizeof row);
        return max_i64(0, min_i64(row, args->rows - 1));
    }
    return *index > 0 ? (*index < (float)args->rows - 1 ? (int64_t)((double)*index + 0.5) : args->rows - 1) : 0;
}

/* values[t] = table[indices[t]]. Shards divide the indices. */
static void take_rows_kernel(const void *arguments, const Context *context) {
    const RowsArgs *args = arguments;
    const int lanes = args->table_lanes > args->index_lanes ? args->table_lanes : args->index_lanes;
    float *table = address_of(&args->table, context);
    const Range shard = shard_range(args->count, context->shard, context->shards);
    for (int64_t t = shard.start; t < shard.stop; t++) {
        const float *indices = address_of(&args->indices, context) + t * args->index_lanes;
        float *values = address_of(&args->values, context) + t * args->value_stride;
        if (args->index_lanes == 1) {
            copy_run(values, table + row_at(args, indices) * args->table_stride, args->columns * lanes);
            continue;
        }
        for (int first = 0; first < lanes; first += LANES) {
            float *rows[LANES];
            for (int n = 0; n < LANES; n++) rows[n] = table + row_at(args, indices + first + n) * args->table_stride;
            if (args->table_lanes == 1)
                transfer_lanes(rows, LANES, (Range){0, args->columns}, values + first, lanes, true);
            else
                for (int n = 0; n < LANES; n++)
                    copy_strided(values + first + n, lanes, rows[n] + first + n, lanes, args->columns);
        }
    }
}

INLINE void add_run(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_upto(to + i, load_upto(to + i, count - i) + load_upto(from + i, count - i), count - i);
}

/* Adds one row of values for each of up to LANES samples, which lie in neighbouring lanes, to the rows in `owned`. */
INLINE void add_lanes(const RowsArgs *args, float *table, const float *indices, const float *values, int samples,
                      Range owned) {
    const int lanes = args->index_lanes;
    float *rows[LANES], tile[LANES * LANES];
    for (int n = 0; n < samples; n++) {
        const int64_t row = row_at(args, indices + n);
        rows[n] = owned.start <= row && row < owned.stop ? table + row * args->table_stride : NULL;
    }
    for (int64_t column = 0; column < args->columns; column += LANES) {
        const int64_t count = min_i64(LANES, args->columns - column);
        transpose_tile(tile, LANES, values + column * lanes, lanes, count, LANES);
        for (int n = 0; n < samples; n++) {
            if (rows[n] && args->table_lanes == 1) add_run(rows[n] + column, tile + n * LANES, count);
            for (int i = 0; rows[n] && args->table_lanes > 1 && i < count; i++)
                rows[n][(column + i) * lanes + n] += tile[n * LANES + i];
        }
    }
}

/* Adds the values of the block that `context` addresses, in the order of their indices and then of their lanes. */
static void add_block(const RowsArgs *args, float *table, const Context *context, Range owned) {
    for (int64_t t = 0; t < args->count; t++) {
        const float *indices = address_of(&args->indices, context) + t * args->index_lanes;
        const float *values = address_of(&args->values, context) + t * args->value_stride;
        if (args->index_lanes > 1) {
            for (int first = 0; first < context->valid_lanes; first += LANES)
                add_lanes(args, table + (args->table_lanes > 1 ? first : 0), indices + first, values + first,
                          (int)min_i64(LANES, context->valid_lanes - first), owned);
            continue;
        }
        const int64_t row = row_at(args, indices);
        if (owned.start <= row && row < owned.stop)
            add_run(table + row * args->table_stride, values, args->columns * args->table_lanes);
    }
}

/* table[r] = the sum of each values[t] for which indices[t] is r. Shards divide the table's rows, and each reads all
 * the indices, so that there are neither atomics nor partial sums. */
static void add_rows_kernel(const void *arguments, const Context *context) {
    const RowsArgs *args = arguments;
    const Range owned = shard_range(args->rows, context->shard, context->shards);
    float *table = address_of(&args->table, context);
    memset(table + owned.start * args->table_stride, 0,
           (size_t)((owned.stop - owned.start) * args->table_stride) * sizeof(float));
    if (!args->over_blocks) {
        add_block(args, table, context, owned);
        return;
    }
    Context block = *context;
    for (int64_t number = 0; number * context->lanes < context->samples; number++) {
        block.thread_group = (int)(number % args->thread_groups);
        block.slot = number / args->thread_groups;
        block.valid_lanes = (int)min_i64(context->lanes, context->samples - number * context->lanes);
        add_block(args, table, &block, owned);
    }
}
