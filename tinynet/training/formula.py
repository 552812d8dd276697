"""Comparing two traces of a user's function, and updating a compiled program if they differ only in constants."""

from collections.abc import Hashable, Sequence

import numpy as np

from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Array, Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import layer_output, plain
from tinynet.training.losses.base import FunctionLoss, Loss

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def user_code(loss: Loss | None) -> list[object]:
    """Return the user's functions and objects behind a loss or metric. A built-in one has none."""
    if loss is None or not (parts := loss._users_parts()):
        return []
    return [part.function if isinstance(part, FunctionLoss) else part for part in parts]


class Formula:
    """The graph from `arguments` to `results`, split into its `structure`, `constants` and `variables`.

    `structure` is hashable, and equal for graphs that differ only in the values of constants and variables.
    """

    def __init__(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        positions = {x: position for position, x in enumerate(arguments)}
        self.constants: list[Tensor] = []
        self.variables: list[Variable] = []
        nodes: list[Hashable] = [x.shape for x in arguments]
        for node in topological(results, set(arguments)):
            positions[node] = len(nodes)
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
            nodes.append((node.op.name, settings, *[positions[x] for x in node.inputs]))
        self.structure: Hashable = tuple(nodes), tuple([positions[y] for y in results])

    def values(self) -> list[Array]:
        """Return the constants' values."""
        return [node.attrs["value"] for node in self.constants]


def _fits_float32(value: Array) -> bool:
    return bool((np.abs(value) <= _FLOAT32_MAX).all())


class ConstantBinding:
    """Decides which of a formula's constants are compiled into a program, and which become variables.

    Compiled-in constants are fastest. Those that have changed since the `earlier` program of the same structure become
    variables, so a number that changes at every step costs one more compilation in all.
    """

    def __init__(self, formula: Formula, earlier: "ConstantBinding | None" = None) -> None:
        self._formula, self._values = formula, formula.values()
        varying: list[int] = []
        if earlier and earlier._formula.structure == formula.structure:
            varying = [*earlier._variables, *earlier._differing(self._values)]
        self._variables: dict[int, Variable] = {
            p: Variable("number", self._values[p].shape) for p in varying if _fits_float32(self._values[p])
        }
        for position, variable in self._variables.items():
            variable.value = self._values[position]

    def _differing(self, values: Sequence[Array]) -> list[int]:
        """Return the positions of the constants that have other values than these."""
        pairs = enumerate(zip(self._values, values, strict=True))
        return [position for position, (old, new) in pairs if old is not new and old.tobytes() != new.tobytes()]

    def applied(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return tensors computed from the formula's, with variables in place of the constants that change."""
        replacements = {self._formula.constants[position]: variable for position, variable in self._variables.items()}
        return substitute(tensors, replacements) if replacements else list(tensors)

    def update(self, formula: Formula) -> bool:
        """Give the program the constants of a later trace. Return False, changing nothing, if it cannot take them."""
        if formula.structure != self._formula.structure or formula.variables != self._formula.variables:
            return False
        values = formula.values()
        differing = self._differing(values)
        if not all(position in self._variables and _fits_float32(values[position]) for position in differing):
            return False
        for position in differing:
            self._variables[position].value = values[position]
        self._values = values
        return True
