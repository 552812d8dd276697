// The four window ops of graph/pooling.py, a thread for each output.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "expression.glsl"

const int MAX = 0, ARGMAX = 1, PICK = 2, PLACE = 3;
SETTING(int, KIND);
SETTING(int, SIZE);
SETTING(int, TAPS); // their slot
SETTING(int, Y_WIDE);
SETTING(int, X_WIDE);
SETTING(int, Y_NARROW);
SETTING(int, X_NARROW);
SETTING(int, Y_KERNEL);
SETTING(int, X_KERNEL);
SETTING(int, Y_STRIDE);
SETTING(int, X_STRIDE);
SETTING(int, Y_DILATION);
SETTING(int, X_DILATION);
SETTING(int, Y_OFFSET);
SETTING(int, X_OFFSET);

// Not const: some tools cannot fold operations on vectors of specialization constants.
ivec2 WIDE = ivec2(X_WIDE, Y_WIDE), NARROW = ivec2(X_NARROW, Y_NARROW), KERNEL = ivec2(X_KERNEL, Y_KERNEL);
ivec2 STRIDE = ivec2(X_STRIDE, Y_STRIDE), DILATION = ivec2(X_DILATION, Y_DILATION), OFFSET = ivec2(X_OFFSET, Y_OFFSET);

float at(int slot, int plane, ivec2 cell, ivec2 size) {
    return uintBitsToFloat(load(slot, (plane * size.y + cell.y) * size.x + cell.x));
}

float tap_value(int plane, ivec2 window, int tap, float outside) {
    ivec2 cell = window * STRIDE + ivec2(remainder(tap, X_KERNEL), quotient(tap, X_KERNEL)) * DILATION - OFFSET;
    return all(lessThan(uvec2(cell), uvec2(WIDE))) ? at(0, plane, cell, WIDE) : outside;
}

float placed(int plane, ivec2 cell) {
    ivec2 windows = ((KERNEL - 1) * DILATION + STRIDE) / STRIDE; // the most that cover one cell
    float sum = 0.0;
    for (int i = 0; i < windows.x * windows.y; i++) {
        ivec2 window = (cell + OFFSET) / STRIDE - ivec2(remainder(i, windows.x), quotient(i, windows.x));
        ivec2 reach = cell + OFFSET - window * STRIDE, tap = reach / DILATION;
        if (all(lessThan(uvec2(window), uvec2(NARROW))) && all(lessThan(tap, KERNEL)) && tap * DILATION == reach) {
            float value = at(0, plane, window, NARROW);
            sum += at(TAPS, plane, window, NARROW) == float(tap.y * X_KERNEL + tap.x) ? value : 0.0;
        }
    }
    return sum;
}

void main() {
    int index = workgroup() * THREADS + thread();
    if (uint(index) >= uint(SIZE)) return;
    ivec2 size = KIND == PLACE ? WIDE : NARROW;
    ivec2 cell = ivec2(remainder(index, size.x), remainder(quotient(index, size.x), size.y));
    int plane = quotient(index, size.x * size.y);
    float value;
    if (KIND == PLACE) {
        value = placed(plane, cell);
    } else if (KIND == PICK) {
        float tap = at(TAPS, plane, cell, NARROW);
        value = tap >= 0.0 && tap < float(Y_KERNEL * X_KERNEL) && tap == floor(tap)
                    ? tap_value(plane, cell, int(tap), 0.0)
                    : 0.0;
    } else {
        const float lowest = uintBitsToFloat(0xFF800000u);
        int best = 0;
        value = lowest;
        for (int tap = 0; tap < Y_KERNEL * X_KERNEL; tap++) {
            float other = tap_value(plane, cell, tap, lowest);
            if (other > value || (is_nan(vec4(other)).x && !is_nan(vec4(value)).x)) {
                value = other;
                best = tap;
            }
        }
        if (KIND == ARGMAX) value = float(best);
    }
    live = true;
    finish(index, vec4(value));
}
