"""Drawing a training step from a seed: a graph of ops, a loss, an optimizer and data.

Each op takes its inputs from all the tensors so far, so most values are used several times. Domains are kept safe, as
in log(|x| + 0.5), so that a step which is not finite is a fault. Ties are not avoided.
"""

import math
import random
from dataclasses import dataclass
from operator import add, mul, sub

import numpy as np

import tinynet as tn
from tinynet import ops
from tinynet.ir.tensor import Spec
from tinynet.ir.variable import Variable
from tinynet.ops.normalization import batch_norm
from tinynet.ops.pointwise import broadcast_like
from tinynet.passes.autodiff import gradients
from tinynet.passes.resolve_modes import RandomState, resolve_modes

MOST_OPS = 12
MOST_VALUES = 1500  # in one sample of a tensor
SIZES = [1, 2, 3, 3, 4, 5, 6, 8, 9, 16, 17, 33]  # below, at and above the widths of vectors
BATCHES = [1, 2, 3, 5, 8, 16, 17, 35]

UNARY = [
    *(ops.relu, ops.leaky_relu, ops.clip, ops.hard_swish, ops.mish, ops.softplus, ops.elu, ops.selu, ops.gelu),
    *(ops.silu, ops.softsign, ops.asinh, ops.tanh, ops.sigmoid, abs),
    lambda x: -x,
    lambda x: x * 0.3 + 0.7,
    lambda x: x * x,
    lambda x: ops.clip(x, low=-2.0, high=2.0) ** 3,
    lambda x: (abs(x) + 0.5) ** -0.7,
    lambda x: ops.exp(ops.minimum(x, 2.0)),
    lambda x: ops.log(abs(x) + 0.5),
    lambda x: ops.log1p(x * x),
    lambda x: ops.sqrt(x * x + 0.1),
    lambda x: x - ops.floor(x),
    lambda x: x * ops.stop_gradient(x),
    lambda x: ops.dropout(x, rate=0.3),
]
BINARY = [
    *(ops.maximum, ops.minimum),
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (abs(b) + 0.5),
    lambda a, b: a * (a >= b),
    lambda a, b: a + ops.equal(a, ops.maximum(a, b)),
]
TERNARY = [  # mostly the chains that back ends fuse
    ops.where,
    lambda a, b, c: a + b * c,
    lambda a, b, c: a * b + c,
    lambda a, b, c: (a - b) * c + b,
    lambda a, b, c: a * b + c * a,
    lambda a, b, c: a * b - c,
]
CHAINS = [(mul, add), (mul, add), (sub, mul, add), (mul, add, mul, add), (mul, sub), (mul, add, ops.maximum)]
OPTIMIZERS = [
    tn.SGD,
    lambda lr, **options: tn.SGD(lr, momentum=0.9, **options),
    lambda lr, **options: tn.SGD(lr, momentum=0.8, nesterov=True, **options),
    *(tn.Adam, tn.AdamW, tn.Adamax, tn.Adagrad, tn.RMSprop),
    lambda lr, **options: tn.RMSprop(lr, momentum=0.5, **options),
]
OPTIONS = [{}, {}, {}, {"weight_decay": 0.1}, {"clip_norm": 0.5}, {"clip_value": 0.05}]


@dataclass
class Problem:
    """The program's outputs are the loss and every gradient. The data fill one batch and all or part of a second."""

    program: tn.Program
    arrays: list
    batch: int


def _broadcast_together(a, b):
    return all(1 in (m, n) or m == n for m, n in zip(a[::-1], b[::-1], strict=False))


