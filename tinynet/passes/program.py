"""`Program`: one whole step of training or inference, as a back end receives it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tinynet.ir.printing import Names, format_graph
from tinynet.ir.rewrite import Rule, Uses, apply_rules
from tinynet.ir.tensor import Op, Tensor, constant, input_, topological
from tinynet.ir.variable import Variable
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.reductions import batch_size
from tinynet.passes.lower import Expansions, lower

_BYTES_PER_NODE = 600  # measured with tracemalloc, including what a planner records about each node


@dataclass(frozen=True, eq=False)
class Program:
    """Feed a batch to `inputs`, compute `outputs`, and then give each variable in `updates` its new value.

    Every tensor sees the variables as they were when the step began. If any value in `checked` is not finite, no
    update of this step or of a later one in the same run is applied. `str(program)` lists its ops.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    checked: tuple[Tensor, ...] = ()
    updates: Mapping[Variable, Tensor] = field(default_factory=dict)

    @property
    def roots(self) -> tuple[Tensor, ...]:
        """The tensors that a step must compute: the outputs, the checked tensors and the variables' new values."""
        return (*self.outputs, *self.checked, *self.updates.values())

    @cached_property
    def nodes(self) -> list[Tensor]:
        """Every tensor of the step, in topological order."""
        nodes = topological([*self.inputs, *self.roots])
        if sum(node.op is input_ for node in nodes) != len(self.inputs):
            raise ValueError("the result depends on an Input that is not one of the given inputs")
        return nodes

    @cached_property
    def variables(self) -> list[Variable]:
        """The variables that the step reads or writes."""
        read = [node for node in self.nodes if isinstance(node, Variable)]
        return list(dict.fromkeys([*read, *self.updates]))

    @cached_property
    def separable(self) -> bool:
        """Whether each sample's outputs depend on that sample alone, so that any batch size gives the same results.

        Ask this of a lowered program, because a composite can hide a sum over the batch.
        """
        if self.updates or not all(y.batched for y in self.outputs):
            return False
        return not any(map(mixes_samples, self.nodes))

    @cached_property
    def nbytes(self) -> int:
        """An estimate of the memory of the graph and its constants. Variables belong to the model, and do not count."""
        constant_bytes = sum(node.attrs["value"].nbytes for node in self.nodes if node.op is constant)
        return _BYTES_PER_NODE * len(self.nodes) + int(constant_bytes)

    def uses(self) -> Uses:
        """Where each tensor is used. Every root counts as an output."""
        return Uses(self.roots, self.nodes)

    def with_roots(self, roots: Sequence[Tensor]) -> "Program":
        """The same step with other tensors in the places of `self.roots`."""
        outputs_end = len(self.outputs)
        checked_end = outputs_end + len(self.checked)
        updates = dict(zip(self.updates, roots[checked_end:], strict=True))
        return Program(self.inputs, tuple(roots[:outputs_end]), tuple(roots[outputs_end:checked_end]), updates)

    def apply_rules(self, name: str, rules: Sequence[Rule], *, fixpoint: bool = False) -> "Program":
        """The same step after the pass `name`; see `ir.rewrite.apply_rules`."""
        return self.with_roots(apply_rules(name, self.roots, rules, fixpoint=fixpoint))

    def lower(
        self, keep: Container[Op[...]] = (), expansions: Expansions | None = None, rules: Sequence[Rule] = ()
    ) -> "Program":
        """The same step in primitive ops, apart from the composites in `keep`; see `passes.lower.lower`."""
        return self.with_roots(lower(self.roots, keep, expansions, rules))

    def names(self) -> Names:
        """The names that `str(self)` gives its tensors, for a back end that describes its plan in the same terms."""
        return Names(self.nodes)

    def __str__(self) -> str:
        names = self.names()
        lines = format_graph(self.nodes, names).splitlines()
        if self.checked:
            lines.append("check " + ", ".join(names[x] for x in self.checked))
        lines += [f"update {names[variable]} = {names[value]}" for variable, value in self.updates.items()]
        if self.outputs:
            lines.append("return " + ", ".join(names[y] for y in self.outputs))
        return "\n".join(lines)


def mixes_samples(node: Tensor) -> bool:
    """Whether a node reduces over the batch, reads its size, or moves samples along it."""
    return node.op in (batch_size, roll_batch) or (not node.batched and any(x.batched for x in node.inputs))
