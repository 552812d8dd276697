/* Kernels that move values: strided copies, and samples into and out of blocks. */
#pragma once

enum { MAX_INTERLEAVED_RUNS = 4 }; /* as in an image with channels last, which would leave a square tile mostly empty */

INLINE void copy_strided(float *restrict to, int64_t to_stride, const float *restrict from, int64_t from_stride,
                         int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
}

/* Copies exactly `count` adjacent words. The last vector overlaps the one before it instead of overrunning. */
INLINE void copy_run(float *to, const float *from, int64_t count) {
    if (count < LANES) {
        store_partial(to, load_partial(from, (int)count), (int)count);
        return;
    }
    for (int64_t i = 0; i < count - LANES; i += LANES) store(to + i, load(from + i));
    store(to + count - LANES, load(from + count - LANES));
}

/* to[j * to_stride + i] = from[i * from_stride + j], for i < min(from_rows, LANES) and j < min(from_columns, LANES). */
INLINE void transpose_tile(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t from_rows,
                           int64_t from_columns) {
    vec tile[LANES];
    if (from_rows >= LANES && from_columns >= LANES) {
        UNROLL for (int i = 0; i < LANES; i++) tile[i] = load(from + i * from_stride);
        transpose(tile);
        UNROLL for (int j = 0; j < LANES; j++) store(to + j * to_stride, tile[j]);
    } else if (from_rows == MAX_INTERLEAVED_RUNS && to_stride == from_rows && from_columns >= LANES) {
        UNROLL for (int i = 0; i < MAX_INTERLEAVED_RUNS; i++) tile[i] = load(from + i * from_stride);
        interleave(tile, MAX_INTERLEAVED_RUNS, false);
        UNROLL for (int i = 0; i < MAX_INTERLEAVED_RUNS; i++) store(to + i * LANES, tile[i]);
    } else {
        UNROLL for (int i = 0; i < LANES; i++) tile[i] =
            i < from_rows ? load_upto(from + i * from_stride, from_columns) : splat(0);
        transpose(tile);
        UNROLL for (int j = 0; j < LANES; j++) if (j < from_columns) store_upto(to + j * to_stride, tile[j], from_rows);
    }
}

/* The same for a matrix of any size. */
static void transpose_matrix(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t from_rows,
                             int64_t from_columns) {
    for (int64_t i = 0; i < from_rows; i += LANES)
        for (int64_t j = 0; j < from_columns; j += LANES)
            transpose_tile(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride, from_rows - i,
                           from_columns - j);
}

/* Zeroes the lanes that hold no sample, in `count` consecutive cells of a block. */
static void clear_empty_lanes(float *cells, int64_t count, const Context *context) {
    for (int lane = context->valid_lanes; lane < context->lanes; lane += LANES)
        for (int64_t cell = 0; cell < count; cell++)
            store_upto(cells + cell * context->lanes + lane, splat(0), context->lanes - lane);
}

/* to[k * to_stride + i] = from[i * count + k], for k < count and i < length, which is at least 2 * LANES. Perfect
 * shuffles of 2 * count vectors do that for any count. */
INLINE void deinterleave_runs(int count, float *to, int64_t to_stride, const float *from, int64_t length) {
    for (int64_t i = 0; i < length; i += 2 * LANES) {
        i = min_i64(i, length - 2 * LANES);
        vec v[2 * MAX_INTERLEAVED_RUNS], w[2 * MAX_INTERLEAVED_RUNS];
        UNROLL for (int k = 0; k < 2 * count; k++) v[k] = load(from + i * count + k * LANES);
        UNROLL for (int pass = 0; pass < __builtin_ctz(2 * LANES); pass++) {
            UNROLL for (int k = 0; k < count; k++) zip(v[k], v[k + count], &w[2 * k], &w[2 * k + 1]);
            UNROLL for (int k = 0; k < 2 * count; k++) v[k] = w[k];
        }
        UNROLL for (int k = 0; k < 2 * count; k++) store(to + k / 2 * to_stride + i + k % 2 * LANES, v[k]);
    }
}

