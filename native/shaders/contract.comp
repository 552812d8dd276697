// Every dense, convolution and deconvolution kernel and every weight gradient; contraction.py maps them to
//
//     out[group, n, m] = sum over k of image[group, m0, k0, y, x] * factors[group, n, k]
//     y = m1 * Y_PER_M + k1 * Y_PER_K - Y_OFFSET, and x likewise from m2 and k2,
//
// where m and k have three axes each and the image is zero outside HEIGHT x WIDTH. A deconvolution is one such sum for
// each phase of its stride, over the taps that reach that phase.
//
// A thread keeps a box of m times a few n in registers, and takes a box of k at a time: it loads the patch of the
// image that the two boxes span, each cell once. Lanes that share outputs add up in shared memory, in a fixed order.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "expression.glsl"

SETTING(bool, INTEGER);
SETTING(int, GROUPS);
SETTING(int, N);
SETTING(int, M0);
SETTING(int, M1);
SETTING(int, M2);
SETTING(int, K0);
SETTING(int, K1);
SETTING(int, K2);

SETTING(int, IMAGE_PER_GROUP);
SETTING(int, IMAGE_PER_M0);
SETTING(int, IMAGE_PER_K0);
SETTING(int, HEIGHT);
SETTING(int, WIDTH);
SETTING(int, Y_PER_M);
SETTING(int, X_PER_M);
SETTING(int, Y_PER_K);
SETTING(int, X_PER_K);
SETTING(int, Y_OFFSET);
SETTING(int, X_OFFSET);
SETTING(bool, Y_CHECKED); // whether a patch can leave the image
SETTING(bool, X_CHECKED);

SETTING(int, FACTORS); // their slot
SETTING(int, FACTOR_PER_GROUP);
SETTING(int, FACTOR_PER_N);
SETTING(int, FACTOR_PER_K0);
SETTING(int, FACTOR_PER_TAP);
SETTING(int, Y_TAPS); // the factors of one n and k0 are Y_TAPS x X_TAPS
SETTING(int, X_TAPS);

SETTING(int, OUT_PER_GROUP);
SETTING(int, OUT_PER_N);
SETTING(int, OUT_PER_M0);
SETTING(int, OUT_PER_SPLIT);
SETTING(int, OUT_HEIGHT);
SETTING(int, OUT_WIDTH);

SETTING(bool, TRANSPOSED); // a deconvolution; otherwise the next six are 1
SETTING(int, Y_STRIDE);
SETTING(int, X_STRIDE);
SETTING(int, Y_DILATION);
SETTING(int, X_DILATION);
SETTING(int, Y_TAP_STEP); // between the taps of one phase
SETTING(int, X_TAP_STEP);
SETTING(bool, Y_TAPS_CHECKED); // whether some phases have fewer taps than others
SETTING(bool, X_TAPS_CHECKED);

SETTING(int, TILE_N);
SETTING(int, TILE_0); // the box of m
SETTING(int, TILE_1);
SETTING(int, TILE_2);
SETTING(int, STEP_0); // the box of k; STEP_1 divides K1 and STEP_2 divides K2
SETTING(int, STEP_1);
SETTING(int, STEP_2);
SETTING(int, LANES_M);
SETTING(int, LANES_N);
SETTING(int, LANES_K);
SETTING(bool, K_FIRST); // whether neighbouring threads differ in k rather than in m
SETTING(int, SPLITS);   // the workgroups that share outputs, each leaving a partial sum
SETTING(int, ROUNDS);
SETTING(int, IMAGE_WORDS);    // 4 if the patch is loaded as aligned quads, else 1
SETTING(int, SKEW);           // how far the patch then starts past a quad's start
SETTING(bool, QUADS_ALONG_K); // of the factors
SETTING(bool, QUADS_ALONG_N);
SETTING(int, OUT_WORDS);

