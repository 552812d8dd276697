"""A small back end that uses only the public interface, with its own memory and its own kernels."""

import numpy as np
from numpy.testing import assert_allclose

import tinynet as tn

POINTWISE = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "greater": np.greater,
    "equal": np.equal,
    "where": lambda condition, a, b: np.where(condition > 0, a, b),
    "broadcast": lambda x: x,
}
DENSE = {
    "gather": lambda x, weight, bias=0: x @ weight[0].T + bias,
    "scatter": lambda dy, weight: dy @ weight[0],
    "weight_gradient": lambda x, dy: dy.T @ x,
}


class Toy(tn.Backend):
    """Dense networks in float64. Every value has a batch axis, of size 1 if its tensor is not batched."""

    name = "toy"

    def __init__(self):
        self.memory, self.steps, self.fetches = {}, 0, 0

    def compile(self, program):
        return ToyExecutable(self, program.lower())

    def read(self, variable):
        """This back end's copy of a variable, refreshed if anything else has written the variable since."""
        version, _ = self.memory.get(variable, (None, None))
        if version != variable.version:
            value = variable.host().astype(np.float64)
            self.memory[variable] = variable.version, value
        return self.memory[variable][1]

    def write(self, variable, value):
        """Keep a new value here. It is copied to the host only when someone asks for it."""

        def fetch(host):
            self.fetches += 1
            host[...] = value

        variable.written(fetch)
        self.memory[variable] = variable.version, value


class ToyExecutable(tn.Executable):
    def __init__(self, backend, program):
        self.backend, self.program = backend, program

    def compute(self, node, inputs, samples):
        name, attrs, shape = node.op.name, node.attrs, (samples if node.batched else 1, *node.shape)
        if isinstance(node, tn.Variable):
            value = self.backend.read(node)
        elif name in POINTWISE:
            aligned = [np.expand_dims(x, tuple(range(1, 1 + len(shape) - x.ndim))) for x in inputs]
            value = np.broadcast_to(POINTWISE[name](*aligned), shape)
        elif name in DENSE:
            value = DENSE[name](*inputs)
        elif name == "reduce_sum":
            value = inputs[0].sum((0,) * attrs["batch"] + tuple(axis + 1 for axis in attrs["axes"]))
        elif name == "reshape":
            value = inputs[0]
        else:
            value = {"constant": attrs.get("value"), "batch_size": samples}[name]
        return np.reshape(value, shape).astype(np.float64)

    def run(self, data, batch_size=None, order=None):
        program, steps = self.program, []
        rows = np.arange(data.count) if order is None else order
        for batch in np.split(rows, range(0, len(rows), batch_size or 256)[1:]):
            values = {x: array[batch] for x, array in zip(program.inputs, data.arrays, strict=True)}
            for node in program.nodes:
                if node not in values:
                    values[node] = self.compute(node, [values[x] for x in node.inputs], len(batch))
            if not all(np.isfinite(values[tensor]).all() for tensor in program.checked):
                raise tn.NonFiniteError(len(steps))
            for variable, tensor in program.updates.items():
                self.backend.write(variable, values[tensor][0])
            steps.append([values[y] for y in program.outputs])
            self.backend.steps += 1
        return [np.concatenate(parts, dtype=np.float32) for parts in zip(*steps, strict=True)]


def test_it_trains_like_the_built_in_one_and_hands_its_weights_back():
    x = np.random.default_rng(0).normal(size=(50, 3))
    y, toy = np.tanh(x @ [[1], [-2], [0.5]]), Toy()
    nets = [tn.Sequential([tn.Dense(8, activation="tanh"), tn.Dense(1)], 3, backend=b, seed=0) for b in (toy, "numpy")]
    options = {"loss": "mse", "epochs": 10, "batch_size": 16, "progress": False}
    losses, expected = (net.fit(x, y, optimizer=tn.SGD(0.05, momentum=0.9), **options)["loss"] for net in nets)
    assert nets[0].backend.name == "toy"
    assert toy.steps == 40
    assert toy.fetches < toy.steps
    assert losses[-1] < losses[0] / 5
    assert_allclose(losses, expected, rtol=1e-4)
    assert_allclose(nets[0].predict(x), nets[1].predict(x), atol=1e-5)
    assert_allclose(nets[0].to("numpy").predict(x), nets[1].predict(x), atol=1e-5)


def test_it_explains_itself_with_the_lowered_program():
    x = tn.Input(3)
    executable = Toy().compile_program(tn.Program((x,), (tn.ops.relu(x),)))
    assert executable.explain(8) == "%0 = input : f32[N,3]\n%1 = maximum(%0, 0) : f32[N,3]\nreturn %1"
