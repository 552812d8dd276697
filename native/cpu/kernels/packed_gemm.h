/* The packed GEMM of large dense layers, on the balanced panels of panels.h. See PackedGemmArgs in plan.h.
 *
 * The blocking is that of GotoBLAS: a block of B stays in L2 while the panels of A pass over it. One panel of A and one
 * block of B make a strip of C. */
#pragma once

#include "kernels/activation.h"
#include "kernels/panels.h"

/* So many rows of A are packed at a time. If A is stored transposed, the runs are then long enough to read quickly. */
enum { PACKED_TOGETHER = 4 * LANES };

/* Packs up to PACKED_TOGETHER rows. Rows that are not contiguous are first transposed into the scratch space. */
static void pack_rows(const PackPanelsArgs *args, const Context *context, Range range, float *to) {
    _Static_assert(MAX_PANEL_DEPTH * PACKED_TOGETHER * sizeof(float) <= SCRATCH_BYTES, "transposed rows must fit");
    const float *from = address_of(&args->from, context) + range.start * args->line_stride;
    const int64_t count = range.stop - range.start, depth = args->depth, stride = args->depth_stride;
    FloatRows rows = {from, count, depth, args->line_stride, LANES, PANEL_MR * args->line_stride};
    if (stride != 1) {
        float *staging = context->scratch;
        rows = (FloatRows){staging, count, depth, LANES, ceil_div(count, LANES) * LANES * LANES, 0};
        for (int64_t k = 0; k < depth; k += LANES)
            for (int64_t row = 0; row < count; row += LANES, staging += LANES * LANES) {
                for (int i = 2 * LANES; i < 3 * LANES; i++) __builtin_prefetch(from + (k + i) * stride + row, 0, 2);
                transpose_tile(staging, LANES, from + k * stride + row, stride, depth - k, count - row);
            }
    }
    for (; rows.count > 0; rows.count -= PANEL_MR, rows.start += PANEL_MR * rows.row_stride, to += args->panel_words)
        balance_rows(args->arithmetic, rows, to);
}

/* Packs the vector of columns from `first` on. */
static void pack_columns(const PackPanelsArgs *args, const Context *context, int64_t first, float *to) {
    const int64_t count = args->lines - first, depth = args->depth, stride = args->line_stride;
    const float *from = address_of(&args->from, context) + first * stride;
    if (stride == 1 && count >= LANES) return balance_columns(args->arithmetic, from, args->depth_stride, depth, to);
    float *staging = context->scratch;
    for (int64_t k = 0; k < depth; k += LANES) {
        for (int i = LANES; i < 2 * LANES; i++) __builtin_prefetch(from + k + i * stride, 0, 2);
        if (count < LANES) memset(staging + k * LANES, 0, LANES * sizeof(vec));
        transpose_tile(staging + k * LANES, LANES, from + k, stride, count, depth - k);
    }
    balance_columns(args->arithmetic, staging, LANES, depth, to);
}

/* Packs the rows of A or the columns of B into balanced panels.
 * Requires: `line_stride` or `depth_stride` is 1, and columns with a `line_stride` of 1 come in whole vectors.
 * Shards divide the lines. */
static void pack_panels_kernel(const void *arguments, const Context *context) {
    const PackPanelsArgs *args = arguments;
    const Range shard = shard_words(args->lines, LANES, context);
    float *to = address_of(&args->to, context);
    for (int64_t line = shard.start; line < shard.stop; line += args->is_a ? PACKED_TOGETHER : LANES) {
        if (args->is_a)
            pack_rows(args, context, (Range){line, min_i64(line + PACKED_TOGETHER, shard.stop)},
                      to + line / PANEL_MR * args->panel_words);
        else
            pack_columns(args, context, line, to + line / LANES * args->panel_words);
    }
}