#define PARTS(whole, part) (((whole) + (part) - 1) / (part))
const int TILES_0 = PARTS(M0, TILE_0), TILES_1 = PARTS(M1, TILE_1), TILES_2 = PARTS(M2, TILE_2);
const int STEPS_0 = PARTS(K0, STEP_0), STEPS_1 = K1 / STEP_1, STEPS_2 = K2 / STEP_2;
const int Y_PHASES = Y_STRIDE < OUT_HEIGHT ? Y_STRIDE : OUT_HEIGHT,
          X_PHASES = X_STRIDE < OUT_WIDTH ? X_STRIDE : OUT_WIDTH;
const int TILES_M = TILES_0 * TILES_1 * TILES_2, TILES_N = GROUPS * PARTS(N, TILE_N) * Y_PHASES * X_PHASES;
const int BLOCKS_M = PARTS(TILES_M, LANES_M), BLOCKS_N = PARTS(TILES_N, LANES_N);
const int STEPS = STEPS_0 * STEPS_1 * STEPS_2, STEP = STEP_0 * STEP_1 * STEP_2;
const int TILE_M = TILE_0 * TILE_1 * TILE_2, TILE = TILE_M * TILE_N;
const int PATCH_HEIGHT = (TILE_1 - 1) * Y_PER_M + (STEP_1 - 1) * Y_PER_K + 1;
const int PATCH_LOADS = PARTS(SKEW + (TILE_2 - 1) * X_PER_M + (STEP_2 - 1) * X_PER_K + 1, IMAGE_WORDS);
const int PATCH_WIDTH = PATCH_LOADS * IMAGE_WORDS;
const int TEAMS = LANES_M * LANES_N, BLOCK = TILE * TEAMS; // a team's lanes share a tile; BLOCK is all outputs

// Shared memory has a row for each output of a tile, in which a thread's place follows its number. The padding gives
// neighbouring threads different banks, also when they read in the order of the output.
const int PER_TEAM = K_FIRST ? LANES_K + 1 : 1, PER_LANE = K_FIRST ? 1 : TEAMS, SPAN = THREADS + (K_FIRST ? TEAMS : 0);
const int NEIGHBOURS = LANES_M * TILE_2 < 32 * OUT_WORDS ? LANES_M : 32 * OUT_WORDS / TILE_2;
const int PITCH = SPAN + (PER_TEAM * NEIGHBOURS - SPAN & 31);
shared uint sums[LANES_K > 1 ? TILE * PITCH : 1];

struct Tile {
    ivec3 m; // its first; m.x is m0
    int n, group;
    ivec2 phase; // (y, x)
};

ivec3 unflattened(int i, int size_1, int size_2) {
    return ivec3(quotient(i, size_1 * size_2), remainder(quotient(i, size_2), size_1), remainder(i, size_2));
}

Tile tile_at(int index_m, int index_n) {
    ivec3 n = unflattened(index_n, Y_PHASES, X_PHASES);
    const int tiles = PARTS(N, TILE_N);
    ivec3 m = unflattened(index_m, TILES_1, TILES_2);
    m = ivec3(TILES_0 > 1 ? m.x * TILE_0 : 0, m.y * TILE_1, m.z * TILE_2);
    return Tile(m, remainder(n.x, tiles) * TILE_N, GROUPS > 1 ? quotient(n.x, tiles) : 0, n.yz);
}

// Along one axis: (the image cell, the tap) for m = k = 0. A deconvolution takes its taps from last to first.
ivec2 origin(int phase, int offset, int stride, int dilation, int tap_step, int taps, int count) {
    if (!TRANSPOSED) return ivec2(-offset, 0);
    int tap = remainder(phase + offset, stride);
    if (dilation > 1 && stride > 1) {
        int wanted = tap;
        tap = taps; // none, unless one is found
        for (int t = 0; t < min(tap_step, taps); t++)
            if (remainder(t * dilation, stride) == wanted) tap = t;
    }
    tap += (count - 1) * tap_step;
    return ivec2((phase + offset - tap * dilation) / stride, tap);
}

