// A strided copy of a box of up to seven axes, the first of them innermost.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

SETTING(int, SIZE);
SETTING(bool, ZEROS); // write zeros instead
SETTING(int, SOURCE);
SETTING(int, TARGET);

#define AXIS(n) \
    layout(constant_id = 200 + n) const int SIZE_##n = 1; \
    layout(constant_id = 210 + n) const int SOURCE_##n = 0; \
    layout(constant_id = 220 + n) const int TARGET_##n = 0;
#define ADVANCE(n) \
    place += remainder(rest, SIZE_##n) * ivec2(SOURCE_##n, TARGET_##n); \
    rest = quotient(rest, SIZE_##n);
#define EACH_AXIS(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6)
EACH_AXIS(AXIS)

void main() {
    int rest = workgroup() * THREADS + thread();
    if (uint(rest) >= uint(SIZE)) return;
    ivec2 place = ivec2(SOURCE, TARGET);
    EACH_AXIS(ADVANCE)
    store(0, place.y, ZEROS ? 0u : load(0, place.x));
}
