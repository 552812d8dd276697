// Moves whole rows between a step's tensors and the buffers that serve many steps.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

SETTING(int, SIZE);     // of a row
SETTING(int, WIDTH);    // 1 or 4
SETTING(bool, ORDERED); // whether rows are picked through a list
SETTING(int, ORDER);    // its slot

layout(push_constant) uniform Rows { int source, target, count; }
rows;

void main() {
    const int length = SIZE / WIDTH;
    int index = workgroup() * THREADS + thread();
    if (uint(index) >= uint(rows.count * length)) return;
    int source = rows.source * length + index, target = rows.target * length + index;
    if (ORDERED) source = int(load(ORDER, quotient(source, length))) * length + remainder(source, length);
    if (WIDTH == 4)
        store_quad(0, target, load_quad(0, source));
    else
        store(0, target, load(0, source));
}
