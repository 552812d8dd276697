/* Fused elementwise expressions and reductions. A vectorized interpreter runs each instruction over a whole tile before
 * it decodes the next, so that dispatch costs little. instructions.h lists the instructions. */
#pragma once

#include "kernels/instructions.h"
#include "simd/functions.h"

enum { UNROLL_VECTORS = 4 };
enum { FORMULA_INPUTS = 6 }; /* A to F in instructions.h */

/* A register of the interpreter: one value for each element of a tile. `step` is the distance in words from one group
 * of UNROLL_VECTORS vectors to the next. A register that is constant over the tile holds one such group, and its step
 * is zero. */
typedef struct {
    float *data;
    ptrdiff_t step;
} Register;

#define A x[0]
#define B x[1]
#define C x[2]
#define D x[3]
#define E x[4]
#define F x[5]
#define DEFINE_INSTRUCTION(name, cost, hoistable, result)                                                              \
    INLINE vec compute_##name(const vec *x) { return result; }
INSTRUCTIONS(DEFINE_INSTRUCTION)
#undef A
#undef B
#undef C
#undef D
#undef E
#undef F

typedef vec Compute(const vec *);

#define EACH_INPUT UNROLL for (int i = 0; i < FORMULA_INPUTS; i++)

INLINE bool is_set(unsigned mask, int bit) { return (mask >> bit) & 1; }

/* Vector k of an instruction's result. `x` already holds the `hoisted` inputs, and receives the others. */
INLINE vec compute_at(Compute *compute, unsigned hoisted, vec *x, const Register *in, int k) {
    EACH_INPUT if (!is_set(hoisted, i)) x[i] = load(in[i].data + k * LANES);
    return compute(x);
}

/* Runs one instruction over a tile. The inputs in the bit mask `hoisted` are loaded once. */
INLINE void apply_hoisting(Compute *compute, unsigned hoisted, Register *in, float *to, int vectors) {
    vec x[FORMULA_INPUTS];
    EACH_INPUT if (is_set(hoisted, i)) x[i] = load(in[i].data);
    for (; vectors >= UNROLL_VECTORS; vectors -= UNROLL_VECTORS, to += UNROLL_VECTORS * LANES) {
        vec results[UNROLL_VECTORS];
        UNROLL for (int k = 0; k < UNROLL_VECTORS; k++) results[k] = compute_at(compute, hoisted, x, in, k);
        UNROLL for (int k = 0; k < UNROLL_VECTORS; k++) store(to + k * LANES, results[k]);
        EACH_INPUT in[i].data += in[i].step;
    }
    for (int k = 0; k < vectors; k++) store(to + k * LANES, compute_at(compute, hoisted, x, in, k));
}

/* Runs one instruction over a tile. It hoists the `hoistable` inputs if all of them are constant over it. */
INLINE void apply(Compute *compute, unsigned hoistable, const Instruction *instruction, const Register *registers,
                  int vectors) {
    Register in[FORMULA_INPUTS];
    ptrdiff_t varies = 0;
    EACH_INPUT in[i] = registers[instruction->from[i]];
    EACH_INPUT varies |= is_set(hoistable, i) ? in[i].step : 0;
    if (varies)
        apply_hoisting(compute, 0, in, registers[instruction->to].data, vectors);
    else
        apply_hoisting(compute, hoistable, in, registers[instruction->to].data, vectors);
}

INLINE vec vector_at(Register r, int k) { return load(r.step ? r.data + k * LANES : r.data); }

/* The registers in `from` of the Adam instruction, in the order of _ADAM in bytecode.py. */
enum {
    ADAM_PARAMETER,
    ADAM_GRADIENT,
    ADAM_MEAN,
    ADAM_SQUARE,
    ADAM_STEP_SIZE,
    ADAM_MEAN_RATE,
    ADAM_SQUARE_RATE,
    ADAM_MAX_SQUARE,
    ADAM_CORRECTION,
    ADAM_EPSILON,
    ADAM_NEW_MEAN,
    ADAM_NEW_SQUARE
};

/* One Adam update, with three results. In a single loop, the square root and the division overlap the wait for four
 * streams of memory. The first four registers must not be constant over the tile, and the next six must be. */
