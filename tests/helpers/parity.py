"""Running a case on a back end, and comparing the results with those of the float64 NumPy back end.

`check_backend(case, backend)` is all that most tests need. The case may come from cases/ or be made by the
test.
"""

import copy
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tinynet as tn
from tinynet.backends.numpy import NumpyBackend
from tinynet.layers.network import variables_in
from tinynet.layers.tracing import strip_layer_marks
from tinynet.passes.autodiff import gradients
from tinynet.passes.resolve_modes import resolve_modes
from tinynet.training.gradient_check import weighted_total

TOLERANCE = 1e-4
ZERO_GRADIENT = 1e-9  # Below this fraction of the largest gradient, a gradient is taken to be rounding noise.


def chain(layers, *inputs):
    """Apply the layers one after another. This is the default wiring of a case."""
    y = layers[0](*inputs)
    return chain(layers[1:], y) if layers[1:] else y


@dataclass(frozen=True, eq=False)
class Case:
    """A small model and the size of its data.

    `wiring(layers, *inputs)` returns the outputs. It is called both with tinynet's layers and with their PyTorch
    twins.
    """

    name: str
    shapes: list  # of one sample of each input
    batch: int
    layers: list  # not yet built; each trial builds a copy
    wiring: Callable = chain
    spread: float = 1.0  # the standard deviation of the random inputs
    trains: bool = True  # False if it has no gradients
    has_twin: bool = True  # False if PyTorch has nothing like it


class Formula(tn.Layer):
    """A layer that computes `function(*inputs, *parameters)`, with random parameters of the given shapes.

    `twin(torch, *inputs, *parameters)` is the same in PyTorch, where the inputs have a batch axis.
    """

    def __init__(self, function, twin=None, parameters=()):
        self.function, self.twin, self.shapes = function, twin, parameters

    def build(self, *shapes):
        for position, shape in enumerate(self.shapes):
            self.add_parameter(f"p{position}", shape, "normal")

    def forward(self, *inputs):
        return self.function(*inputs, *self.variables.values())


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


class Trial:
    """A case built on one back end, with seeded weights, inputs `x` and output gradients `dy`.

    Its methods return dicts of named arrays, which `assert_close` compares.
    """

    def __init__(self, case, backend):
        seed = zlib.crc32(case.name.encode())
        rng = np.random.default_rng(seed)
        self.case, self.layers = case, copy.deepcopy(case.layers)
        inputs = [tn.Input(shape) for shape in case.shapes]
        self.net = tn.Graph(inputs, as_tuple(case.wiring(self.layers, *inputs)), backend=backend, seed=seed)
        self.variables = {f"{v.name} {i}": v for i, v in enumerate(variables_in(self.net.outputs))}
        for variable in self.variables.values():
            if np.ptp(variable.value) == 0:  # Weights of all ones or all zeros would hide faults.
                variable.value = variable.value + rng.uniform(-0.5, 0.5, variable.shape)
        self.x = [np.float32(rng.normal(0, case.spread, (case.batch, *x.shape))) for x in inputs]
        self.dy = [np.float32(rng.normal(0, 1, (case.batch, *y.shape))) for y in self.net.outputs]
        self._training = None  # the `training_tensors`, which serve every back end

    def compile(self, inputs, tensors):
        """Compile the program that computes a dict of named tensors."""
        return self.net.backend.compile(tn.Program(tuple(inputs), tuple(tensors.values())))

    def _run(self, inputs, arrays, tensors):
        results = self.compile(inputs, tensors).run(tn.Data(arrays, self.case.batch), self.case.batch)
        return {
            name: array if y.batched else array[0] for (name, y), array in zip(tensors.items(), results, strict=True)
        }

    def predicted(self):
        """Return the outputs of `predict`, which folds batch norms."""
        return numbered("prediction", self.net.predict(self.x if len(self.x) > 1 else self.x[0]))

    def inferred(self):
        """Return the outputs at inference from the ops as they were written, without folding."""
        outputs, _ = resolve_modes(strip_layer_marks(self.net.outputs), self.net.inference_random_state, training=False)
        return self._run(self.net.inputs, self.x, numbered("prediction", outputs))

    def training_tensors(self):
        """Return the inputs of a training step and, by name, its outputs, gradients and new running statistics."""
        net, variables = self.net, self.variables
        outputs, updates = resolve_modes(
            strip_layer_marks(net.outputs), net.training_random_state, training=True, tracked=variables.values()
        )
        weights = [tn.Input(y.shape) for y in outputs]
        sources = numbered("input", net.inputs) | {name: v for name, v in variables.items() if v.learned}
        found = zip(sources, gradients(weighted_total(outputs, weights), list(sources.values())), strict=True)
        tensors = numbered("output", outputs) | {f"gradient of {name}": g for name, g in found if g is not None}
        tensors |= {f"new {name}": updates[v] for name, v in variables.items() if v in updates}
        return [*net.inputs, *weights], tensors

    def trained(self):
        """Compute the `training_tensors`, if the case has gradients."""
        if not self.case.trains:
            return {}
        self._training = inputs, tensors = self._training or self.training_tensors()
        return self._run(inputs, self.x + self.dy, tensors)


def numbered(stem, items):
    """Name the items "`stem` 0", "`stem` 1" and so on."""
    return {f"{stem} {position}": item for position, item in enumerate(items)}


@functools.cache
def definition(case):
    """Return the reference results of a case, computed in float64."""
    trial = Trial(case, NumpyBackend(np.float64))
    return trial.inferred() | trial.trained()


def assert_close(actual, expected, tolerance=TOLERANCE):
    """Compare dicts of arrays, each with a tolerance relative to its largest expected magnitude.

    A gradient that should be zero has no scale of its own, so it is judged against the largest gradient.
    """
    assert actual.keys() == expected.keys()
    sizes = {name: np.abs(array).max() for name, array in expected.items()}
    largest = max((size for name, size in sizes.items() if name.startswith("gradient")), default=0)
    faults = []
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
        scale = largest if name.startswith("gradient") and sizes[name] < ZERO_GRADIENT * largest else sizes[name]
        errors = np.abs(actual[name] - array)
        if not errors.max() <= tolerance * scale:
            at = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
            wrong = np.sum(~(errors <= tolerance * scale))
            faults.append(f"{name} {array.shape}: {wrong} wrong; at {at}, {actual[name][at]} is not {array[at]}")
    assert not faults, "\n".join(faults)


def check_backend(case, *backends):
    """Predictions, training outputs, every gradient and the running statistics must match the definition."""
    trial = Trial(case, backends[0])
    for position, backend in enumerate(backends):
        print("back end", position)  # shown if the check fails
        trial.net.to(backend).inference_random_state.step.value = 0  # The previous prediction has advanced it.
        assert_close(trial.predicted() | trial.trained(), definition(case))
