"""Comparing two traces of a user's function, and letting one program follow the numbers in which they differ."""

from collections.abc import Hashable, Sequence

import numpy as np

from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Array, Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import layer_output, plain
from tinynet.training.losses import Loss

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def own_code(loss: Loss | None) -> object:
    """The user's function or object behind a loss or metric; None for a built-in one, whose formula is fixed."""
    if loss is None or type(loss).__module__.partition(".")[0] == "tinynet":
        return getattr(loss, "function", None)
    return loss


class Formula:
    """The graph from `arguments` to `results`, as its `outline`, its `constants` and the `variables` that it reads."""

    def __init__(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        places = {x: place for place, x in enumerate(arguments)}
        self.constants: list[Tensor] = []
        self.variables: list[Variable] = []
        steps: list[Hashable] = [x.shape for x in arguments]
        for node in topological(results, set(arguments)):
            places[node] = len(steps)
            if isinstance(node, Variable):
                self.variables.append(node)
                settings: Hashable = node.shape
            elif node.op is constant:
                self.constants.append(node)
                settings = node.shape
            elif node.op is layer_output:
                settings = None
            else:
                settings = tuple([(name, plain(value)) for name, value in node.attrs.items()])
            steps.append((node.op.name, settings, *[places[x] for x in node.inputs]))
        self.outline: Hashable = tuple(steps), tuple([places[y] for y in results])

    def values(self) -> list[Array]:
        return [node.attrs["value"] for node in self.constants]


def _storable(value: Array) -> bool:
    return bool((np.abs(value) <= _FLOAT32_MAX).all())


class Binding:
    """How a program holds the constants of a formula.

    They are compiled in, which is fastest. Those that have changed since the `earlier` program for the same outline are
    variables instead, so a number that changes at every step costs one more compilation and not one for each step.
    """

    def __init__(self, formula: Formula, earlier: "Binding | None" = None) -> None:
        self._formula, self._values = formula, formula.values()
        varying: list[int] = []
        if earlier and earlier._formula.outline == formula.outline:
            varying = [*earlier._variables, *earlier._differing(self._values)]
        self._variables: dict[int, Variable] = {
            p: Variable("number", self._values[p].shape) for p in varying if _storable(self._values[p])
        }
        for place, variable in self._variables.items():
            variable.value = self._values[place]

    def _differing(self, values: Sequence[Array]) -> list[int]:
        pairs = enumerate(zip(self._values, values, strict=True))
        return [place for place, (old, new) in pairs if old is not new and old.tobytes() != new.tobytes()]

    def applied(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Tensors made from the formula's, with variables in place of the constants that change."""
        given = {self._formula.constants[place]: variable for place, variable in self._variables.items()}
        return rewrite(tensors, lambda node: node, given) if given else list(tensors)

    def follow(self, formula: Formula) -> bool:
        """Give the program the numbers of a later trace. False if that needs another program."""
        if formula.outline != self._formula.outline or formula.variables != self._formula.variables:
            return False
        values = formula.values()
        differing = self._differing(values)
        if not all(place in self._variables and _storable(values[place]) for place in differing):
            return False
        for place in differing:
            self._variables[place].value = values[place]
        self._values = values
        return True
