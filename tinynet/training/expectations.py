"""Inferring from the traced formula of a loss or metric what kind of output and target it expects."""

from enum import Enum, auto

from tinynet import ops
from tinynet.ir.tensor import Tensor, topological
from tinynet.ops.cross_entropy import one_hot_cross_entropy
from tinynet.ops.movement import index
from tinynet.ops.pointwise import divide, subtract
from tinynet.training.probabilities import output_semantics, skip_markers

_BINARY = ops.sigmoid, ops.softplus
_CATEGORICAL = ops.softmax, ops.log_softmax, one_hot_cross_entropy
_POSITION_DEPENDENT = index, ops.max, ops.concat, ops.reshape, ops.transpose


class OutputKind(Enum):
    """What a formula takes an output to be."""

    CLASS_LOGITS = auto()  # Scores that are normalised over the channels, as by a softmax.
    BINARY_LOGITS = auto()  # Scores that each go through a sigmoid, a softplus or an exponential.
    PROBABILITIES = auto()  # Values whose logarithm is taken.
    MARGINS = auto()  # Values whose sign is the class, as in a hinge loss.
    TARGETS = auto()  # Estimates of the targets, scored by their distance from them or their overlap with them.


def _kind_implied_by(nodes: list[Tensor]) -> OutputKind | None:
    used = {node.op for node in nodes}
    if not used.isdisjoint((*_BINARY, ops.exp)):
        return OutputKind.BINARY_LOGITS
    return OutputKind.PROBABILITIES if ops.log in used else None


class LossGraph:
    """The ops from an output and a target to `terms`, and which of them depend on each of the two."""

    def __init__(self, terms: Tensor, output: Tensor, target: Tensor) -> None:
        self.output, self.target = output, target
        self.nodes = topological([terms], {output, target})
        self.from_output, self.from_target = {output}, {target}
        for node in self.nodes:
            for derived in (self.from_output, self.from_target):
                if not derived.isdisjoint(node.inputs):
                    derived.add(node)

    def output_kind(self) -> OutputKind:
        """Classify the formula, first by the ops that it applies to the output alone and then by all the others."""
        output_only = [node for node in self.nodes if node in self.from_output and node not in self.from_target]
        sums_exponentials = any(node.op is ops.sum and node.inputs[0].op is ops.exp for node in output_only)
        if sums_exponentials or any(node.op in _CATEGORICAL for node in self.nodes):
            return OutputKind.CLASS_LOGITS
        if kind := _kind_implied_by(output_only):
            return kind
        if any(map(self._is_residual, self.nodes)):
            return OutputKind.TARGETS
        if kind := _kind_implied_by([node for node in self.nodes if node in self.from_output]):
            return kind
        joint = [node for node in self.nodes if node in self.from_output and node in self.from_target]
        has_hinge = any(node.op in (ops.relu, ops.maximum, ops.clip) for node in joint)
        is_ratio = any(node.op is divide and node.inputs[1] in self.from_output for node in self.nodes)  # As in Dice.
        return OutputKind.MARGINS if has_hinge and not is_ratio else OutputKind.TARGETS

    def _is_residual(self, node: Tensor) -> bool:
        """Return whether a node is the difference of a function of the output and a function of the target."""
        sides = {(x in self.from_output, x in self.from_target) for x in node.inputs}
        return node.op is subtract and sides == {(True, False), (False, True)}

    def broadcasts_target(self) -> bool:
        """Return whether the formula compares every output value with the same narrow target in the same way.

        That happens when a formula for full targets is given labels by mistake. One that broadcasts on purpose, such as
        a quantile loss, treats the values differently, through a constant for each, an index or a maximum.
        """
        if any(node.op in _POSITION_DEPENDENT or (not node.inputs and node.size > 1) for node in self.nodes):
            return False
        return any(
            x in self.from_target and x not in self.from_output and x.size < node.size
            for node in self.nodes
            if node in self.from_output
            for x in node.inputs
        )

    def squashes_probabilities(self) -> bool:
        """Return whether the formula treats the results of the model's final sigmoid as logits."""
        direct = any(
            node.op in _BINARY and skip_markers(node.inputs[0]) is skip_markers(self.output) for node in self.nodes
        )
        return direct and ops.sigmoid in output_semantics(self.output).activations