/* Up to LANES words of two bfloat16, whose low halves are adjacent floats or, if `distance` is 1, every other one. */
INLINE vec load_pairs(const float *from, int64_t distance, int64_t count) {
    if (distance != 1) return pack_bfloat16x2(load_upto(from, count), load_upto(from + distance, count));
    vec even, odd;
    unzip(load_upto(from, 2 * count), load_upto(from + LANES, 2 * count - LANES), &even, &odd);
    return pack_bfloat16x2(even, odd);
}

/* Some rows of a copy's last two loops. */
typedef struct {
    const float *from;
    float *to;
    int64_t rows, count; /* at most LANES rows, of `count` words each */
    int64_t from_row, from_step, to_row, to_step;
} CopyStrip;

/* Copies a strip while rounding it to pairs of bfloat16. */
static void pack_pairs(CopyStrip strip, int64_t distance) {
    const int64_t contiguous = distance == 1 ? 2 : 1;
    if (strip.from_step == contiguous && strip.to_step == 1) {
        for (int64_t r = 0; r < strip.rows; r++, strip.from += strip.from_row, strip.to += strip.to_row) {
            int64_t i = 0;
            for (; i + LANES <= strip.count; i += LANES)
                store(strip.to + i, load_pairs(strip.from + i * contiguous, distance, LANES));
            if (i < strip.count)
                store_upto(strip.to + i, load_pairs(strip.from + i * contiguous, distance, strip.count - i),
                           strip.count - i);
        }
    } else if (strip.from_row == contiguous && strip.to_step == 1) {
        int64_t i = 0;
        for (; strip.rows == LANES && i + LANES <= strip.count; i += LANES) {
            vec full[LANES];
            UNROLL for (int j = 0; j < LANES; j++) full[j] =
                load_pairs(strip.from + (i + j) * strip.from_step, distance, LANES);
            transpose(full);
            UNROLL for (int r = 0; r < LANES; r++) store(strip.to + r * strip.to_row + i, full[r]);
        }
        vec tile[LANES] = {0};
        for (; i < strip.count; i += LANES) {
            for (int64_t j = 0; j < min_i64(LANES, strip.count - i); j++)
                tile[j] = load_pairs(strip.from + (i + j) * strip.from_step, distance, strip.rows);
            transpose_tile(strip.to + i, strip.to_row, (const float *)tile, LANES, strip.count - i, strip.rows);
        }
    } else {
        for (int64_t r = 0; r < strip.rows; r++)
            for (int64_t i = 0; i < strip.count; i++)
                store_partial(strip.to + r * strip.to_row + i * strip.to_step,
                              load_pairs(strip.from + r * strip.from_row + i * strip.from_step, distance, 1), 1);
    }
}

/* Copies every element of a loop nest from one strided view to another, bit for bit unless it makes pairs. The last two
 * loops are done as vector copies or as transpositions of LANES x LANES tiles where their strides allow it. Requires:
 * the views do not overlap. Nothing outside them is read or written. Shards divide the outer loops or, with
 * `split_rows`, the last loop but one. */