uint multiply_add(uint a, uint b, uint sum) {
    if (INTEGER) return a * b + sum;
    return floatBitsToUint(fma(uintBitsToFloat(a), uintBitsToFloat(b), uintBitsToFloat(sum)));
}

uint plus(uint a, uint b) { return INTEGER ? a + b : floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b)); }

uint tile_sums[TILE];

void add_step(Tile tile, ivec2 y_origin, ivec2 x_origin, ivec3 k) {
    const int y_tap_step = TRANSPOSED ? -Y_TAP_STEP : 1, x_tap_step = TRANSPOSED ? -X_TAP_STEP : 1;
    int y_tap = y_origin.y + k.y * y_tap_step, x_tap = x_origin.y + k.z * x_tap_step;
    int first_factor = tile.group * FACTOR_PER_GROUP + k.x * FACTOR_PER_K0 + (y_tap * X_TAPS + x_tap) * FACTOR_PER_TAP;
    uint factors[TILE_N * STEP];
    bool counts[STEP];
    [[unroll]] for (int i = 0; i < TILE_N * STEP; i++) {
        int n = i / STEP;
        ivec3 s = unflattened(i % STEP, STEP_1, STEP_2);
        bool valid = (K0 % STEP_0 == 0 || k.x + s.x < K0) && (!Y_TAPS_CHECKED || y_tap + s.y * y_tap_step < Y_TAPS) &&
                     (!X_TAPS_CHECKED || x_tap + s.z * x_tap_step < X_TAPS);
        counts[i % STEP] = valid;
        valid = valid && (N % TILE_N == 0 || tile.n + n < N);
        int index = first_factor + tile.n * FACTOR_PER_N;
        int offset =
            n * FACTOR_PER_N + s.x * FACTOR_PER_K0 + (s.y * y_tap_step * X_TAPS + s.z * x_tap_step) * FACTOR_PER_TAP;
        if (!QUADS_ALONG_K && !QUADS_ALONG_N) {
            factors[i] = valid ? load(FACTORS, index + offset) : 0u;
        } else if ((QUADS_ALONG_K ? i : n) % 4 == 0) {
            uvec4 quad = valid ? load_quad(FACTORS, (index >> 2) + (offset >> 2)) : uvec4(0u);
            [[unroll]] for (int j = 0; j < 4; j++)
                factors[(i + j * (QUADS_ALONG_K ? 1 : STEP)) % (TILE_N * STEP)] = quad[j];
        }
    }

    int y = tile.m.y * Y_PER_M + k.y * Y_PER_K + y_origin.x, x = tile.m.z * X_PER_M + k.z * X_PER_K + x_origin.x - SKEW;
    int corner = tile.group * IMAGE_PER_GROUP + tile.m.x * IMAGE_PER_M0 + k.x * IMAGE_PER_K0 + y * WIDTH + x;
    [[unroll]] for (int plane = 0; plane < STEP_0 * TILE_0; plane++) {
        int s0 = plane / TILE_0, t0 = plane % TILE_0;
        bool in_image = (K0 % STEP_0 == 0 || k.x + s0 < K0) && (M0 % TILE_0 == 0 || tile.m.x + t0 < M0);
        uint cells[PATCH_HEIGHT * PATCH_WIDTH]; // the compiler drops those that no tap meets
        [[unroll]] for (int i = 0; i < PATCH_HEIGHT * PATCH_LOADS; i++) {
            int dy = i / PATCH_LOADS, dx = i % PATCH_LOADS * IMAGE_WORDS;
            bool valid =
                in_image && (!Y_CHECKED || uint(y + dy) < uint(HEIGHT)) && (!X_CHECKED || uint(x + dx) < uint(WIDTH));
            int offset = t0 * IMAGE_PER_M0 + s0 * IMAGE_PER_K0 + dy * WIDTH + dx;
            if (IMAGE_WORDS == 1) {
                cells[i] = valid ? load(0, corner + offset) : 0u;
            } else {
                uvec4 quad = valid ? load_quad(0, (corner >> 2) + (offset >> 2)) : uvec4(0u);
                [[unroll]] for (int j = 0; j < IMAGE_WORDS; j++)
                    cells[i * IMAGE_WORDS + j] = quad[j];
            }
        }
        [[unroll]] for (int i = 0; i < STEP_1 * STEP_2; i++) {
            int s = s0 * STEP_1 * STEP_2 + i;
            [[unroll]] for (int t = 0; t < TILE_1 * TILE_2; t++) {
                int dy = t / TILE_2 * Y_PER_M + i / STEP_2 * Y_PER_K, dx = t % TILE_2 * X_PER_M + i % STEP_2 * X_PER_K;
                uint cell = cells[dy * PATCH_WIDTH + SKEW + dx];
                if ((Y_TAPS_CHECKED || X_TAPS_CHECKED) && !counts[s]) cell = 0u; // it may be infinite
                [[unroll]] for (int n = 0; n < TILE_N; n++) {
                    int place = n * TILE_M + t0 * TILE_1 * TILE_2 + t;
                    tile_sums[place] = multiply_add(cell, factors[n * STEP + s], tile_sums[place]);
                }
            }
        }
    }
}