static void adam(const Instruction *instruction, const Register *registers, int vectors) {
#define OPERAND(name) registers[instruction->from[ADAM_##name]].data
    const float *parameter = OPERAND(PARAMETER), *gradient = OPERAND(GRADIENT);
    const float *mean = OPERAND(MEAN), *square = OPERAND(SQUARE);
    const vec step_size = load(OPERAND(STEP_SIZE)), mean_rate = load(OPERAND(MEAN_RATE));
    const vec square_rate = load(OPERAND(SQUARE_RATE)), max_square = load(OPERAND(MAX_SQUARE));
    const vec correction = load(OPERAND(CORRECTION)), epsilon = load(OPERAND(EPSILON));
    float *new_parameter = registers[instruction->to].data;
    float *new_mean = OPERAND(NEW_MEAN), *new_square = OPERAND(NEW_SQUARE);
#undef OPERAND
    for (int i = 0; i < vectors * LANES; i += LANES) {
        const vec p = load(parameter + i), g = load(gradient + i);
        vec m = load(mean + i), v = load(square + i);
        m = mul_add(g - m, mean_rate, m);
        v = mul_add(vec_min(max_square, g * g) - v, square_rate, v);
        store(new_mean + i, m);
        store(new_square + i, v);
        store(new_parameter + i, mul_add(step_size, m / mul_add(vec_sqrt(v), correction, epsilon), p));
    }
}

/* Runs all the instructions over one tile of so many vectors. */
static void interpret(const ElementwiseArgs *args, const Register *registers, int vectors) {
    for (const Instruction *next = args->code; next != args->code + args->instruction_count; next++) {
#define CASE(name, cost, hoistable, result)                                                                            \
    case OPCODE_##name: apply(compute_##name, hoistable, next, registers, vectors); break;
        switch (next->opcode) { INSTRUCTIONS(CASE) default : adam(next, registers, vectors); }
    }
}

/* `rows` runs of `count` values. In a register, each run is padded to `vectors` vectors. */
typedef struct {
    int rows, count, vectors;
} Tile;

INLINE Register constant_register(float *space, vec value) {
    UNROLL for (int k = 0; k < UNROLL_VECTORS; k++) store(space + k * LANES, value);
    return (Register){space, 0};
}

/* The register for an operand's tile. If the tile is contiguous whole vectors, that is the operand's own memory.
 * Otherwise it is `space`, into which a load is copied. */
INLINE Register bind_operand(float *p, int64_t row_stride, int64_t stride, Role role, Tile tile, float *space) {
    if (tile.rows == 1) row_stride = stride * tile.count;
    if (stride && row_stride == tile.count && tile.count == tile.vectors * LANES)
        return (Register){p, UNROLL_VECTORS * LANES};
    if (role == ROLE_LOAD) {
        if (!row_stride && (!stride || tile.count == LANES))
            return constant_register(space, stride ? load(p) : splat(*p));
        float *to = space;
        for (int row = 0; row < tile.rows; row++, p += row_stride)
            for (int i = 0; i < tile.count; i += LANES, to += LANES)
                store(to, stride ? load_upto(p + i, tile.count - i) : splat(*p));
    }
    return (Register){space, UNROLL_VECTORS * LANES};
}

/* Zeroes the lanes that hold no sample; the tile starts at `lane` of a block. */
static void mask_lanes(float *values, int vectors, int lane, const Context *context) {
    for (int first = context->valid_lanes / LANES * LANES; first < context->lanes; first += LANES) {
        const ivec mask = first_lanes(context->valid_lanes - first);
        for (int i = first - lane + (first < lane ? context->lanes : 0); i < vectors * LANES; i += context->lanes)
            store(values + i, zero_unless(mask, load(values + i)));
    }
}

/* The sum of x * factor over vectors `start` to `stop`, with eight accumulators to hide the latency. A factor that is
 * constant over the tile is `hoisted`. */
