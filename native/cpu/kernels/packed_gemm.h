/* The packed GEMM of large dense layers, on the balanced panels of panels.h. See PackedGemmArgs in plan.h.
 *
 * The blocking is that of GotoBLAS: a block of B stays in L2 while the panels of A pass over it. One panel of A and one
 * block of B make a strip of C. */
#pragma once

#include "kernels/panels.h"

/* Packs some rows of A, or columns of B, whose entries lie one after the other along K or along the lines. */
static void pack_lines(const PackPanelsArgs *args, const float *from, int64_t lines, int64_t depth, float *to,
                       float *staging) {
    _Static_assert(MAX_PANEL_DEPTH * sizeof(vec) <= SCRATCH_BYTES, "a transposed panel must fit");
    if (!args->is_a && args->line_stride == 1 && lines >= LANES)
        return balance_columns(args->arithmetic, from, args->depth_stride, depth, to);
    if (!args->is_a) {
        for (int64_t k = 0; k < depth; k += LANES) {
            if (lines < LANES) memset(staging + k * LANES, 0, LANES * sizeof(vec));
            transpose_tile(staging + k * LANES, LANES, from + k, args->line_stride, lines, depth - k);
        }
        return balance_columns(args->arithmetic, staging, LANES, depth, to);
    }
    FloatRows rows = {from, lines, depth, args->line_stride, LANES};
    if (args->depth_stride != 1) {
        for (int64_t k = 0; k < depth; k += LANES) {
            const float *square = from + k * args->depth_stride;
            for (int i = 0; i < LANES; i++) __builtin_prefetch(square + i * args->depth_stride + 2 * LANES, 0, 2);
            transpose_tile(staging + k * LANES, LANES, square, args->depth_stride, depth - k, lines);
        }
        rows = (FloatRows){staging, lines, depth, LANES, LANES * LANES};
    }
    for (int row = 0; row < min_i64(lines, LANES); row += PANEL_MR, to += args->layout.panel_stride) {
        balance_rows(args->arithmetic, rows, to);
        rows.start += PANEL_MR * rows.row_stride, rows.count -= PANEL_MR;
    }
}

/* Requires: `line_stride` or `depth_stride` is 1, and columns with a `line_stride` of 1 come in whole vectors.
 * Shards divide the lines. */
static void pack_panels_kernel(const void *arguments, const Context *context) {
    const PackPanelsArgs *args = arguments;
    const PanelLayout layout = args->layout;
    const Range shard = shard_words(args->lines, LANES, context);
    const float *from = address_of(&args->from, context);
    for (int64_t line = shard.start; line < shard.stop; line += LANES) {
        float *to = address_of(&args->to, context) + line / (args->is_a ? PANEL_MR : LANES) * layout.panel_stride;
        for (int64_t k = 0; k < args->depth; k += args->segment_depth, to += layout.segment_stride)
            pack_lines(args, from + line * args->line_stride + k * args->depth_stride, args->lines - line,
                       min_i64(args->segment_depth, args->depth - k), to, context->scratch);
    }
}

/* A register tile of C, and the panels of its first segment. */
typedef struct {
    const PackedGemmArgs *args;
    const float *a, *b, *bias;
    float *c;
    int64_t c_stride, rows, columns, depth; /* `rows` and `columns` reach to the end of C */
    AccumulatorInit init;
    LineQueue queue;
} PackedTile;