// Gives output i of a tile, or the quad from there on, to the epilogue.
void put(int split, int index_m, int index_n, int i, uvec4 sum) {
    Tile tile = tile_at(index_m, index_n);
    ivec3 t = unflattened(remainder(i, TILE_M), TILE_1, TILE_2), m = tile.m + t;
    int n = tile.n + quotient(i, TILE_M), y = m.y * Y_STRIDE + tile.phase.x, x = m.z * X_STRIDE + tile.phase.y;
    live = live && (TILES_M % LANES_M == 0 || index_m < TILES_M) && (TILES_N % LANES_N == 0 || index_n < TILES_N) &&
           (N % TILE_N == 0 || n < N) && (M0 % TILE_0 == 0 || m.x < M0) &&
           (TILES_1 * TILE_1 * Y_STRIDE == OUT_HEIGHT || y < OUT_HEIGHT) &&
           (TILES_2 * TILE_2 * X_STRIDE == OUT_WIDTH || x < OUT_WIDTH);
    int index = split * OUT_PER_SPLIT + tile.group * OUT_PER_GROUP + n * OUT_PER_N + m.x * OUT_PER_M0;
    finish(live ? index + y * OUT_WIDTH + x : 0, INTEGER ? vec4(ivec4(sum)) : uintBitsToFloat(sum));
}

int place_of(int team, int i) {
    return (remainder(i, OUT_WORDS) * (TILE / OUT_WORDS) + quotient(i, OUT_WORDS)) * PITCH + team * PER_TEAM;
}

// The team of a workgroup's output, and its number in that team's tile. Outputs count as they lie in memory.
ivec2 owner_of(int output_) {
    ivec3 across = unflattened(output_, LANES_M, TILE_2);
    int row = across.x * TILE_2;
    return ivec2(quotient(row, TILE) * LANES_M + across.y, remainder(row, TILE) + across.z);
}

uint sum_of(int place, int lanes, int apart) {
    uint sum = sums[place];
    [[unroll]] for (int i = 1; i < lanes; i++)
        sum = plus(sum, sums[place + i * apart * PER_LANE]);
    return sum;
}

