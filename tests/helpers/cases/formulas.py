"""Cases of ops, written as formulas."""

from tests.helpers.cases.builders import BATCHES, formula_case, int8_case
from tinynet import ops
from tinynet.ops.pointwise import broadcast
from tinynet.ops.pooling import pool_geometry, window_pick


def arithmetic(f, a, b):
    """The same in both libraries: `f` is `tn.ops` or `torch`."""
    return f.maximum(a, b) * f.minimum(a, b * 0.5) - abs(a) / (b * b + 1) + f.floor(a * 2) * b


def functions(f, x):
    return f.exp(x), f.log(abs(x) + 0.01), f.log1p(x * x * 1e-4), f.sqrt(x * x + 0.1), f.tanh(x * 1e-3)


def powers(x):
    return x**3, x**5, (abs(x) + 0.5) ** -1.5, x**0


def reduction_case(shape, batch, axes):
    dims = [axis + 1 for axis in axes]
    return formula_case(
        f"reduce-{'x'.join(map(str, shape))}-over-{''.join(map(str, axes))}",
        [shape],
        batch,
        lambda x: (ops.sum(x, axis=axes), ops.max(x, axis=axes), x * ops.mean(x, axis=axes, keepdims=True, batch=True)),
        lambda t, x: (x.sum(dims), x.amax(dims), x * x.mean([0, *dims], keepdim=True)),
    )


def broadcast_case(name, shapes, batch, parameters=()):
    def twin(t, *tensors):
        rank = max(map(len, [*shapes, *parameters]))
        x = [v.reshape(batch, *[1] * (rank + 1 - v.ndim), *v.shape[1:]) for v in tensors[: len(shapes)]]
        return function(*x, *tensors[len(shapes) :])

    def function(a, b, c):
        return a * b + c * a

    return formula_case(f"broadcast-{name}", shapes, batch, function, twin, parameters)


def pick_arbitrary_taps(x, choices):
    """Pick taps of which some lie in the padding, and some beyond the window."""
    geometry = pool_geometry(x, (3, 2), (2, 1), "same")
    return window_pick(x, ops.floor(choices * 2 + 3), geometry=geometry)