static void copy_kernel(const void *arguments, const Context *context) {
    enum { MIN_VECTORS_PER_SHARD = 16 };
    const CopyArgs *args = arguments;
    const int outer = args->nest.rank - 2;
    const int64_t rows = args->nest.size[outer], run = args->nest.size[outer + 1];
    const int64_t from_row = args->from_stride[outer], from_step = args->from_stride[outer + 1];
    const int64_t to_row = args->to_stride[outer], to_step = args->to_stride[outer + 1];
    int64_t size[MAX_DIMS], position[MAX_DIMS], units = 1;
    memcpy(size, args->nest.size, sizeof size);
    const Range row_range = args->split_rows ? shard_words(rows, LANES, context) : (Range){0, rows};
    size[outer] = ceil_div(row_range.stop - row_range.start, LANES);
    for (int d = 0; d <= outer; d++) units *= size[d];
    /* With too few tiles of rows for the shards, and long runs, the shards divide the innermost loop instead. */
    const bool split_run =
        !args->split_rows && units < 2 * context->shards && run >= MIN_VECTORS_PER_SHARD * LANES * context->shards;
    const Range shard =
        args->split_rows || split_run ? (Range){0, units} : shard_range(units, context->shard, context->shards);
    const Range run_range = split_run ? shard_words(run, LANES, context) : (Range){0, run};
    const int64_t count = run_range.stop - run_range.start;
    const float *source = address_of(&args->from, context) + run_range.start * from_step;
    float *target = address_of(&args->to, context) + run_range.start * to_step;
    const bool interleaved = from_row == 1 && to_step == 1 && from_step == rows && count >= 2 * LANES;
    unravel_index(position, size, outer + 1, shard.start);
    for (int64_t unit = shard.start; unit < shard.stop; unit++, next_index(position, size, outer + 1)) {
        const int64_t row = row_range.start + position[outer] * LANES, left = min_i64(LANES, rows - row);
        const float *from = source + offset_of(position, args->from_stride, outer) + row * from_row;
        float *to = target + offset_of(position, args->to_stride, outer) + row * to_row;
        if (args->pair_distance)
            pack_pairs((CopyStrip){from, to, left, count, from_row, from_step, to_row, to_step}, args->pair_distance);
        else if (from_step == 1 && to_step == 1)
            for (int r = 0; r < left; r++) copy_run(to + r * to_row, from + r * from_row, count);
        else if (interleaved && rows == 3)
            deinterleave_runs(3, to, to_row, from, count);
        else if (interleaved && rows == 4)
            deinterleave_runs(4, to, to_row, from, count);
        else if (from_row == 1 && to_step == 1)
            for (int64_t i = 0; i < count; i += LANES)
                transpose_tile(to + i, to_row, from + i * from_step, from_step, count - i, left);
        else
            for (int r = 0; r < left; r++)
                copy_strided(to + r * to_row, to_step, from + r * from_row, from_step, count);
    }
}

/* Writes `count` zeros. Shards divide the words. */
static void clear_kernel(const void *arguments, const Context *context) {
    const ClearArgs *args = arguments;
    const Range shard = shard_range(args->count, context->shard, context->shards);
    if (!context->round || !args->first_block_only)
        memset(address_of(&args->to, context) + shard.start, 0, (size_t)(shard.stop - shard.start) * sizeof(float));
}

enum { INPUT_WORDS_AHEAD = 64 }; /* a vector of samples is more streams than hardware prefetchers follow well */

/* Transposes the range `cells` of up to LANES samples between their `rows` and a block; `block` points at the first
 * cell. Returns zeros, or a NaN in some lane if an input value is not finite. */
INLINE vec transfer_lanes(float *const *rows, int samples, Range cells, float *block, int lanes, bool is_input) {
    vec nonfinite = splat(0), tile[LANES];
    for (int64_t i = cells.start; i < cells.stop; i += LANES, block += LANES * lanes) {
        const int64_t left = cells.stop - i;
        if (is_input) {
            UNROLL for (int n = 0; n < LANES; n++) tile[n] = n < samples ? load_upto(rows[n] + i, left) : splat(0);
            UNROLL for (int n = 0; n < LANES; n++) if (n < samples) __builtin_prefetch(rows[n] + i + INPUT_WORDS_AHEAD);
            transpose(tile);
            vec sum = splat(0);
            UNROLL for (int k = 0; k < LANES; k++) if (k < left) store(block + k * lanes, tile[k]);
            UNROLL for (int k = 0; k < LANES; k++) sum = mul_add(tile[k], splat(0), sum);
            nonfinite += sum;
        } else {
            UNROLL for (int k = 0; k < LANES; k++) tile[k] = k < left ? load(block + k * lanes) : splat(0);
            transpose(tile);
            UNROLL for (int n = 0; n < LANES; n++) if (n < samples) store_upto(rows[n] + i, tile[n], left);
        }
    }
    return nonfinite;
}