class _Builder:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.parameters, self.statistics, self.pool = [], [], [], []
        shape = [self.random.choice(SIZES) for _ in range(self.random.choice([1, 2, 2, 3, 3, 3, 4]))]
        while math.prod(shape) > MOST_VALUES // 2:
            shape[shape.index(max(shape))] //= 2
        x = self.input(tuple(shape))
        self.pool += [x, self.linear(x) if len(shape) < 4 and self.chance(0.5) else x * self.parameter(self.part(x))]

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, shape):
        self.inputs.append(tn.Input(shape))
        return self.inputs[-1]

    def parameter(self, shape, spread=1.0):
        self.parameters.append(Variable(f"p{len(self.parameters)}", shape, learned=True))
        self.parameters[-1].value = self.numbers.normal(0, spread, shape)
        return self.parameters[-1]

    def part(self, x):
        """A shape that broadcasts to that of `x`."""
        shape = tuple(size if self.chance(0.6) else 1 for size in x.shape)
        return shape[self.random.randint(0, len(shape)) :] if self.chance(0.3) else shape

    def axes(self, x):
        return tuple(axis for axis in range(len(x.shape)) if self.chance(0.5)) or None

    def partner(self, x):
        """A tensor that broadcasts with `x`; usually one that is already in use."""
        fitting = [y for y in self.pool if _broadcast_together(x.shape, y.shape)]
        if self.chance(0.7):
            return self.random.choice(fitting)
        shape = self.part(x)
        if shape and self.chance(0.3):
            return self.input(shape)
        return self.parameter(shape) if self.chance(0.7) else ops.constant(self.numbers.normal(size=shape))

    def unary(self, x):
        return self.random.choice(UNARY)(x)

    def binary(self, x):
        return self.random.choice(BINARY)(*self.random.sample([x, self.partner(x)], 2))

    def ternary(self, x):
        y = self.partner(x)
        return self.random.choice(TERNARY)(*self.random.sample([x, y, self.partner(x + y)], 3))

    def smaller(self, x):
        if self.chance(0.5):
            return self.parameter(self.part(x))
        return ops.mean(x, axis=self.axes(x), keepdims=True)

    def cheap_chain(self, x):
        """A formula of `x` and smaller tensors, which fusion computes again wherever it or one of its parts is read."""
        parts = [x]
        for op in self.random.choice(CHAINS):
            parts.append(op(parts[-1], self.random.choice(parts) if self.chance(0.3) else self.smaller(x)))
        self.pool += parts[1:]
        reused = self.random.choice(parts[1:]) * self.partner(x)
        self.pool.append(self.random.choice([self.reduction, self.winners, self.binary])(parts[-1]))
        return reused

    def winners(self, x):
        """As in accuracy, and in a maximum's gradient."""
        return ops.equal(x, ops.max(x, axis=self.axes(x), keepdims=True)) * self.partner(x)

    def reduction(self, x):
        options = {"axis": self.axes(x), "keepdims": self.chance(0.7)}
        if self.chance(0.5):
            return ops.max(x, **options)
        return self.random.choice([ops.sum, ops.mean, ops.mean])(x, batch=x.batched and self.chance(0.4), **options)

    def normalization(self, x):
        axis, channels = self.random.randrange(len(x.shape)), x.shape[:1]
        kind = self.random.choice(["softmax", "log_softmax", "l2_norm", "layer", "group", "batch", "batch"])
        if kind == "layer":
            return ops.layer_norm(x, *(self.parameter(x.shape[axis : axis + 1]) for _ in range(2)), axis=axis)
        if kind == "group" and len(x.shape) > 1:
            return ops.group_norm(x, self.parameter(channels), self.parameter(channels), groups=2 - channels[0] % 2)
        if kind == "batch" and x.batched:
            running = [Variable(f"{name}{len(self.statistics)}", channels) for name in ("mean", "variance")]
            self.statistics += running
            return batch_norm(x, self.parameter(channels), self.parameter(channels), *running, eps=1e-3, momentum=0.1)
        return getattr(ops, kind, ops.l2_norm)(x, axis=axis)

    def slice(self, x):
        def item(size):
            start = self.random.randrange(size)
            stop, step = self.random.randint(start + 1, size), self.random.choice([1, 1, 2, 3])
            return self.random.choice([slice(None), start, slice(start, stop, step), slice(start, None, -step)])

        return x[tuple(map(item, x.shape))]

    def movement(self, x):
        rank, kind = len(x.shape), self.random.choice(["transpose", "reshape", "pad", "concat", "slices"])
        if kind == "transpose":
            return ops.transpose(x, axes=tuple(self.random.sample(range(rank), rank)))
        if kind == "reshape":
            first = self.random.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
            return ops.reshape(x, shape=self.random.choice([(-1,), (first, -1), (first, 1, -1), x.shape[::-1]]))
        if kind == "pad":
            return ops.pad(x, widths=[(self.random.randint(0, 2), self.random.randint(0, 1)) for _ in x.shape])
        if kind == "concat":
            others = self.random.choices([y for y in self.pool if y.spec == x.spec], k=self.random.randint(1, 2))
            return ops.concat(x, *others, axis=self.random.randrange(rank))
        return ops.concat(*(ops.reshape(self.slice(x), shape=(-1,)) for _ in range(self.random.randint(2, 5))))

    def linear(self, x):
        outputs = self.random.choice(SIZES[:9])
        bias = [self.parameter((outputs,))] if self.chance(0.5) else []
        if len(x.shape) not in (2, 3):
            return ops.dense(ops.reshape(x, shape=(-1,)), self.parameter((outputs, x.size), x.size**-0.5), *bias)
        kernel = tuple(self.random.randint(1, 3) for _ in x.shape[1:])
        op, sides = self.random.choice([(ops.conv, (outputs, x.shape[0])), (ops.deconv, (x.shape[0], outputs))])
        weight = self.parameter(sides + kernel, (x.shape[0] * math.prod(kernel)) ** -0.5)
        return op(x, weight, *bias, stride=self.random.choice([1, 1, 2]), padding="same")

    def window(self, x):
        if len(x.shape) not in (2, 3):
            return self.reduction(x)
        x = broadcast_like(x, Spec(x.shape, True))
        options = {"size": self.random.randint(2, 3), "stride": self.random.randint(1, 2), "padding": "same"}
        kind = self.random.choice([ops.max_pool, ops.max_pool, ops.avg_pool, ops.upsample, ops.max_unpool])
        if kind is ops.max_unpool:
            return kind(ops.max_pool(x, **options), ops.max_pool_positions(x, **options), x, **options)
        return kind(x, scale=2) if kind is ops.upsample else kind(x, **options)

    def grow(self):
        x = self.pool[-1] if self.chance(0.6) else self.random.choice(self.pool)
        kinds = {
            self.unary: 3,
            self.binary: 3,
            self.ternary: 3,
            self.reduction: 3,
            self.cheap_chain: 2,
            self.winners: 1,
        }
        if x.shape:
            kinds |= {self.normalization: 2, self.movement: 2, self.slice: 1, self.linear: 1, self.window: 1}
        (kind,) = self.random.choices(list(kinds), list(kinds.values()))
        if (y := kind(x)).size <= MOST_VALUES:
            self.pool.append(y)

    def loss(self):
        """Every tensor that nothing has read counts, with random weights so that errors do not cancel."""
        used = set(tn.Program(tuple(self.inputs), tuple(x for y in self.pool for x in y.inputs)).nodes)
        ends = [y for y in self.pool if y not in used]
        weighted = (y * (self.input(y.shape) if y.shape else 0.5) for y in ends)
        return sum(ops.mean(y, batch=y.batched) * math.sqrt(y.size) for y in weighted)

    def samples(self, count, shape):
        values = self.numbers.normal(size=(count, *shape))
        return np.float32(np.round(values * 2) / 2 if self.chance(0.15) else values)  # the former are full of ties


def draw(seed):
    builder = _Builder(seed)
    for _ in range(builder.random.randint(2, MOST_OPS)):
        builder.grow()
    shown = builder.random.sample(
        builder.pool[1:], builder.chance(0.2)
    )  # an output must be stored, which alters fusion
    tracked = set(builder.statistics)
    (loss, *shown), state = resolve_modes([builder.loss(), *shown], RandomState(seed), training=True, tracked=tracked)
    pairs = zip(builder.parameters, gradients(loss, builder.parameters), strict=True)
    found = {parameter: gradient for parameter, gradient in pairs if gradient is not None}
    optimizer = builder.random.choice(OPTIMIZERS)(0.1, **builder.random.choice(OPTIONS))
    checked = (loss, *found.values())
    program = tn.Program(tuple(builder.inputs), (*checked, *shown), checked, state | optimizer.updates(found, {}))
    batch = builder.random.choice(BATCHES)
    count = batch + builder.random.randint(1, batch)
    return Problem(program, [builder.samples(count, x.shape) for x in builder.inputs], batch)