void put_together(ivec3 block, ivec3 lane) {
    [[unroll]] for (int i = 0; i < TILE; i++)
        sums[place_of(lane.y * LANES_M + lane.z, i) + lane.x * PER_LANE] = tile_sums[i];
    barrier();

    // With far more threads than outputs, each thread first adds up a part of the lanes.
    const int CHUNK = TILE <= 8 ? 8 : TILE <= 16 ? 16 : 32, CHUNKS = LANES_K >= 4 * CHUNK ? LANES_K / CHUNK : 1;
    if (CHUNKS > 1) {
        [[unroll]] for (int round = 0; round < PARTS(BLOCK * CHUNKS, THREADS); round++) {
            int i = round * THREADS + thread();
            ivec2 owner = owner_of(remainder(i, BLOCK));
            int place = place_of(owner.x, owner.y) + quotient(i, BLOCK) * CHUNK * PER_LANE;
            if (i < BLOCK * CHUNKS) sums[place] = sum_of(place, CHUNK, 1);
        }
        barrier();
    }

    const int JOBS = BLOCK / OUT_WORDS, TURNS = PARTS(JOBS, THREADS), UNROLL = TURNS % 4 == 0 ? 4 : 2 - TURNS % 2;
    if (thread() >= JOBS) return;
    [[dont_unroll]] for (int turn = 0; turn < TURNS; turn += UNROLL) {
        [[unroll]] for (int i = 0; i < UNROLL; i++) {
            int job = (turn + i) * THREADS + thread();
            live = TURNS == 1 || JOBS % THREADS == 0 || job < JOBS;
            ivec2 owner = owner_of((live ? job : 0) * OUT_WORDS);
            uvec4 sum;
            [[unroll]] for (int j = 0; j < 4; j++) {
                int place = place_of(owner.x, owner.y) + j * (TILE / OUT_WORDS) * PITCH;
                sum[j] = j >= OUT_WORDS ? sum.x : sum_of(place, CHUNKS > 1 ? CHUNKS : LANES_K, CHUNKS > 1 ? CHUNK : 1);
            }
            int index_m = block.y * LANES_M + remainder(owner.x, LANES_M);
            put(block.x, index_m, block.z * LANES_N + quotient(owner.x, LANES_M), owner.y, sum);
        }
    }
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    ivec3 block = unflattened(workgroup(), BLOCKS_M, BLOCKS_N); // (split, m, n)
    if (SPLITS == 1) block.x = 0;
    ivec3 lane =
        K_FIRST ? unflattened(thread(), LANES_M, LANES_K).zxy : unflattened(thread(), LANES_N, LANES_M); // (k, n, m)
    Tile tile = tile_at(min(block.y * LANES_M + lane.z, TILES_M - 1), min(block.z * LANES_N + lane.y, TILES_N - 1));
    ivec2 y_origin = origin(tile.phase.x, Y_OFFSET, Y_STRIDE, Y_DILATION, Y_TAP_STEP, Y_TAPS, K1);
    ivec2 x_origin = origin(tile.phase.y, X_OFFSET, X_STRIDE, X_DILATION, X_TAP_STEP, X_TAPS, K2);

    [[unroll]] for (int i = 0; i < TILE; i++)
        tile_sums[i] = 0u;
    [[dont_unroll]] for (int round = 0; round < ROUNDS; round++) { // or the code outgrows the instruction cache
        int step = (block.x * ROUNDS + round) * LANES_K + lane.x;
        if (SPLITS * ROUNDS * LANES_K != STEPS && step >= STEPS) break;
        add_step(tile, y_origin, x_origin, unflattened(step, STEPS_1, STEPS_2) * ivec3(STEP_0, STEP_1, STEP_2));
    }
    if (LANES_K > 1) {
        put_together(block, lane);
        return;
    }
    [[unroll]] for (int i = 0; i < TILE; i += OUT_WORDS) {
        uvec4 sum;
        [[unroll]] for (int j = 0; j < 4; j++)
            sum[j] = tile_sums[i + j % OUT_WORDS];
        live = true;
        put(block.x, block.y * LANES_M + lane.z, block.z * LANES_N + lane.y, i, sum);
    }
}