OPS = [
    formula_case("arithmetic", [(3, 11)] * 2, 17, lambda a, b: arithmetic(ops, a, b), arithmetic),
    formula_case("functions", [(33,)], 15, lambda x: functions(ops, x), functions, spread=2),
    formula_case("powers", [(7,)], 16, powers, lambda t, x: powers(x)),
    formula_case(
        "choices",
        [(4, 5)] * 2,
        50,
        lambda a, b: ops.where(a, b, a * 2) + (a >= b) * a + ops.equal(ops.floor(a), ops.floor(b)) * b,
        lambda t, a, b: t.where(a > 0, b, a * 2) + (a >= b) * a + (a.floor() == b.floor()) * b,
    ),
    formula_case(
        "log-softmax", [(3, 17)], 16, lambda x: ops.log_softmax(x, axis=1), lambda t, x: x.log_softmax(2), spread=50
    ),
    broadcast_case("rows-and-columns", [(3, 5, 1), (3, 1, 17), (5, 17)], 15),
    broadcast_case("per-sample", [(4, 3, 3), (), (4, 1, 1)], 17),
    broadcast_case("parameters", [(9, 4, 5)], 50, [(9, 1, 1), (5,)]),
    broadcast_case("scalar-and-whole", [(2, 33)], 1, [(), (2, 33)]),
    broadcast_case("six-axes", [(2, 1, 3, 1, 2, 3), (1, 2, 1, 3, 1, 3)], 2, [(2, 3, 1, 2, 1)]),
    formula_case(
        "broadcast-alone",
        [(3, 1)],
        17,
        lambda x, p: (broadcast(x, shape=(2, 3, 5), batched=True), broadcast(p, shape=(3, 4), batched=True)),
        lambda t, x, p: (x[:, None].expand(-1, 2, 3, 5), p.expand(len(x), 3, 4)),
        [(4,)],
    ),
    *(
        reduction_case((5, 3, 17), BATCHES[position % 5], axes)
        for position, axes in enumerate([(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
    ),
    reduction_case((2, 70, 67), 3, (1, 2)),
    reduction_case((2, 3, 4, 5), 17, (1, 3)),
    formula_case("reduce-batch", [(33,)], 50, lambda x: x * ops.sum(x, axis=(), batch=True), lambda t, x: x * x.sum(0)),
    formula_case(
        "unbatched",
        [(7,)],
        15,
        lambda x, p, q: x * ops.sum(ops.tanh(ops.concat(p, ops.transpose(q, axes=(1, 0))[1:])), axis=0) + ops.max(p),
        lambda t, x, p, q: x * t.cat([p, q.T[1:]]).tanh().sum(0) + p.max(),
        [(33, 7), (7, 4)],
    ),
    formula_case(
        "computed-weights",
        [(3, 5, 6)],
        16,
        lambda x, w, b: ops.conv(x, w * ops.mean(w * w), ops.exp(b)),
        lambda t, x, w, b: t.conv2d(x, w * (w * w).mean(), b.exp()),
        [(4, 3, 2, 2), (4,)],
    ),
    formula_case(
        "transpose",
        [(3, 17, 5)],
        17,
        lambda x: (ops.transpose(x, axes=(2, 0, 1)), ops.reshape(ops.transpose(x, axes=(1, 0, 2)), shape=(-1,))),
        lambda t, x: (x.permute(0, 3, 1, 2), x.transpose(1, 2).flatten(1)),
    ),
    formula_case(
        "concat",
        [(3, 4, 5), (2, 4, 5)],
        15,
        lambda a, b: (ops.concat(a, b, a), ops.concat(a[:2], b, axis=1), ops.concat(b, b * 2, axis=-1)),
        lambda t, a, b: (t.cat([a, b, a], 1), t.cat([a[:, :2], b], 2), t.cat([b, b * 2], -1)),
    ),
    formula_case(
        "slices",
        [(5, 6, 17)],
        16,
        lambda x: (x[1:4, ::2, 3:], x[::-1, 4:0:-3, ::-2], x[-1, :, 2]),
        lambda t, x: (x[:, 1:4, ::2, 3:], x.flip(1, 2, 3)[:, :, 1:5:3, ::2], x[:, -1, :, 2]),
    ),
    formula_case(
        "pad",
        [(2, 3, 4)],
        1,
        lambda x: ops.pad(x, widths=((1, 0), (0, 2), (3, 1))),
        lambda t, x: t.nn.functional.pad(x, (3, 1, 0, 2, 1, 0)),
    ),
    formula_case("random", [(3, 11)], 17, lambda x, p: (x * ops.uniform(x), x + p * ops.uniform(p)), None, [(11,)]),
    formula_case("random-normal", [(33,)], 50, lambda x: x * ops.normal(x) + ops.normal((2, 1)), None),
    formula_case("window-pick", [(3, 7, 5), (3, 4, 5)], 17, pick_arbitrary_taps, None),
    int8_case("dense", (33,), 17, ops.dense, (9, 33)),
    int8_case("conv", (5, 7, 9), 15, ops.conv, (17, 5, 3, 3), padding="same"),
    int8_case("depthwise", (9, 6, 7), 1, ops.conv, (9, 1, 3, 3), groups=9, stride=2, padding=1),
    int8_case("zero-point", (5, 6, 7), 3, ops.conv, (7, 5, 3, 3), zero_point=83, padding="same"),
    int8_case("zero-point-depthwise", (9, 6, 7), 1, ops.conv, (9, 1, 3, 3), zero_point=-128, groups=9, padding=1),
    int8_case("deconv", (6, 4, 5), 16, ops.deconv, (6, 3, 4, 4), stride=2, padding="same"),
]
