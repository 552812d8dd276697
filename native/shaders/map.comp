// Pointwise code, once for each value or quad of a tensor.
#version 450
#extension GL_GOOGLE_include_directive : require
#define IN_PLACE
#include "common.glsl"
#include "expression.glsl"

SETTING(int, SIZE);
SETTING(int, WIDTH); // 1 or 4
SETTING(int, FLAGS); // in input 0; if any is set, a check has failed and nothing is written
SETTING(int, FLAG_STRIDE);

void main() {
    uint index = uint(workgroup() * THREADS + thread()), failed = 0u;
    if (index >= uint(SIZE / WIDTH)) return;
    [[unroll]] for (int flag = 0; flag < FLAGS; flag++)
        failed |= load(0, flag * FLAG_STRIDE);
    live = failed == 0u;
    finish(int(index) * WIDTH, vec4(0.0));
}