INLINE void packed_tile(bool int16, int nr, const PackedTile *original) {
    PackedTile tile = *original; /* a local copy, which stores to C cannot alias */
    const PackedGemmArgs *args = tile.args;
    for (int64_t left = tile.depth; left > 0; left -= args->segment_depth, tile.init = INIT_RESULT) {
        PanelTile sums;
        const PanelProduct product = {tile.a, tile.b, args->b_layout.panel_stride, min_i64(left, args->segment_depth),
                                      args->arithmetic.fast_inner_product};
        multiply_balanced(int16, nr, product, &tile.queue, sums);
        tile.a += args->a_layout.segment_stride, tile.b += args->b_layout.segment_stride;
        __asm__("" : "+r"(tile.c)); /* or the addresses in C are worked out before the K loop, and spilled */
#define EACH_VECTOR                                                                                                    \
    EACH(PANEL_MR, nr)                                                                                                 \
        if (__builtin_expect(i < tile.rows, true))
#define RESULT tile.c + i *tile.c_stride + j *LANES
        if (tile.init == INIT_M_BIAS) EACH_VECTOR sums[i][j] += tile.bias[i];
        if (tile.init == INIT_RESULT) EACH_VECTOR sums[i][j] += load_upto(RESULT, tile.columns - j * LANES);
        if (args->clamps && left <= args->segment_depth) {
            const vec low = splat(args->epilogue.low), high = splat(args->epilogue.high);
            EACH(PANEL_MR, nr) sums[i][j] = vec_min(high, vec_max(low, sums[i][j]));
        }
        EACH_VECTOR store_upto(RESULT, sums[i][j], tile.columns - j * LANES);
#undef RESULT
#undef EACH_VECTOR
    }
}

static __attribute__((noinline)) void run_packed_tile(int nr, const PackedTile *tile) {
    FOR_PANELS(tile->args->arithmetic, nr, packed_tile, tile);
}

INLINE int64_t packed_depth(const PackedGemmArgs *args, const Context *context) {
    return args->depth == DEPTH_OF_STEP ? ceil_div(context->samples, context->lanes) * context->lanes : args->depth;
}

enum { LINE_WORDS = 16, MAX_QUEUED_LINES = 512 };

/* What a shard reads from beyond L2, and requests while it multiplies. */
typedef struct {
    const float *matrices[MAX_OPERANDS]; /* C, or the operands of the update that have its shape */
    int matrix_count;
    const float *lines[MAX_QUEUED_LINES];
} FarOperands;

static void find_far_operands(const PackedGemmArgs *args, const Context *context, FarOperands *far) {
    far->matrix_count = 0;
    if (!args->update) far->matrices[far->matrix_count++] = address_of(&args->c, context);
    for (int i = 0; args->update && i < args->update->operand_count; i++) {
        const Operand *operand = args->update->operands + i;
        if (operand->role == ROLE_LOAD && operand->ref.per_iteration)
            far->matrices[far->matrix_count++] = address_of(&operand->ref, context);
    }
}

/* Lists the lines of the matrices under a tile, which starts at `offset`, and a `share` of the next panel of A. */
static LineQueue queue_lines(FarOperands *far, const PackedTile *tile, int nr, int64_t offset, Range share) {
    _Static_assert(MAX_OPERANDS * PANEL_MR * PANEL_NR * LANES / LINE_WORDS <= MAX_QUEUED_LINES, "the queue must fit");
    const PackedGemmArgs *args = tile->args;
    const float **end = far->lines;
    for (int matrix = 0; matrix < far->matrix_count; matrix++)
        for (int i = 0; i < PANEL_MR; i++)
            for (int word = 0; word < nr * LANES; word += LINE_WORDS)
                *end++ = far->matrices[matrix] + offset + i * args->n + word;
    const float *panel = tile->a + args->a_layout.panel_stride;
    for (int64_t k = 0; k < tile->depth; k += args->segment_depth, panel += args->a_layout.segment_stride)
        for (int64_t word = share.start; word < share.stop && end != far->lines + MAX_QUEUED_LINES; word += LINE_WORDS)
            *end++ = panel + word;
    const int64_t steps = ceil_div(line_words(args->arithmetic.panels == PANELS_INT16, tile->depth), LANES);
    return (LineQueue){far->lines, end, ceil_div(end - far->lines, steps)};
}

