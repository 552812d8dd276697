/* Pointwise expressions and reductions, interpreted a tile at a time so that dispatch costs little. */
#pragma once

#include "simd/functions.h"

/* X(name, the inputs that are usually the same all over a tile, result from the inputs A..F). Those after `broadcast`
 * are common chains; bytecode.py has their patterns, which must show each mul_add here as a "fused" product. */
#define INSTRUCTIONS(X)                                                                                                \
    X(add, HOLD_B, A + B)                                                                                              \
    X(subtract, HOLD_B, A - B)                                                                                         \
    X(multiply, HOLD_B, (A) * B)                                                                                       \
    X(divide, 0, A / B)                                                                                                \
    X(maximum, 0, larger(A, B))                                                                                        \
    X(minimum, 0, smaller(A, B))                                                                                       \
    X(greater, 0, keep(A > B, splat(1)))                                                                               \
    X(equal, 0, keep(A == B, splat(1)))                                                                                \
    X(where, 0, choose(A > 0, B, C))                                                                                   \
    X(abs, 0, magnitude(A))                                                                                            \
    X(floor, 0, round_down(A))                                                                                         \
    X(sqrt, 0, root(A))                                                                                                \
    X(exp, 0, exponential(A))                                                                                          \
    X(log, 0, logarithm(A))                                                                                            \
    X(log1p, 0, logarithm1p(A))                                                                                        \
    X(tanh, 0, hyperbolic_tangent(A))                                                                                  \
    X(sigmoid, 0, 1 / (1 + exponential(-A)))                                                                           \
    X(broadcast, 0, A)                                                                                                 \
    X(mul_add, HOLD_B, mul_add(A, B, C))                                                                               \
    X(relu, 0, at_least(splat(0), A))                                                                                  \
    X(gate, 0, keep(A > 0, B))                                                                                         \
    X(normalize, HOLD_B | HOLD_C | HOLD_D, mul_add(A - B, C, D))                                                       \
    X(normalize_relu, HOLD_B | HOLD_C | HOLD_D, at_least(splat(0), mul_add(A - B, C, D)))                              \
    X(normalize_slope, HOLD_B | HOLD_C | HOLD_D | HOLD_F, mul_add(E, F, mul_add(A - B, C, D)))                         \
    X(tanh_slope, 0, (A) * (1 - (B) * B))                                                                              \
    X(mix, HOLD_B | HOLD_D, mul_add(A, B, (C) * D))                                                                    \
    X(over_root, HOLD_C | HOLD_D, A / mul_add(root(B), C, D))

#define CODE(name, usual, result) CODE_##name,
#define NAME(name, usual, result) #name " "
enum { INSTRUCTIONS(CODE) CODE_adam };

enum { BURST = 4, INPUTS = 6 };
enum { HOLD_B = 2, HOLD_C = 4, HOLD_D = 8, HOLD_F = 32 };

/* A tile's values. A vector that repeats all over the tile is there BURST times, with a step of zero. */
typedef struct {
    float *at;
    ptrdiff_t step;
} Register;

#define A x[0]
#define B x[1]
#define C x[2]
#define D x[3]
#define E x[4]
#define F x[5]
#define DEFINE_INSTRUCTION(name, usual, result)                                                                        \
    INLINE vec compute_##name(const vec *x) { return result; }
INSTRUCTIONS(DEFINE_INSTRUCTION)
#undef A
#undef B
#undef C
#undef D
#undef E
#undef F

typedef vec Compute(const vec *);

#define EACH_INPUT UNROLL for (int i = 0; i < INPUTS; i++)

INLINE vec compute_at(Compute *compute, unsigned held, vec *x, const Register *in, int k) {
    EACH_INPUT if (!(held >> i & 1)) x[i] = load(in[i].at + k * LANES);
    return compute(x);
}