/* A register tile of C, and the panels of its first block. */
typedef struct {
    const PackedGemmArgs *args;
    const float *a, *b, *bias;
    float *c;
    int64_t c_stride, rows, columns, blocks; /* `rows` and `columns` reach to the end of C */
    AccumulatorInit init;
    PrefetchQueue queue;
    const float *relu;       /* if the tile goes through a ReLU's gradient, the ReLU's results at the same place */
    float *row_sums;         /* unless null, receives the sum of each row of that gradient */
    const vec *lows;         /* for each vector of columns, the bound that those results must exceed to pass it */
    bool fast_inner_product; /* is cleared for the rest of a strip once one of its tiles was imprecise with it */
    vec *votes;              /* as in PanelProduct */
} PackedTile;

/* Takes a tile through the gradient of a ReLU, and sums its rows. */
INLINE void apply_relu_gradient(int nr, const PackedTile *tile, PanelTile sums) {
    const float *relu = tile->relu;
    vec rows[PANEL_MR];
    UNROLL for (int i = 0; i < PANEL_MR; i++, relu += i < tile->rows ? tile->args->clamp.x.stride : 0) {
        UNROLL for (int j = 0; j < nr; j++) {
            sums[i][j] = zero_unless(load(relu + j * LANES) > tile->lows[j], sums[i][j]);
            rows[i] = j ? rows[i] + sums[i][j] : sums[i][j];
        }
    }
    if (!tile->row_sums) return;
    const int64_t count = min_i64(PANEL_MR, tile->rows);
    store_upto(tile->row_sums, load_upto(tile->row_sums, count) + reduce_each_row(REDUCE_FLOAT_SUM, rows), count);
}

/* Adds what C or the bias holds to a tile, and stores it after the epilogue. */
INLINE void store_packed_tile(int nr, const PackedTile *tile, AccumulatorInit init, PanelTile sums) {
    const int64_t rows = tile->rows, columns = tile->columns, stride = tile->c_stride;
    float *c = tile->c;
    if (init == INIT_M_BIAS) {
        EACH(PANEL_MR, nr) sums[i][j] += tile->bias[min_i64(i, rows - 1)];
    } else if (init == INIT_RESULT) {
        EACH(PANEL_MR, nr)
            sums[i][j] += i < rows ? load_upto(c + i * stride + j * LANES, columns - j * LANES) : splat(0);
    }
    if (tile->args->clamps) {
        const vec low = splat(tile->args->epilogue.low), high = splat(tile->args->epilogue.high);
        EACH(PANEL_MR, nr) sums[i][j] = vec_min(high, vec_max(low, sums[i][j]));
    }
    if (tile->relu) apply_relu_gradient(nr, tile, sums);
    if (rows >= PANEL_MR && columns >= nr * LANES) {
        EACH(PANEL_MR, nr) store(c + i * stride + j * LANES, sums[i][j]);
    } else {
        EACH(PANEL_MR, nr) store_upto(c + i * stride + j * LANES, sums[i][j], i < rows ? columns - j * LANES : 0);
    }
}

/* Computes one register tile of C, adding up the products of all its blocks. */
INLINE void packed_tile(bool int16, int nr, PackedTile *tile) {
    const PackedGemmArgs *args = tile->args;
    PanelProduct product = {tile->a, tile->b, args->b.panel_words, args->depth, tile->fast_inner_product, tile->votes};
    PrefetchQueue queue = tile->queue;
    for (int64_t block = 0; block < tile->blocks; block++) {
        PanelTile sums;
        tile->fast_inner_product = product.fast_inner_product = multiply_balanced(int16, nr, product, &queue, sums);
        product.a += args->a.block_words, product.b += args->b.block_words;
        __asm__("" : "+r"(tile)); /* or the addresses in C are worked out before the K loop, and spilled */
        store_packed_tile(nr, tile, block ? INIT_RESULT : tile->init, sums);
    }
    tile->queue.next = queue.next;
}

static __attribute__((noinline)) void run_packed_tile(int nr, PackedTile *tile) {
    FOR_PANELS(tile->args->arithmetic, nr, packed_tile, tile);
}

/* The blocks whose products are added into C. */
INLINE int64_t summed_blocks(const PackedGemmArgs *args, const Context *context) {
    return args->over_blocks ? ceil_div(context->samples, context->lanes) : 1;
}

