"""The C expression of each elementwise op, and the small functions that those call.

The functions have no branches and call no library, so that loops around them vectorize without -ffast-math. In all
generated text, `$` stands for the model's prefix.
"""

from collections.abc import Callable

from tinynet.interop.c.prepare import result, to_byte
from tinynet.interop.c.syntax import literal, mentions
from tinynet.ir.tensor import Op
from tinynet.ops import integer, pointwise


def _quantize(x: str, *, scale: float, zero_point: int | None) -> str:
    low, high = map(literal, integer.step_range(zero_point))
    return f"$quantize({x} * {literal(1 / scale)}, {low}, {high}, {zero_point or 0})"


# Each takes the operands as C expressions that need no parentheses, and then the op's attributes.
EXPRESSIONS: dict[Op[...], Callable[..., str]] = {
    pointwise.add: "{} + {}".format,
    pointwise.subtract: "{} - {}".format,
    pointwise.multiply: "{} * {}".format,
    pointwise.divide: "{} / {}".format,
    pointwise.maximum: "$max({}, {})".format,
    pointwise.minimum: "$min({}, {})".format,
    pointwise.greater: "$select({} > {}, 1.0f, 0.0f)".format,
    pointwise.equal: "$equal({}, {})".format,
    pointwise.where: "$select({} > 0.0f, {}, {})".format,
    pointwise.abs_: "fabsf({})".format,
    pointwise.floor: "$floor({})".format,
    pointwise.sqrt: "sqrtf({})".format,
    pointwise.exp: "$exp({})".format,
    pointwise.log: "logf({})".format,
    pointwise.log1p: "log1pf({})".format,
    pointwise.sin: "sinf({})".format,
    pointwise.cos: "cosf({})".format,
    pointwise.tanh: "$tanh({})".format,
    pointwise.sigmoid: "1.0f / (1.0f + $exp(0.0f - {}))".format,
    pointwise.broadcast: "{}".format,
    integer.quantize: _quantize,
    to_byte: "$to_byte({})".format,
    result: "{}".format,
}

# Each may call only those before it.
_FUNCTIONS = {
    "bits": "typedef union { float real; uint32_t bits; } $bits;",
    "select": """\
/* condition ? a : b, without the branch that would keep a compiler from vectorizing. */
static inline float $select(int condition, float a, float b) {
    const uint32_t mask = 0u - (uint32_t)condition;
    $bits x, y;
    x.real = a;
    y.real = b;
    x.bits = (x.bits & mask) | (y.bits & ~mask);
    return x.real;
}""",
    "equal": "static inline float $equal(float a, float b) { return $select(a == b, 1.0f, 0.0f); }",
    "max": "static inline float $max(float a, float b) { return $select((a < b) | (b != b), b, a); }",
    "min": "static inline float $min(float a, float b) { return $select((a > b) | (b != b), b, a); }",
    "clamp": """\
/* NaN becomes low, so that the result can be converted to an integer. */
static inline float $clamp(float x, float low, float high) {
    return $select(x > high, high, $select(x > low, x, low));
}""",
    "floor": """\
static inline float $floor(float x) {
    const int has_fraction = fabsf(x) < 8388608.0f; /* from 2^23 on, every float is whole */
    const float truncated = (float)(int32_t)$select(has_fraction, x, 0.0f);
    return $select(has_fraction, truncated - $select(truncated > x, 1.0f, 0.0f), x);
}""",
    "exp": """\
/* exp(x) = 2^n exp(r), with r = x - n log 2 near zero. 2^n is applied in two halves, each a normal float. */
static inline float $exp(float x) {
    const float limited = $clamp(x, -104.0f, 89.0f);
    const int32_t n = (int32_t)(limited * 1.442695f + 160.5f) - 160;
    const float r = limited - (float)n * 0.693359375f + (float)n * 2.1219444e-4f;
    const float high_terms = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const float series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * high_terms)));
    $bits first, second;
    first.bits = (uint32_t)(n / 2 + 127) << 23;
    second.bits = (uint32_t)(n - n / 2 + 127) << 23;
    return $select(x != x, x, series * first.real * second.real);
}""",
    "tanh": """\
/* Near zero, where the formula with exp would cancel, this is the Taylor series. */
static inline float $tanh(float x) {
    const float s = x * x;
    const float series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
    return $select(s < 0.09f, series, 1.0f - 2.0f / ($exp(x + x) + 1.0f));
}""",
    "to_byte": "static inline int8_t $to_byte(float x) { return (int8_t)(int32_t)$clamp(x, -128.0f, 127.0f); }",
    "quantize": """\
/* The nearest whole number from low to high, plus the zero point. Ties round away from zero. */
static inline int8_t $quantize(float x, float low, float high, int32_t zero_point) {
    const float limited = $clamp(x, low, high);
    return (int8_t)((int32_t)(limited + limited) - (int32_t)limited + zero_point);
}""",
    "row": """\
/* The row from 0 to `last` that is nearest to an index. */
static inline int $row(float index, float last) {
    const float limited = $clamp(index, 0.0f, last);
    return (int)(limited + limited) - (int)limited;
}""",
    "hash": """\
static inline uint32_t $hash(uint32_t bits) {
    bits = (bits ^ (bits >> 16)) * 0x7FEB352Du;
    bits = (bits ^ (bits >> 15)) * 0x846CA68Bu;
    return bits ^ (bits >> 16);
}""",
}


def functions_used_by(text: str) -> list[str]:
    """The definitions that C text needs, in an order in which they compile."""
    needed: list[str] = []
    for name, definition in reversed(_FUNCTIONS.items()):
        if any(mentions(user.replace("$", "_"), f"_{name}") for user in (*needed, text)):
            needed.insert(0, definition)
    return needed
