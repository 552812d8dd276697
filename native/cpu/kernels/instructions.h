/* The instruction set of the elementwise interpreter. To give the CPU back end a new pointwise op, add one line here,
 * under the op's name: the opcode, the interpreter's case and the planner's cost all come from this table. */
#pragma once

/* X(name, cost, hoisted inputs, result)
 *
 * cost: the time for one vector, relative to an addition.
 * hoisted inputs: those that are usually constant over a tile, and are then loaded once. This only affects speed.
 * result: an expression in the input vectors A to F, which may use simd/vector.h and simd/functions.h.
 *
 * The instructions after `broadcast` stand for common chains of ops. batch_norm_relu_backward and those whose names
 * begin with fused_ are private ops of the back end. The others are superinstructions: bytecode.py has their patterns,
 * and must mark the product of each mul_add here as "fused". */
#define INSTRUCTIONS(X)                                                                                                \
    X(add, 1, HOIST_B, A + B)                                                                                          \
    X(subtract, 1, HOIST_B, A - B)                                                                                     \
    X(multiply, 1, HOIST_B, (A) * B)                                                                                   \
    X(divide, 4, 0, A / B)                                                                                             \
    X(maximum, 1, 0, maximum(A, B))                                                                                    \
    X(minimum, 1, 0, minimum(A, B))                                                                                    \
    X(greater, 1, 0, zero_unless(A > B, splat(1)))                                                                     \
    X(equal, 1, 0, zero_unless(A == B, splat(1)))                                                                      \
    X(where, 1, 0, vec_select(A > 0, B, C))                                                                            \
    X(abs, 1, 0, vec_abs(A))                                                                                           \
    X(floor, 1, 0, vec_floor(A))                                                                                       \
    X(sqrt, 5, 0, vec_sqrt(A))                                                                                         \
    X(exp, 7, 0, vec_exp(A))                                                                                           \
    X(log, 10, 0, vec_log(A))                                                                                          \
    X(log1p, 14, 0, vec_log1p(A))                                                                                      \
    X(sin, 12, 0, vec_sine(A, 0))                                                                                      \
    X(cos, 12, 0, vec_sine(A, 1))                                                                                      \
    X(tanh, 7, 0, vec_tanh(A))                                                                                         \
    X(sigmoid, 10, 0, vec_sigmoid(A))                                                                                  \
    X(broadcast, 1, 0, A)                                                                                              \
    X(mul_add, 1, HOIST_B, mul_add(A, B, C))                                                                           \
    X(relu, 1, 0, vec_max(splat(0), A))                                                                                \
    X(relu_backward, 1, 0, zero_unless(A > 0, B))                                                                      \
    X(batch_norm, 1, HOIST_B | HOIST_C | HOIST_D, mul_add(A - B, C, D))                                                \
    X(batch_norm_relu, 1, HOIST_B | HOIST_C | HOIST_D, vec_max(splat(0), mul_add(A - B, C, D)))                        \
    X(batch_norm_relu_backward, 1, HOIST_B | HOIST_C | HOIST_D | HOIST_F,                                              \
      zero_unless((mul_add(A - B, C, D) > 0) & (mul_add(A - B, C, D) < F), E))                                         \
    X(batch_norm_backward, 1, HOIST_B | HOIST_C | HOIST_D | HOIST_F, mul_add(E, F, mul_add(A - B, C, D)))              \
    X(fused_round, 2, 0, vec_round(A))                                                                                 \
    X(fused_gelu, 16, 0, vec_gelu(A, false))                                                                           \
    X(fused_gelu_slope, 16, 0, vec_gelu(A, true))                                                                      \
    X(tanh_backward, 1, 0, (A) * tanh_slope(B))                                                                        \
    X(sigmoid_backward, 1, 0, (A) * sigmoid_slope(B))                                                                  \
    X(axpby, 1, HOIST_B | HOIST_D, mul_add(A, B, (C) * D))                                                             \
    X(divide_by_sqrt, 9, HOIST_C | HOIST_D, A / mul_add(vec_sqrt(B), C, D))

enum { HOIST_B = 1 << 1, HOIST_C = 1 << 2, HOIST_D = 1 << 3, HOIST_F = 1 << 5 };

/* Adam has three results, so it is a function of its own in elementwise.h. Its opcode is the last. */
#define OPCODE(name, cost, hoisted, result) OPCODE_##name,
enum { INSTRUCTIONS(OPCODE) OPCODE_adam };
#undef OPCODE
enum { ADAM_COST = 9 };