/* The inputs in the mask `held` are loaded once. */
INLINE void apply_holding(Compute *compute, unsigned held, Register *in, float *to, int vectors) {
    vec x[INPUTS];
    EACH_INPUT if (held >> i & 1) x[i] = load(in[i].at);
    for (; vectors >= BURST; vectors -= BURST, to += BURST * LANES) {
        vec results[BURST];
        UNROLL for (int k = 0; k < BURST; k++) results[k] = compute_at(compute, held, x, in, k);
        UNROLL for (int k = 0; k < BURST; k++) store(to + k * LANES, results[k]);
        EACH_INPUT in[i].at += in[i].step;
    }
    for (int k = 0; k < vectors; k++) store(to + k * LANES, compute_at(compute, held, x, in, k));
}

INLINE void apply(Compute *compute, unsigned usual, const Instruction *instruction, const Register *registers,
                  int vectors) {
    Register in[INPUTS];
    ptrdiff_t moves = 0;
    EACH_INPUT in[i] = registers[instruction->from[i]], moves |= usual >> i & 1 ? in[i].step : 0;
    if (moves)
        apply_holding(compute, 0, in, registers[instruction->to].at, vectors);
    else
        apply_holding(compute, usual, in, registers[instruction->to].at, vectors);
}

INLINE vec fetch(Register r, int k) { return load(r.step ? r.at + k * LANES : r.at); }

/* Adam has three results. In one loop, its root and quotient hide the wait for four streams of memory. */
static void adam(const Instruction *instruction, const Register *registers, int vectors) {
    const uint8_t *from = instruction->from;
    const float *parameter = registers[from[0]].at, *gradient = registers[from[1]].at;
    const float *mean = registers[from[2]].at, *square = registers[from[3]].at;
    vec numbers[6];
    UNROLL for (int i = 0; i < 6; i++) numbers[i] = load(registers[from[4 + i]].at);
    const vec rate = numbers[0], mean_rate = numbers[1], square_rate = numbers[2];
    const vec largest = numbers[3], correction = numbers[4], eps = numbers[5];
    float *new_parameter = registers[instruction->to].at;
    float *new_mean = registers[from[10]].at, *new_square = registers[from[11]].at;
    for (int i = 0; i < vectors * LANES; i += LANES) {
        const vec p = load(parameter + i), g = load(gradient + i);
        vec m = load(mean + i), v = load(square + i);
        m = mul_add(g - m, mean_rate, m);
        v = mul_add(at_most(largest, g * g) - v, square_rate, v);
        store(new_mean + i, m), store(new_square + i, v);
        store(new_parameter + i, mul_add(rate, m / mul_add(root(v), correction, eps), p));
    }
}

static void interpret(const Map *m, const Register *registers, int vectors) {
    for (const Instruction *next = m->code; next != m->code + m->length; next++) {
#define CASE(name, usual, result)                                                                                      \
    case CODE_##name: apply(compute_##name, usual, next, registers, vectors); break;
        switch (next->code) { INSTRUCTIONS(CASE) default : adam(next, registers, vectors); }
    }
}

/* `rows` runs of `count` values, each run padded to `vectors` in a register. */
typedef struct {
    int rows, count, vectors;
} Tile;

INLINE Register uniform(float *space, vec value) {
    UNROLL for (int k = 0; k < BURST; k++) store(space + k * LANES, value);
    return (Register){space, 0};
}

/* An operand's tile: where it lies, if it is one piece of whole vectors, or else in `space`. */
INLINE Register bind(float *p, int64_t row_stride, int64_t stride, Role role, Tile t, float *space) {
    if (t.rows == 1) row_stride = stride * t.count;
    if (stride && row_stride == t.count && t.count == t.vectors * LANES) return (Register){p, BURST * LANES};
    if (role == ROLE_LOAD) {
        if (!row_stride && (!stride || t.count == LANES)) return uniform(space, stride ? load(p) : splat(*p));
        float *to = space;
        for (int row = 0; row < t.rows; row++, p += row_stride)
            for (int i = 0; i < t.count; i += LANES, to += LANES)
                store(to, stride ? load_upto(p + i, t.count - i) : splat(*p));
    }
    return (Register){space, BURST * LANES};
}

