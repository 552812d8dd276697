"""A model's graph in inference mode, for one set of input shapes."""

from collections.abc import Sequence
from functools import cached_property

from tinynet._util.cache import Footprint, PlanCache, total
from tinynet.backends.base import Executable
from tinynet.backends.indexed import IndexChecks
from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import Variable, VariableSet
from tinynet.layers.tracing import strip_layer_marks
from tinynet.passes.fold_batch_norm import fold_batch_norms, foldable_batch_norms, folds_accurately
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import RandomState, resolve_modes


class Inference:
    """A traced graph with its modes resolved for inference, and the executables compiled from it.

    `updates` advances the random state, if the graph draws random numbers at inference.
    """

    def __init__(self, inputs: tuple[Tensor, ...], outputs: Sequence[Tensor], random_state: RandomState) -> None:
        self.inputs = inputs
        self.outputs, self.updates = resolve_modes(strip_layer_marks(outputs), random_state, training=False)
        self.executables: PlanCache[Executable] = PlanCache()
        self._foldable = foldable_batch_norms(self.outputs)
        self._folded: tuple[Tensor, ...] = ()
        self._norm_variables = VariableSet(x for norm in self._foldable for x in norm.inputs if isinstance(x, Variable))
        self._writes_seen = -1

    def folded(self) -> tuple[Tensor, ...]:
        """Return the batch norms whose current statistics can be folded into the preceding op without loss."""
        if self._writes_seen != (writes := self._norm_variables.write_count):
            self._writes_seen, self._folded = writes, tuple(filter(folds_accurately, self._foldable))
        return self._folded

    def program(self) -> Program:
        """Return the program of `predict`, which also checks that its inputs are finite."""
        outputs = fold_batch_norms(self.outputs, self.folded())
        return Program(self.inputs, tuple(outputs), self.inputs, self.updates)

    @cached_property
    def index_checks(self) -> IndexChecks:
        """The range checks for the ids among the inputs."""
        return IndexChecks(self.inputs, topological(self.outputs))

    @cached_property
    def _graph_bytes(self) -> int:
        return Program(self.inputs, tuple(self.outputs)).nbytes

    def footprint(self) -> Footprint:
        """Return the memory held by the graph and its executables."""
        return total([Footprint(self._graph_bytes), self.executables.footprint()])

    def release(self) -> None:
        """Free the executables' workspaces."""
        self.executables.release()
