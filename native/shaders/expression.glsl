// Runs the pointwise code that expression.py writes. The code is in specialization constants and every loop over it
// is unrolled, so a driver compiles it to what one would have written by hand.

#include "math.glsl"

// Instruction i is (op | a << 8 | b << 16 | c << 24, literal) and sets register i from registers a, b and c.
#define FOUR(g, s, i) g(s##a, i) g(s##b, i + 1) g(s##c, i + 2) g(s##d, i + 3)
#define SIXTEEN(g, s, i) FOUR(g, s##a, i) FOUR(g, s##b, i + 4) FOUR(g, s##c, i + 8) FOUR(g, s##d, i + 12)
#define SIXTY_FOUR(g, s, i) \
    SIXTEEN(g, s##a, i) SIXTEEN(g, s##b, i + 16) SIXTEEN(g, s##c, i + 32) SIXTEEN(g, s##d, i + 48)
#define EACH_INSTRUCTION(g) SIXTY_FOUR(g, first_, 0) SIXTY_FOUR(g, second_, 64)
#define DECLARE(s, i) \
    layout(constant_id = 1000 + 2 * (i)) const uint s##_word = 0u; \
    layout(constant_id = 1001 + 2 * (i)) const uint s##_literal = 0u;
#define LIST(s, i) uvec2(s##_word, s##_literal),
EACH_INSTRUCTION(DECLARE)
uvec2 code[] = {EACH_INSTRUCTION(LIST)};
layout(constant_id = 999) const int LENGTH = 1;

// The same list is `Instruction` in expression.py.
const uint GIVEN = 0, NUMBER = 1, QUOTIENT = 2, REMAINDER = 3, SCALED_SUM = 4, LOAD = 5, LOAD_QUAD = 6, RELOAD = 7,
           RELOAD_QUAD = 8, STORE = 9, STORE_QUAD = 10, CHECK = 11, ACCUMULATE = 12, HASH = 13, QUANTIZE = 14, ADD = 15,
           SUBTRACT = 16, MULTIPLY = 17, DIVIDE = 18, MAXIMUM = 19, MINIMUM = 20, GREATER = 21, EQUAL = 22, WHERE = 23,
           ABS = 24, FLOOR = 25, SQRT = 26, EXP = 27, LOG = 28, LOG1P = 29, TANH = 30, SIGMOID = 31;

uvec4 registers[LENGTH]; // four neighbouring values, or one value four times, or an index
uvec4 given[8];          // what the shader hands to the code: indices and sums
bool live;               // a thread that is not live computes on valid indices, but writes nothing

void accumulate(int total, vec4 value); // reduce.comp's

// No operation is fused with another or reordered, so a value that is computed twice comes out the same.
vec4 arithmetic(uint op, vec4 x, vec4 y) {
    precise vec4 exact;
    switch (op) {
    case ADD: exact = x + y; return exact;
    case SUBTRACT: exact = x - y; return exact;
    case MULTIPLY: exact = x * y; return exact;
    case DIVIDE: return x / y;
    case MAXIMUM: return maximum(x, y);
    case MINIMUM: return minimum(x, y);
    case GREATER: return vec4(greaterThan(x, y));
    case EQUAL: return vec4(equal(x, y));
    case ABS: return abs(x);
    case FLOOR: return floor(x);
    case SQRT: return sqrt(x);
    case EXP: return exp(x);
    case LOG:
    case LOG1P: return logarithm(op == LOG ? x : x + 1.0, op == LOG ? x - 1.0 : x);
    case TANH: return hyperbolic_tangent(x);
    default: return 1.0 / (1.0 + exp(-x));
    }
}

void execute(int begin, int end) {
    [[unroll]] for (int i = begin; i < end; i++) {
        uint word = code[i].x, literal = code[i].y, op = word & 255u;
        uvec4 a = registers[word >> 8 & 255u], b = registers[word >> 16 & 255u], c = registers[word >> 24];
        uvec4 result = uvec4(literal);
        int slot = int(literal), index = int(a.x);
        switch (op) {
        case GIVEN: result = given[literal & 7u]; break;
        case NUMBER: break;
        case QUOTIENT: result = uvec4(a.x / literal); break;
        case REMAINDER: result = uvec4(a.x % literal); break;
        case SCALED_SUM: result = uvec4(a.x * literal + b.x); break;
        case LOAD: result = uvec4(load(slot, index)); break;
        case LOAD_QUAD: result = load_quad(slot, index >> 2); break;
#ifdef IN_PLACE // the old value of a variable that this dispatch writes
        case RELOAD: ON_PAGE(slot, index, OUTPUTS, 1, result = uvec4(output_words[page].at[offset])) break;
        case RELOAD_QUAD: ON_PAGE(slot, (index >> 2), OUTPUTS, 4, result = output_quads[page].at[offset]) break;
#endif
        case STORE: if (live) store(slot, index, b.x); break;
        case STORE_QUAD: if (live) store_quad(slot, index >> 2, b); break;
        case CHECK: if (live && any(is_not_finite(a))) store(slot, 0, 1u); break;
#ifdef REDUCES
        case ACCUMULATE: if (live) accumulate(slot, uintBitsToFloat(a)); break;
#endif
        case HASH: {
            uvec4 key = mixed(mixed(mixed(uvec4(uintBitsToFloat(b))) + uvec4(uintBitsToFloat(c))) + literal);
            result = floatBitsToUint((vec4(mixed(mixed(a.x + uvec4(0, 1, 2, 3)) ^ key) >> 9) + 0.5) / 8388608.0);
            break;
        }
        case WHERE: result = mix(c, b, greaterThan(uintBitsToFloat(a), vec4(0.0))); break;
        case QUANTIZE: result = uvec4(quantized(uintBitsToFloat(a))); break;
        default: result = floatBitsToUint(arithmetic(op, uintBitsToFloat(a), uintBitsToFloat(b)));
        }
        registers[i] = result;
    }
}

// The code as the epilogue of a shader that has computed the value, or four values, at `index`.
void finish(int index, vec4 value) {
    given[0] = uvec4(index);
    given[1] = floatBitsToUint(value);
    execute(0, LENGTH);
}