/* The rows and columns of C that one panel of A and one block of B make. */
typedef struct {
    int64_t row, column, columns, offset;
} Strip;

/* Strips are numbered down the rows first, so that successive ones share their block of B. */
INLINE Strip strip_at(const PackedGemmArgs *args, int64_t number) {
    const int64_t panels = ceil_div(args->m, PANEL_MR);
    const int64_t row = number % panels * PANEL_MR, column = number / panels * args->n_block;
    return (Strip){row, column, min_i64(args->n_block, args->n - column), row * args->n + column};
}

/* Appends the cache lines of some runs to a list in the scratch space, as far as they fit. Returns its new end. */
static const float **list_cache_lines(const float **end, const Context *context, const float *run, int64_t words,
                                      int64_t runs, int64_t stride) {
    const float **limit = (const float **)((char *)context->scratch + SCRATCH_BYTES);
    for (; runs > 0 && ceil_div(words, CACHE_LINE_WORDS) <= limit - end; runs--, run += stride)
        for (int64_t word = 0; word < words; word += CACHE_LINE_WORDS) *end++ = run + word;
    return end;
}

/* Lists a strip's panel of A or, if the call packs that, the strip's share of the rows that are packed next. */
static const float **list_a(const PackedGemmArgs *args, const Context *context, Strip strip) {
    const PackPanelsArgs *unpacked = args->unpacked_a;
    if (!unpacked)
        return list_cache_lines(context->scratch, context,
                                address_of(&args->a.ref, context) + strip.row / PANEL_MR * args->a.panel_words,
                                args->a.panel_words, summed_blocks(args, context), args->a.block_words);
    const float *from = address_of(&unpacked->from, context);
    const int64_t row = strip.row + ROWS_PACKED_IN_PASSING - PANEL_MR, within = row % ROWS_PACKED_IN_PASSING;
    if (unpacked->depth_stride == 1)
        return list_cache_lines(context->scratch, context, from + row * unpacked->line_stride, args->depth, PANEL_MR,
                                unpacked->line_stride);
    const Range k = shard_range(args->depth, (int)within / PANEL_MR, ROWS_PACKED_IN_PASSING / PANEL_MR);
    return list_cache_lines(context->scratch, context, from + k.start * unpacked->depth_stride + row - within,
                            ROWS_PACKED_IN_PASSING, k.stop - k.start, unpacked->depth_stride);
}

/* Lists what a strip will need from beyond L2, to be requested during the one before it. */
static PrefetchQueue queue_strip(const PackedGemmArgs *args, const Context *context, Strip strip) {
    const float **start = context->scratch, **end = list_a(args, context, strip);
    const Ref *matrices[MAX_OPERANDS] = {&args->c, &args->clamp.x.ref};
    int count = args->update ? 0 : args->clamp.x.stride ? 2 : 1;
    for (int i = 0; args->update && i < args->update->operand_count; i++) {
        const Operand *operand = args->update->operands + i;
        if (operand->role == ROLE_LOAD && operand->ref.per_iteration) matrices[count++] = &operand->ref;
    }
    for (int i = 0; i < count; i++)
        end = list_cache_lines(end, context, address_of(matrices[i], context) + strip.offset, strip.columns, PANEL_MR,
                               args->n);
    const int64_t turns = ceil_div(line_words(args->arithmetic.panels == PANELS_INT16, args->depth), LANES) *
                          summed_blocks(args, context);
    return (PrefetchQueue){start, end, ceil_div(end - start, turns * ceil_div(args->n_block, PANEL_NR * LANES))};
}

/* Runs the fused update on a strip that has just been computed. */
static void update_strip(const PackedGemmArgs *args, Context context, Strip strip) {
    ElementwiseArgs update = *args->update;
    update.nest.size[0] = min_i64(PANEL_MR, args->m - strip.row), update.nest.size[1] = strip.columns;
    context.iteration = strip.offset, context.shard = 0, context.shards = 1;
    elementwise_kernel(&update, &context);
}

/* Computes C. Shards divide the strips. With an `update`, `c` is the thread's own, and holds a strip with rows of
 * `n_block`. */