/* Runs the update on the strip that starts at `offset` of the matrices. */
static void update_strip(const ElementwiseArgs *update, Context context, int64_t offset, int64_t rows,
                         int64_t columns) {
    ElementwiseArgs strip = *update;
    strip.nest.size[0] = rows, strip.nest.size[1] = columns;
    context.iteration = offset, context.shard = 0, context.shards = 1;
    elementwise_kernel(&strip, &context);
}

/* Shards divide the strips. With an `update`, `c` is the thread's own, and holds a strip with rows of `n_block`. */
static void packed_gemm_kernel(const void *arguments, const Context *context) {
    const PackedGemmArgs *args = arguments;
    const int64_t panels = ceil_div(args->m, PANEL_MR);
    const Range shard = shard_range(ceil_div(args->n, args->n_block) * panels, context->shard, context->shards);
    const float *a = address_of(&args->a, context), *b = address_of(&args->b, context);
    float *c = address_of(&args->c, context);
    PackedTile tile = {.args = args, .c_stride = args->update ? args->n_block : args->n, .init = args->init};
    tile.depth = packed_depth(args, context);
    if (tile.init == INIT_RESULT_AFTER_FIRST_BLOCK) tile.init = context->round ? INIT_RESULT : INIT_ZERO;
    FarOperands far;
    find_far_operands(args, context, &far);
    for (int64_t strip = shard.start; strip < shard.stop; strip++) {
        const int64_t row = strip % panels * PANEL_MR, first = strip / panels * args->n_block;
        const int64_t columns = min_i64(args->n_block, args->n - first), vectors = ceil_div(columns, LANES);
        const int64_t offset = row * args->n + first;
        const int64_t share = ceil_div(args->a_layout.panel_words, vectors * LINE_WORDS) * LINE_WORDS;
        tile.a = a + row / PANEL_MR * args->a_layout.panel_stride, tile.rows = args->m - row;
        tile.bias = address_of(&args->bias, context) + row;
        for (int64_t v = 0, nr; v < vectors; v += nr) {
            nr = next_tile_width(vectors - v);
            tile.b = b + (first / LANES + v) * args->b_layout.panel_stride;
            tile.c = c + (args->update ? 0 : offset) + v * LANES, tile.columns = columns - v * LANES;
            if (args->prefetches)
                tile.queue =
                    queue_lines(&far, &tile, (int)nr, offset + v * LANES, (Range){v * share, (v + nr) * share});
            run_packed_tile((int)nr, &tile);
        }
        if (args->update) update_strip(args->update, *context, offset, min_i64(PANEL_MR, tile.rows), columns);
    }
}

/* The largest scale of so many panels, or NaN if any is. */
static float largest_scale(const float *panel, int64_t panels, int64_t stride) {
    vec largest = splat(0);
    for (int64_t i = 0; i < panels; i++) largest = maximum(largest, load(panel + i * stride));
    for (int i = 1; i < LANES; i++) largest = maximum(largest, splat(largest[i]));
    return largest[0];
}

/* Fails the step unless the scales of the panels prove that the whole product is finite, without computing it. A finite
 * product fails only if the norms of a row and a column multiply to nearly the largest float. Requires: one shard. */
static void check_packed_gemm_kernel(const void *arguments, const Context *context) {
    const PackedGemmArgs *args = arguments;
    const PanelLayout a = args->a_layout, b = args->b_layout;
    const float balanced_limit = args->arithmetic.panels == PANELS_INT16 ? 0x1p31f : 8; /* of a product of two lines */
    float bound = 0;
    for (int64_t segment = 0; segment * args->segment_depth < packed_depth(args, context); segment++) {
        const float *rows = address_of(&args->a, context) + segment * a.segment_stride;
        const float *columns = address_of(&args->b, context) + segment * b.segment_stride;
        bound += largest_scale(columns, ceil_div(args->n, LANES), b.panel_stride) * balanced_limit *
                 largest_scale(rows, ceil_div(args->m, PANEL_MR), a.panel_stride);
    }
    if (!isfinite(bound)) report_nonfinite(context);
}
