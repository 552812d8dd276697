"""A program: one whole step, as a back end receives it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tinynet.ir.tensor import Op, Tensor, constant, input_, topological
from tinynet.ir.variable import Variable
from tinynet.ops.reductions import batch_size
from tinynet.passes.lower import Expansions, lower

_NODE_BYTES = 600  # measured with tracemalloc, with what a planner notes about each node


@dataclass(frozen=True, eq=False)
class Program:
    """Feed a batch to `inputs`, compute `outputs`, and then give each variable in `updates` its new value.

    Every tensor sees the variables as they were when the step began. If any value in `checked` is not finite, no
    update of this step or of a later one in the same run is applied.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    checked: tuple[Tensor, ...] = ()
    updates: Mapping[Variable, Tensor] = field(default_factory=dict)

    @property
    def roots(self) -> tuple[Tensor, ...]:
        return (*self.outputs, *self.checked, *self.updates.values())

    @cached_property
    def nodes(self) -> list[Tensor]:
        """Every tensor of the step, inputs first."""
        nodes = topological([*self.inputs, *self.roots])
        if sum(node.op is input_ for node in nodes) != len(self.inputs):
            raise ValueError("the result depends on an Input that is not one of the given inputs")
        return nodes

    @cached_property
    def variables(self) -> list[Variable]:
        """Those that the step reads or writes."""
        return list(dict.fromkeys([*(node for node in self.nodes if isinstance(node, Variable)), *self.updates]))

    @cached_property
    def separable(self) -> bool:
        """Whether, once lowered, each sample's outputs depend on that sample alone, so that any batching will do."""
        mixes = (n.op is batch_size or (not n.batched and any(x.batched for x in n.inputs)) for n in self.nodes)
        return not self.updates and all(y.batched for y in self.outputs) and not any(mixes)

    @cached_property
    def nbytes(self) -> int:
        """Roughly the memory of the graph and its constants. Variables belong to the model, so they do not count."""
        constants = sum(node.attrs["value"].nbytes for node in self.nodes if node.op is constant)
        return _NODE_BYTES * len(self.nodes) + int(constants)

    def with_roots(self, roots: list[Tensor]) -> "Program":
        outputs, checked = len(self.outputs), len(self.outputs) + len(self.checked)
        updates = dict(zip(self.updates, roots[checked:], strict=True))
        return Program(self.inputs, tuple(roots[:outputs]), tuple(roots[outputs:checked]), updates)

    def lower(self, keep: Container[Op[...]] = (), expansions: Expansions | None = None) -> "Program":
        """The same step in primitive ops, apart from the composites in `keep`."""
        return self.with_roots(lower(self.roots, keep, expansions))