INLINE vec sum_hoisting(bool hoisted, Register x, Register factor, int start, int stop) {
    vec sums[2 * UNROLL_VECTORS] = {{0}};
    const vec first = load(factor.data);
    const float *a = x.step ? x.data + start * LANES : x.data, *b = hoisted ? factor.data : factor.data + start * LANES;
    int left = stop - start;
    for (; left >= 2 * UNROLL_VECTORS; left -= 2 * UNROLL_VECTORS, a += 2 * x.step, b += 2 * factor.step)
        UNROLL for (int k = 0; k < 2 * UNROLL_VECTORS; k++) sums[k] =
            mul_add(load(a + k / UNROLL_VECTORS * x.step + k % UNROLL_VECTORS * LANES),
                    hoisted ? first : load(b + k * LANES), sums[k]);
    for (int k = 0; k < left; k++)
        sums[0] = mul_add(vector_at(x, stop - left + k), vector_at(factor, stop - left + k), sums[0]);
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

INLINE vec sum_of(Register x, Register factor, int start, int stop) {
    return factor.step ? sum_hoisting(false, x, factor, start, stop) : sum_hoisting(true, x, factor, start, stop);
}

/* The sum of x * factor over vectors `start` to `stop` of a tile that starts at `lane` of a block, without the lanes
 * that hold no sample. Each vector of a cell has sums of its own, which are masked only at the end. */
static float sum_of_samples(Register x, Register factor, int start, int stop, int lane, const Context *context) {
    const int period = context->lanes / LANES;
    const ptrdiff_t x_stride = x.step ? context->lanes : 0, factor_stride = factor.step ? context->lanes : 0;
    vec total = splat(0);
    for (int first = start; first < start + period && first < stop; first++) {
        const float *a = x.data + (x.step ? first * LANES : 0), *b = factor.data + (factor.step ? first * LANES : 0);
        vec sums[UNROLL_VECTORS] = {{0}};
        int k = first;
        for (; k + (UNROLL_VECTORS - 1) * period < stop; k += UNROLL_VECTORS * period)
            UNROLL for (int i = 0; i < UNROLL_VECTORS; i++, a += x_stride, b += factor_stride) sums[i] =
                mul_add(load(a), load(b), sums[i]);
        for (; k < stop; k += period, a += x_stride, b += factor_stride) sums[0] = mul_add(load(a), load(b), sums[0]);
        total += zero_unless(first_lanes(context->valid_lanes - (lane + first * LANES) % context->lanes),
                             (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return sum_lanes(total);
}

/* Accumulates `rows` rows of a tile into the results of its vectors `k` to k + width - 1. The rows start at vector
 * `first` of the registers. Each result is one chain of dependent operations, so several go side by side. */
INLINE void reduce_rows(int width, float *p, int k, int first, int rows, Role role, Tile tile, Register x,
                        Register factor) {
    vec results[UNROLL_VECTORS];
    UNROLL for (int j = 0; j < width; j++) results[j] = load_upto(p + (k + j) * LANES, tile.count - (k + j) * LANES);
    for (int r = 0, i = first + k; r < rows; r++, i += tile.vectors) {
        if (role == ROLE_SUM)
            UNROLL for (int j = 0; j < width; j++) results[j] =
                mul_add(vector_at(x, i + j), vector_at(factor, i + j), results[j]);
        else
            UNROLL for (int j = 0; j < width; j++) results[j] = maximum(results[j], vector_at(x, i + j));
    }
    UNROLL for (int j = 0; j < width; j++) store_upto(p + (k + j) * LANES, results[j], tile.count - (k + j) * LANES);
}

/* Accumulates a tile of x * factor, or the maximum of x, into the results at `p`. A stride of zero marks a loop that is
 * reduced. */
INLINE void reduce(float *p, int64_t row_stride, int64_t stride, Role role, Tile tile, Register x, Register factor) {
    if (!stride && !row_stride && tile.count == tile.vectors * LANES)
        tile = (Tile){1, tile.rows * tile.count, tile.rows * tile.vectors};
    if (stride && !row_stride && tile.count == LANES && role == ROLE_SUM)
        return store(p, load(p) + sum_of(x, factor, 0, tile.rows));
    const int whole = tile.count / LANES;
    for (int row = 0, first = 0; row < tile.rows; row++, first += tile.vectors, p += row_stride) {
        if (stride) { /* the run is kept; rows with the same results accumulate in a register */
            const int rows = row_stride ? 1 : tile.rows;
            int k = 0;
            for (; k + UNROLL_VECTORS <= tile.vectors; k += UNROLL_VECTORS)
                reduce_rows(UNROLL_VECTORS, p, k, first, rows, role, tile, x, factor);
            for (; k < tile.vectors; k++) reduce_rows(1, p, k, first, rows, role, tile, x, factor);
            if (!row_stride) return;
        } else if (role == ROLE_SUM) {
            vec sum = sum_of(x, factor, first, first + whole);
            if (whole < tile.vectors)
                sum += zero_unless(first_lanes(tile.count % LANES),
                                   vector_at(x, first + whole) * vector_at(factor, first + whole));
            *p += sum_lanes(sum);
        } else {
            vec best = splat(*p);
            for (int k = 0; k < tile.vectors; k++)
                best = vec_select(first_lanes(tile.count - k * LANES), maximum(best, vector_at(x, first + k)), best);
            for (int i = 0; i < LANES; i++) *p = best[i] > *p || best[i] != best[i] ? best[i] : *p;
        }
    }
}

/* Sets the results of the reductions to their identity, unless they continue from the previous block. */
INLINE void start_reductions(const ElementwiseArgs *args, float *const *bases, int64_t channels,
                             const Context *context) {
    if (context->round > 0 && args->over_blocks) return;
    for (int i = 0; i < args->operand_count; i++) {
        const Operand *operand = args->operands + i;
        const int64_t extent = args->by_channels ? channels * operand->stride[0] : operand->extent;
        if (operand->role >= ROLE_SUM)
            for (int64_t k = 0; k < extent; k++) bases[i][k] = operand->role == ROLE_SUM ? 0 : -INFINITY;
    }
}

/* Copies a tile that was computed in scratch space to its operand. */
INLINE void write_back(float *to, int64_t row_stride, const float *from, Tile tile) {
    for (int row = 0; row < tile.rows; row++)
        for (int k = 0; k < tile.count; k += LANES, from += LANES)
            store_upto(to + row * row_stride + k, load(from), tile.count - k);
}

/* Runs the instructions at every element of the loop nest, stores the results and accumulates the reductions.
 * An output may share the memory of an input with the same strides, if no later instruction reads that input.
 * Requires: the tile fits the scratch space, as ElementwiseArgs describes. With reductions, there is one shard, or each
 * shard has results of its own. The shards are a multiple of `row_ranges`. */
static void elementwise_kernel(const void *arguments, const Context *context) {
    const ElementwiseArgs *args = arguments;

    /* The scratch space holds the constants, and then a tile for each operand, a spare one, and one for each temporary.
     * The gap after each tile keeps them from falling into the same cache sets. */
    enum { GAP_VECTORS = 2 };
    _Static_assert((ELEMENTWISE_SCRATCH_VECTORS + MAX_REGISTERS * UNROLL_VECTORS) * sizeof(vec) <= SCRATCH_BYTES,
                   "the tiles must fit");
    vec(*const constants)[UNROLL_VECTORS] = context->scratch, *const space = constants[MAX_REGISTERS];
    const int room = ELEMENTWISE_SCRATCH_VECTORS / (args->operand_count + args->temporary_count + 1);
    vec(*tiles)[min_i64(args->tile_vectors + GAP_VECTORS, room)] = (void *)space;
    Register registers[MAX_REGISTERS], *next = registers + args->operand_count;
    for (int i = 0; i < args->constant_count; i++)
        *next++ = constant_register((float *)constants[i + 1], splat(args->constants[i]));
    for (int i = 0; i < args->temporary_count; i++)
        *next++ = (Register){(float *)tiles[args->operand_count + 1 + i], UNROLL_VECTORS * LANES};
    const Register one = constant_register((float *)constants[0], splat(1));

    /* In `size`, the last two loops count tiles. Short runs share a tile. A long run is cut into tiles of whole
     * vectors, and one more for the values that are left over. */
    const int rank = args->nest.rank, outer = rank - 2;
    int64_t size[MAX_DIMS], position[MAX_DIMS], tile_count = 1;
    memcpy(size, args->nest.size, sizeof size);
    const Range channels =
        args->by_channels ? shard_range(size[0], context->shard, context->shards) : (Range){0, size[0]};
    size[0] = channels.stop - channels.start;
    const int64_t rows = size[outer], run = size[outer + 1];
    const int part = args->by_channels ? 0 : context->shard;
    const int shards_per_range = args->by_channels ? 1 : context->shards / args->row_ranges;
    const Range run_range = range_of_words(run, LANES, part / shards_per_range, args->row_ranges);
    const int64_t count = run_range.stop - run_range.start, whole = count / LANES * LANES;
    const bool short_runs = args->tile_rows > 0;
    const int tile_rows = short_runs ? args->tile_rows : 1, tile_words = args->tile_vectors * LANES;
    size[outer] = ceil_div(rows, tile_rows);
    size[outer + 1] = short_runs ? 1 : ceil_div(whole, tile_words) + (whole < count);
    for (int d = 0; d < rank; d++) tile_count *= size[d];

    float *bases[MAX_OPERANDS], *addresses[MAX_OPERANDS];
    for (int i = 0; i < args->operand_count; i++)
        bases[i] = address_of(&args->operands[i].ref, context) + channels.start * args->operands[i].stride[0];
    start_reductions(args, bases, channels.stop - channels.start, context);

    const bool partial_block = args->batched && context->valid_lanes < context->lanes;
    const Range shard = shard_range(tile_count, part % shards_per_range, shards_per_range);
    unravel_index(position, size, rank, shard.start);
    for (int64_t number = shard.start; number < shard.stop; number++, next_index(position, size, rank)) {
        const int64_t row = position[outer] * tile_rows, start = min_i64(position[outer + 1] * tile_words, whole);
        const int64_t column = run_range.start + start;
        Tile tile = {(int)min_i64(tile_rows, rows - row), 0, 0};
        tile.count = (int)(short_runs ? count : start < whole ? min_i64(tile_words, whole - start) : count - whole);
        tile.vectors = (int)ceil_div(tile.count, LANES);
        const int vectors = tile.rows * tile.vectors, lane = partial_block ? (int)(column % context->lanes) : 0;
        for (int i = 0; i < args->operand_count; i++) {
            const Operand *operand = args->operands + i;
            const int64_t *stride = operand->stride + outer;
            addresses[i] =
                bases[i] + offset_of(position, operand->stride, outer) + row * stride[0] + column * stride[1];
            if (operand->role < ROLE_SUM)
                registers[i] = bind_operand(addresses[i], stride[0], stride[1], operand->role, tile, (float *)tiles[i]);
        }
        interpret(args, registers, vectors);
        for (int i = 0; i < args->operand_count; i++) {
            const Operand *operand = args->operands + i;
            const int64_t *stride = operand->stride + outer;
            if (operand->role == ROLE_STORE) {
                if (partial_block) mask_lanes(registers[i].data, vectors, lane, context);
                if (registers[i].data != addresses[i]) write_back(addresses[i], stride[0], registers[i].data, tile);
            } else if (operand->role != ROLE_LOAD) {
                Register x = registers[operand->source],
                         factor = operand->factor < 0 ? one : registers[operand->factor];
                if (partial_block && operand->role == ROLE_SUM && !stride[1]) {
                    const int per_sum = stride[0] ? tile.vectors : vectors;
                    for (int first = 0; first < vectors; first += per_sum, addresses[i] += stride[0])
                        *addresses[i] += sum_of_samples(x, factor, first, first + per_sum, lane, context);
                    continue;
                }
                if (partial_block) { /* lanes without a sample must not reach the sum */
                    float *spare = (float *)tiles[args->operand_count];
                    for (int k = 0; k < vectors; k++) store(spare + k * LANES, vector_at(x, k) * vector_at(factor, k));
                    mask_lanes(spare, vectors, lane, context);
                    x = (Register){spare, UNROLL_VECTORS * LANES};
                    factor = one;
                }
                reduce(addresses[i], stride[0], stride[1], operand->role, tile, x, factor);
            }
        }
    }
}
