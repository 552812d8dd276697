// Up to three passes over the columns of each row, with sums or maxima at the end of each and pointwise code between
// them: enough for a softmax with its loss, or for a batch norm. Sums are taken in a fixed order.
#version 450
#extension GL_GOOGLE_include_directive : require
#define REDUCES
#include "common.glsl"
#include "expression.glsl"

SETTING(int, ROWS);
SETTING(int, COLUMNS);
SETTING(int, ROW_WIDTH);      // 4 if a register holds four rows, else 1
SETTING(int, COLUMN_WIDTH);   // likewise
SETTING(int, LANES);          // the threads that share a row: a power of two
SETTING(bool, COLUMNS_FIRST); // whether those are neighbours
SETTING(int, SPLITS);         // the workgroups that share a row, each leaving a partial result
SETTING(int, ROUNDS);         // a thread takes ROUNDS * UNROLL columns in a pass
SETTING(int, UNROLL);
// For each pass: where its code for columns and then for rows ends, its number of totals, and a bit for each maximum.
SETTING(int, COLUMN_END_0);
SETTING(int, ROW_END_0);
SETTING(int, TOTALS_0);
SETTING(int, MAXIMA_0);
SETTING(int, COLUMN_END_1);
SETTING(int, ROW_END_1);
SETTING(int, TOTALS_1);
SETTING(int, MAXIMA_1);
SETTING(int, COLUMN_END_2);
SETTING(int, ROW_END_2);
SETTING(int, TOTALS_2);
SETTING(int, MAXIMA_2);

const int ROW = 0, COLUMN = 1, SPLIT = 2, TOTAL = 4; // places in `given`
const int ROWS_AT_ONCE = THREADS / LANES, RADIX = 8;

shared float exchange[THREADS * ROW_WIDTH];
vec4 totals[4];
int maxima, lane;

vec4 combined(int total, vec4 a, vec4 b) { return (maxima >> total & 1) != 0 ? maximum(a, b) : a + b; }

void accumulate(int total, vec4 value) { totals[total & 3] = combined(total, totals[total & 3], value); }

vec4 exchanged(int from) {
    vec4 value;
    [[unroll]] for (int i = 0; i < 4; i++)
        value[i] = exchange[i % ROW_WIDTH * THREADS + from];
    return value;
}

// The total of a whole row, in each of its lanes. A round combines RADIX lanes, as in a butterfly.
vec4 across_lanes(int total) {
    vec4 value = totals[total];
    if (COLUMN_WIDTH == 4) {
        value = combined(total, value.xxxx, value.yyyy);
        value = combined(total, value, combined(total, totals[total].zzzz, totals[total].wwww));
    }
    const int apart = COLUMNS_FIRST ? 1 : ROWS_AT_ONCE;
    [[unroll]] for (int round = 0; round < 4; round++) {
        int span = 1 << 3 * round, count = min(RADIX, LANES / span);
        if (count < 2) continue;
        barrier();
        [[unroll]] for (int i = 0; i < ROW_WIDTH; i++)
            exchange[i * THREADS + thread()] = value[i];
        barrier();
        int first = thread() - (lane & (count - 1) * span) * apart;
        value = exchanged(first);
        [[unroll]] for (int i = 1; i < RADIX; i++)
            if (i < count) value = combined(total, value, exchanged(first + i * span * apart));
    }
    return value;
}

void pass(bool in_range, int begin, int column_end, int row_end, int count, int maxima_) {
    if (begin == row_end) return;
    maxima = maxima_;
    [[unroll]] for (int i = 0; i < 4; i++)
        totals[i] = vec4(uintBitsToFloat((maxima >> i & 1) * 0xFF800000u));
    const int columns = COLUMNS / COLUMN_WIDTH;
    const bool ragged = SPLITS * ROUNDS * UNROLL * LANES != columns;
    [[dont_unroll]] for (int round = 0; round < ROUNDS; round++) {
        [[unroll]] for (int i = 0; i < UNROLL; i++) {
            int column = ((int(given[SPLIT].x) * ROUNDS + round) * UNROLL + i) * LANES + lane;
            live = in_range && (!ragged || uint(column) < uint(columns));
            given[COLUMN] = uvec4((ragged ? min(uint(column), columns - 1) : column) * COLUMN_WIDTH);
            execute(begin, column_end);
        }
    }
    [[unroll]] for (int i = 0; i < 4; i++)
        if (i < count) given[TOTAL + i] = floatBitsToUint(across_lanes(i));
    live = in_range && lane == 0;
    execute(column_end, row_end);
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    const int rows = ROWS / ROW_WIDTH;
    lane = COLUMNS_FIRST ? remainder(thread(), LANES) : quotient(thread(), ROWS_AT_ONCE);
    int row = COLUMNS_FIRST ? quotient(thread(), LANES) : remainder(thread(), ROWS_AT_ONCE);
    row += quotient(workgroup(), SPLITS) * ROWS_AT_ONCE;
    bool in_range = rows % ROWS_AT_ONCE == 0 || row < rows;
    given[ROW] = uvec4(min(row, rows - 1) * ROW_WIDTH);
    given[SPLIT] = uvec4(remainder(workgroup(), SPLITS));
    pass(in_range, 0, COLUMN_END_0, ROW_END_0, TOTALS_0, MAXIMA_0);
    pass(in_range, ROW_END_0, COLUMN_END_1, ROW_END_1, TOTALS_1, MAXIMA_1);
    pass(in_range, ROW_END_1, COLUMN_END_2, ROW_END_2, TOTALS_2, MAXIMA_2);
}