/* Returns zeros if all values are finite, and otherwise a NaN in some lane: x * 0 is NaN unless x is finite. */
INLINE vec any_nonfinite(const float *values, int64_t count) {
    ivec nonfinite = {0};
    int64_t i = 0;
    for (; i + UNROLL_VECTORS * LANES <= count; i += UNROLL_VECTORS * LANES) {
        vec zero = load(values + i) * 0;
        UNROLL for (int k = 1; k < UNROLL_VECTORS; k++) zero = mul_add(load(values + i + k * LANES), splat(0), zero);
        nonfinite |= zero != 0;
    }
    for (; i < count; i += LANES) nonfinite |= load_upto(values + i, count - i) * 0 != 0;
    return (vec)nonfinite;
}

/* Requests the first words of the shuffled rows for the vector of samples at `lane`, which may be the next block's. */
INLINE void request_rows(const float *array, int64_t size, int lane, const Context *context) {
    for (int64_t n = lane; n < min_i64(lane + LANES, context->batch - context->sample); n++) {
        const float *row = array + size * context->order[context->row + n];
        for (int64_t i = 0; i < min_i64(size, INPUT_WORDS_AHEAD); i += CACHE_LINE_WORDS)
            __builtin_prefetch(row + i, 0, 2);
    }
}

/* Moves this shard's part of each sample between the caller's array and the block: inwards if `is_input`. */
INLINE void transfer(const TransferArgs *args, const Context *context, bool is_input) {
    enum { CHUNK = 2048 }; /* so many words of one sample stay in L1 until they are checked */
    const int64_t size = args->channels * args->cells;
    const Range shard = shard_words(size, LANES, context);
    float *array = context->bases[args->array], *block = address_of(&args->block, context), *rows[LANES] = {0};
    vec nonfinite = splat(0);
    for (int lane = 0; lane < (is_input ? context->lanes : context->valid_lanes); lane += LANES) {
        const int samples = (int)min_i64(LANES, context->valid_lanes - lane);
        for (int n = 0; n < samples; n++)
            rows[n] = array + size * (is_input && context->order ? context->order[context->row + lane + n]
                                                                 : context->row + lane + n);
        if (is_input && context->order && context->lanes > 1)
            request_rows(array + shard.start, size, lane + LANES, context);
        for (int64_t c = shard.start / args->cells; c * args->cells < shard.stop; c++) {
            const Range cells = {max_i64(shard.start, c * args->cells), min_i64(shard.stop, (c + 1) * args->cells)};
            float *place = block + c * args->channel_stride + (cells.start - c * args->cells) * context->lanes + lane;
            if (context->lanes > 1) {
                nonfinite += samples == LANES ? transfer_lanes(rows, LANES, cells, place, context->lanes, is_input)
                                              : transfer_lanes(rows, samples, cells, place, context->lanes, is_input);
            } else if (cells.start < cells.stop) {
                float *row = rows[0] + cells.start;
                for (int64_t left = cells.stop - cells.start; left > 0; left -= CHUNK, row += CHUNK, place += CHUNK) {
                    copy_run(is_input ? place : row, is_input ? row : place, min_i64(left, CHUNK));
                    if (args->check_finite) nonfinite += any_nonfinite(place, min_i64(left, CHUNK));
                }
            }
        }
    }
    if (args->check_finite && sum_lanes(nonfinite) != 0) report_nonfinite(context);
}

/* Fills a block from rows of the caller's array, which `context->order` picks. Lanes without a sample become zero. With
 * `check_finite`, a NaN or an infinity fails the step. Requires: the array is contiguous float32. Shards divide the
 * elements of a sample. */
static void pack_input_kernel(const void *arguments, const Context *context) { transfer(arguments, context, true); }
/* Writes the samples of a block to consecutive rows of the caller's array, and no other rows.
 * Requires: the array is contiguous float32. Shards divide the elements of a sample. */
static void unpack_output_kernel(const void *arguments, const Context *context) { transfer(arguments, context, false); }