/* Zeroes the lanes that hold no sample; the tile starts at `lane` of a block. */
static void mask_lanes(float *values, int vectors, int lane, const Context *at) {
    for (int first = at->valid / LANES * LANES; first < at->lanes; first += LANES) {
        const ivec mask = first_lanes(at->valid - first);
        for (int i = first - lane + (first < lane ? at->lanes : 0); i < vectors * LANES; i += at->lanes)
            store(values + i, keep(mask, load(values + i)));
    }
}

/* In two bursts, as fewer sums would wait for each other. */
INLINE vec sum_holding(bool held, Register x, Register factor, int start, int stop) {
    vec sums[2 * BURST] = {{0}};
    const vec first = load(factor.at);
    const float *a = x.step ? x.at + start * LANES : x.at, *b = held ? factor.at : factor.at + start * LANES;
    int left = stop - start;
    for (; left >= 2 * BURST; left -= 2 * BURST, a += 2 * x.step, b += 2 * factor.step)
        UNROLL for (int k = 0; k < 2 * BURST; k++) sums[k] =
            mul_add(load(a + k / BURST * x.step + k % BURST * LANES), held ? first : load(b + k * LANES), sums[k]);
    for (int k = 0; k < left; k++)
        sums[0] = mul_add(fetch(x, stop - left + k), fetch(factor, stop - left + k), sums[0]);
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

INLINE vec sum_of(Register x, Register factor, int start, int stop) {
    return factor.step ? sum_holding(false, x, factor, start, stop) : sum_holding(true, x, factor, start, stop);
}

INLINE void reduce(float *p, int64_t row_stride, int64_t stride, Role role, Tile t, Register x, Register factor) {
    if (!stride && !row_stride && t.count == t.vectors * LANES) t = (Tile){1, t.rows * t.count, t.rows * t.vectors};
    if (stride && !row_stride && t.count == LANES && role == ROLE_SUM)
        return store(p, load(p) + sum_of(x, factor, 0, t.rows));
    const int whole = t.count / LANES;
    for (int row = 0, first = 0; row < t.rows; row++, first += t.vectors, p += row_stride) {
        if (stride) { /* rows that share their results are gathered in a register first */
            const int rows = row_stride ? 1 : t.rows;
            for (int k = 0; k < t.vectors; k++) {
                vec result = load_upto(p + k * LANES, t.count - k * LANES);
                for (int r = 0, i = first + k; r < rows; r++, i += t.vectors)
                    result =
                        role == ROLE_SUM ? mul_add(fetch(x, i), fetch(factor, i), result) : larger(result, fetch(x, i));
                store_upto(p + k * LANES, result, t.count - k * LANES);
            }
            if (!row_stride) return;
        } else if (role == ROLE_SUM) {
            vec sum = sum_of(x, factor, first, first + whole);
            if (whole < t.vectors)
                sum += keep(first_lanes(t.count % LANES), fetch(x, first + whole) * fetch(factor, first + whole));
            *p += total(sum);
        } else {
            vec best = splat(*p);
            for (int k = 0; k < t.vectors; k++)
                best = choose(first_lanes(t.count - k * LANES), larger(best, fetch(x, first + k)), best);
            for (int i = 0; i < LANES; i++) *p = best[i] > *p || best[i] != best[i] ? best[i] : *p;
        }
    }
}

static void map(const void *arguments, const Context *at) {
    const Map *m = arguments;
    _Static_assert((MAP_SPACE + MAX_REGISTERS * BURST) * sizeof(vec) <= SCRATCH_BYTES, "the tiles must fit");
    vec(*const numbers)[BURST] = at->scratch, *const space = numbers[MAX_REGISTERS];
    const int room = MAP_SPACE / (m->operand_count + m->temporary_count + 1);
    vec(*tiles)[least(m->tile_vectors + 2, room)] = (void *)space; /* the gap keeps tiles from aliasing in the cache */
    Register registers[MAX_REGISTERS], *next = registers + m->operand_count;
    for (int i = 0; i < m->constant_count; i++) *next++ = uniform((float *)numbers[i + 1], splat(m->constants[i]));
    for (int i = 0; i < m->temporary_count; i++)
        *next++ = (Register){(float *)tiles[m->operand_count + 1 + i], BURST * LANES};
    const Register one = uniform((float *)numbers[0], splat(1));

    /* The last two loops count tiles. Short runs share a tile; long ones end in a tile for the values left over. */
    const int rank = m->nest.rank, outer = rank - 2;
    const int64_t rows = m->nest.size[outer], run = m->nest.size[outer + 1];
    const Range region = m->by_region ? share_words(run, LANES, at) : (Range){0, run};
    const int64_t count = region.stop - region.start, whole = count / LANES * LANES;
    const bool short_runs = m->tile_rows > 0;
    const int tile_rows = short_runs ? m->tile_rows : 1, longest = m->tile_vectors * LANES;
    int64_t size[MAX_DIMS], position[MAX_DIMS], units = 1;
    memcpy(size, m->nest.size, sizeof size);
    size[outer] = ceil_div(rows, tile_rows);
    size[outer + 1] = short_runs ? 1 : ceil_div(whole, longest) + (whole < count);
    for (int d = 0; d < rank; d++) units *= size[d];

    float *bases[MAX_OPERANDS], *places[MAX_OPERANDS];
    for (int i = 0; i < m->operand_count; i++) {
        const Operand *o = m->operands + i;
        bases[i] = locate(&o->ref, at);
        if (o->role >= ROLE_SUM && (!at->round || !m->over_blocks))
            for (int64_t k = 0; k < o->extent; k++) bases[i][k] = o->role == ROLE_SUM ? 0 : -INFINITY;
    }

    const bool masks = m->batched && at->valid < at->lanes;
    const Range mine = m->by_region ? (Range){0, units} : share(units, at->part, at->parts);
    seek(position, size, rank, mine.start);
    for (int64_t unit = mine.start; unit < mine.stop; unit++, advance(position, size, rank)) {
        const int64_t row = position[outer] * tile_rows, start = least(position[outer + 1] * longest, whole);
        Tile t = {(int)least(tile_rows, rows - row), 0, 0};
        t.count = (int)(short_runs ? count : start < whole ? least(longest, whole - start) : count - whole);
        t.vectors = (int)ceil_div(t.count, LANES);
        const int vectors = t.rows * t.vectors, lane = masks ? (int)((region.start + start) % at->lanes) : 0;
        for (int i = 0; i < m->operand_count; i++) {
            const Operand *o = m->operands + i;
            const int64_t *stride = o->stride + outer;
            places[i] =
                bases[i] + offset_of(position, o->stride, outer) + row * stride[0] + (region.start + start) * stride[1];
            if (o->role < ROLE_SUM) registers[i] = bind(places[i], stride[0], stride[1], o->role, t, (float *)tiles[i]);
        }
        interpret(m, registers, vectors);
        for (int i = 0; i < m->operand_count; i++) {
            const Operand *o = m->operands + i;
            const int64_t *stride = o->stride + outer;
            if (o->role == ROLE_STORE) {
                const float *from = registers[i].at;
                if (masks) mask_lanes(registers[i].at, vectors, lane, at);
                for (int r = 0; r < t.rows && from != places[i]; r++)
                    for (int k = 0; k < t.count; k += LANES, from += LANES)
                        store_upto(places[i] + r * stride[0] + k, load(from), t.count - k);
            } else if (o->role != ROLE_LOAD) {
                Register x = registers[o->source], factor = o->factor < 0 ? one : registers[o->factor];
                if (masks) {
                    float *spare = (float *)tiles[m->operand_count];
                    for (int k = 0; k < vectors; k++) store(spare + k * LANES, fetch(x, k) * fetch(factor, k));
                    mask_lanes(spare, vectors, lane, at);
                    x = (Register){spare, BURST * LANES}, factor = one;
                }
                reduce(places[i], stride[0], stride[1], o->role, t, x, factor);
            }
        }
    }
}
