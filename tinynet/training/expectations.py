"""What the traced formula of a loss or metric shows about the output and the target that it expects."""

from enum import Enum, auto

from tinynet import ops
from tinynet.ir.tensor import Tensor, topological
from tinynet.ops.movement import index
from tinynet.ops.pointwise import divide, subtract
from tinynet.training.losses import one_hot_cross_entropy
from tinynet.training.probabilities import ending, past_marks

_BINARY = ops.sigmoid, ops.softplus
_CATEGORICAL = ops.softmax, ops.log_softmax, one_hot_cross_entropy
_TELL_VALUES_APART = index, ops.max, ops.concat, ops.reshape, ops.transpose


class Expects(Enum):
    """What a formula takes an output for."""

    CLASS_LOGITS = auto()  # scores that compete over the channels
    BINARY_LOGITS = auto()
    PROBABILITIES = auto()  # it takes their logarithm
    MARGINS = auto()  # their sign is the class, as in a hinge loss
    TARGETS = auto()  # it measures their distance from the targets, or their overlap with them


class TracedTerms:
    """The ops from an output and a target to `terms`."""

    def __init__(self, terms: Tensor, output: Tensor, target: Tensor) -> None:
        self.output, self.target = output, target
        self.nodes = topological([terms], {output, target})
        self.of_output, self.of_target = {output}, {target}
        for node in self.nodes:
            for derived in (self.of_output, self.of_target):
                if not derived.isdisjoint(node.inputs):
                    derived.add(node)

    def expects(self) -> Expects:
        alone = [node for node in self.nodes if node in self.of_output and node not in self.of_target]
        used = {node.op for node in alone}
        sums_exponentials = any(node.op is ops.sum and node.inputs[0].op is ops.exp for node in alone)
        if sums_exponentials or any(node.op in _CATEGORICAL for node in self.nodes):
            return Expects.CLASS_LOGITS
        if not used.isdisjoint((*_BINARY, ops.exp)):
            return Expects.BINARY_LOGITS
        if ops.log in used:
            return Expects.PROBABILITIES
        for node in self.nodes:
            if node.op is subtract:
                sides = {(x in self.of_output, x in self.of_target) for x in node.inputs}
                if sides == {(True, False), (False, True)}:
                    return Expects.TARGETS
        used = {node.op for node in self.nodes if node in self.of_output}
        if not used.isdisjoint((*_BINARY, ops.exp)):
            return Expects.BINARY_LOGITS
        if ops.log in used:
            return Expects.PROBABILITIES
        bends = (ops.relu, ops.maximum, ops.clip)
        hinged = any(n.op in bends and n in self.of_output and n in self.of_target for n in self.nodes)
        overlap = any(n.op is divide and n.inputs[1] in self.of_output for n in self.nodes)
        return Expects.MARGINS if hinged and not overlap else Expects.TARGETS

    def broadcasts_target(self) -> bool:
        """Whether it holds every value of the output against the same narrow target in the same way.

        That is a formula for full targets given labels. One that means to, such as a quantile loss, has something
        that tells the values apart: a constant for each, an index or a maximum.
        """
        if any(node.op in _TELL_VALUES_APART or (not node.inputs and node.size > 1) for node in self.nodes):
            return False
        return any(
            x in self.of_target and x not in self.of_output and x.size < node.size
            for node in self.nodes
            if node in self.of_output
            for x in node.inputs
        )

    def squashes_probabilities(self) -> bool:
        """Whether it takes the results of a final sigmoid for logits."""
        direct = any(
            node.op in _BINARY and past_marks(node.inputs[0]) is past_marks(self.output) for node in self.nodes
        )
        return direct and ops.sigmoid in ending(self.output).activations