static void packed_gemm_kernel(const void *arguments, const Context *context) {
    const PackedGemmArgs *args = arguments;
    const int64_t strips = ceil_div(args->n, args->n_block) * ceil_div(args->m, PANEL_MR);
    const Range shard = shard_range(strips, context->shard, context->shards);
    const float *b = address_of(&args->b.ref, context), *bias = address_of(&args->bias, context);
    float *a = address_of(&args->a.ref, context), *c = address_of(&args->c, context);
    const ClampGradient clamp = resolve_clamp_gradient(&args->clamp, context);
    vec lows[PANEL_NR], votes = splat(0);
    PackedTile tile = {
        .args = args, .c_stride = args->update ? args->n_block : args->n, .init = args->init, .lows = lows};
    tile.blocks = summed_blocks(args, context), tile.votes = args->has_weights ? &votes : NULL;
    if (tile.init == INIT_RESULT_AFTER_FIRST_BLOCK) tile.init = context->round ? INIT_RESULT : INIT_ZERO;
    for (int64_t number = shard.start; number < shard.stop; number++) {
        const Strip strip = strip_at(args, number);
        /* The first of the rows that `a` holds. */
        const int64_t first = args->unpacked_a ? strip.row - strip.row % ROWS_PACKED_IN_PASSING : 0;
        if (args->unpacked_a && (strip.row == first || number == shard.start))
            pack_rows(args->unpacked_a, context, (Range){first, min_i64(first + ROWS_PACKED_IN_PASSING, args->m)}, a);
        if (args->prefetches) tile.queue = queue_strip(args, context, strip_at(args, (number + 1) % strips));
        tile.a = a + (strip.row - first) / PANEL_MR * args->a.panel_words;
        tile.rows = args->m - strip.row, tile.bias = bias + strip.row;
        tile.fast_inner_product = args->arithmetic.fast_inner_product;
        tile.row_sums = clamp.sums ? clamp.sums + strip.row : NULL;
        for (int64_t done = 0, nr; done < strip.columns; done += nr * LANES) {
            const int64_t column = strip.column + done;
            tile.columns = strip.columns - done, nr = next_tile_width(ceil_div(tile.columns, LANES));
            tile.b = b + column / LANES * args->b.panel_words;
            tile.c = c + (args->update ? 0 : strip.offset) + done;
            tile.relu = clamp.x ? clamp.x + strip.row * clamp.stride + column : NULL;
            for (int j = 0; clamp.x && j < nr; j++) lows[j] = closed_in_empty_lanes(0, column + j * LANES, context);
            run_packed_tile((int)nr, &tile);
        }
        if (args->update) update_strip(args, *context, strip);
    }
    count_votes(votes, context);
}

/* The largest scale in the first `panels` of a block of a matrix, or NaN if any is. */
static float largest_scale(const PackedMatrix *matrix, const Context *context, int64_t block, int64_t panels) {
    const float *first = address_of(&matrix->ref, context) + block * matrix->block_words;
    vec largest = splat(0);
    for (int64_t i = 0; i < panels; i++) largest = maximum(largest, load(first + i * matrix->panel_words));
    for (int i = 1; i < LANES; i++) largest = maximum(largest, splat(largest[i]));
    return largest[0];
}

/* Fails the step unless the scales of the panels prove that the whole product is finite, without computing it. A finite
 * product fails only if the norms of a row and a column multiply to nearly the largest float. Requires: one shard. */
static void check_packed_gemm_kernel(const void *arguments, const Context *context) {
    const PackedGemmArgs *args = arguments;
    /* A bound on the product of a balanced row and a balanced column, without their scales. */
    const float balanced_limit = args->arithmetic.panels == PANELS_INT16 ? 0x1p31f : 8;
    float bound = 0;
    for (int64_t block = 0; block < summed_blocks(args, context); block++)
        bound += largest_scale(&args->a, context, block, ceil_div(args->m, PANEL_MR)) * balanced_limit *
                 largest_scale(&args->b, context, block, ceil_div(args->n, LANES));
    if (!isfinite(bound)) report_nonfinite(context);
}
