"""The rewrite engine, through which every pass rebuilds a graph.

Input: the outputs of a graph, and either one function for all nodes (`rewrite`) or named rules (`apply_rules`).
Output: the corresponding outputs of the new graph.
Invariant: tensors are immutable, so the old graph stays valid. A node whose inputs are unchanged, and that nothing
replaces, is shared by both graphs.
Method: bottom-up term rewriting on a DAG, optionally with common subexpression elimination by value numbering.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinynet.ir.tensor import Op, Tensor, input_, topological
from tinynet.ir.variable import variable
from tinynet.ir.verify import report_pass

_PLAIN_TYPES = {int, float, bool, str}


def rewrite(
    outputs: Sequence[Tensor], visit: Callable[[Tensor], Tensor], given: Mapping[Tensor, Tensor] | None = None
) -> list[Tensor]:
    """Rebuild a graph, inputs first. `visit` receives each node on its new inputs and returns what replaces it.

    The nodes in `given` are replaced by their values, and neither they nor their inputs are visited.
    """
    rebuilt = dict(given or {})
    for node in topological(outputs, rebuilt):
        rebuilt[node] = visit(node.with_inputs([rebuilt[x] for x in node.inputs]))
    return [rebuilt[output] for output in outputs]


def substitute(outputs: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The same graph with each key of `replacements` replaced by its value."""
    return rewrite(outputs, lambda node: node, replacements)


def consumers(nodes: Iterable[Tensor]) -> defaultdict[Tensor, list[Tensor]]:
    """For each tensor, those of `nodes` that read it. A node that reads it twice is listed twice."""
    found = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            found[x].append(node)
    return found


class Uses:
    """Where each tensor of a graph is used: as an input of other nodes, or as an output of the graph."""

    def __init__(self, outputs: Iterable[Tensor], nodes: Iterable[Tensor] | None = None) -> None:
        """`nodes` saves a walk where the caller already has the graph in topological order."""
        outputs = list(outputs)
        self._outputs = set(outputs)
        self._consumers = consumers(topological(outputs) if nodes is None else nodes)

    def consumers(self, x: Tensor) -> Sequence[Tensor]:
        """The nodes that read `x`, in topological order, once for each time that they read it."""
        return self._consumers.get(x, ())

    def is_output(self, x: Tensor) -> bool:
        """Whether `x` is an output of the graph."""
        return x in self._outputs

    def count(self, x: Tensor) -> int:
        """How often `x` is read by a node, plus one if it is an output."""
        return len(self.consumers(x)) + self.is_output(x)

    def only_consumer(self, x: Tensor) -> Tensor | None:
        """The node that holds the one use of `x`, which may therefore absorb it. An output has no such node."""
        readers = self.consumers(x)
        return readers[0] if len(readers) == 1 and not self.is_output(x) else None


@dataclass(slots=True, eq=False)
class Match:
    """A node that is offered to a rule."""

    node: Tensor  # on its rewritten inputs
    original: Tensor  # the same node before its inputs were rewritten
    rewriter: "_Rewriter"

    @property
    def uses(self) -> Uses:
        """The uses in the graph as it was before the pass, so ask it about `original` and the inputs of that."""
        return self.rewriter.uses

    def is_only_consumer(self, position: int = 0) -> bool:
        """Whether, before the pass, nothing else used this node's input at `position`.

        It is False for a node that a rule has made, because the uses of such nodes are not counted.
        """
        return self.uses.only_consumer(self.original.inputs[position]) is self.original


@dataclass(frozen=True)
class Rule:
    """One named rewrite: a node whose op is in `ops`, and that meets `condition`, becomes `replacement(match)`.

    A replacement of None declines the node, so that later rules see it. Returning `match.node` keeps it as it is and
    hides it from later rules.
    """

    name: str
    ops: Container[Op[...]]
    replacement: Callable[[Match], Tensor | None]
    condition: Callable[[Match], bool] | None = None


@dataclass(frozen=True)
class OpsWhere:
    """The ops that pass a test, as the pattern of a rule. The engine asks once a pass about each op."""

    test: Callable[[Op[...]], bool]

    def __contains__(self, op: object) -> bool:
        return isinstance(op, Op) and self.test(op)


def rule(
    ops: Op[...] | Container[Op[...]], when: Callable[[Match], bool] | None = None
) -> Callable[[Callable[[Match], Tensor | None]], Rule]:
    """Decorate a replacement function to make it a `Rule` of the same name, for one op or several."""

    def decorate(replacement: Callable[[Match], Tensor | None]) -> Rule:
        return Rule(replacement.__name__, (ops,) if isinstance(ops, Op) else ops, replacement, when)

    return decorate


class _Rewriter:
    """The state of one call of `apply_rules`."""

    def __init__(self, outputs: Sequence[Tensor], rules: Sequence[Rule], fixpoint: bool, merge_equal: bool) -> None:
        self._outputs = outputs
        self._rules = rules
        self._fixpoint = fixpoint
        self._merge_equal = merge_equal
        self._rules_by_op: dict[Op[...], list[Rule]] = {}
        self._rebuilt: dict[Tensor, Tensor] = {}
        self._by_value: dict[Hashable, Tensor] = {}

    @cached_property
    def uses(self) -> Uses:
        return Uses(self._outputs)

    def run(self, roots: Sequence[Tensor]) -> list[Tensor]:
        rebuilt = self._rebuilt
        for original in topological(roots, rebuilt):
            node = original.with_inputs([rebuilt[x] for x in original.inputs]) if original.inputs else original
            # Two inputs or variables of one shape look alike, but hold different values.
            if self._merge_equal and node.op is not input_ and node.op is not variable:
                key: tuple[Hashable, ...] = (node.op, node.inputs)
                if node.attrs:
                    key += tuple(map(hashable_attr, node.attrs.values()))
                result = self._by_value.get(key)
                if result is None:
                    result = self._by_value[key] = self._replace(node, original)
            else:
                result = self._replace(node, original)
            rebuilt[original] = result
            if self._fixpoint:
                rebuilt[result] = result  # no rule applies to it any more
        return [rebuilt[root] for root in roots]

    def _replace(self, node: Tensor, original: Tensor) -> Tensor:
        """What the first rule that accepts `node` makes of it."""
        rules = self._rules_by_op.get(node.op)
        if rules is None:
            rules = self._rules_by_op[node.op] = [each for each in self._rules if node.op in each.ops]
        if not rules:
            return node
        match = Match(node, original, self)
        for each in rules:
            if each.condition is None or each.condition(match):
                result = each.replacement(match)
                if result is None:
                    continue
                if not self._fixpoint or result is node:
                    return result
                return self._rebuilt[result] if result in self._rebuilt else self.run([result])[0]
        return node


def apply_rules(
    name: str, outputs: Sequence[Tensor], rules: Sequence[Rule], *, fixpoint: bool = False, merge_equal: bool = False
) -> list[Tensor]:
    """Run the pass `name`: offer each node, inputs first, to `rules` in their order, until one accepts it.

    By default this is a single pass, in which replacements are final. With `fixpoint` they are rewritten in turn until
    no rule applies, so the rules must not undo each other. With `merge_equal`, nodes that have the same op, inputs and
    attributes become one. The result is reported to `ir.verify.observe_passes`.
    """
    results = _Rewriter(outputs, rules, fixpoint, merge_equal).run(outputs)
    report_pass(name, results)
    return results


def expand(node: Tensor) -> Tensor:
    """A composite node, built from the ops that define it."""
    result = node.op.rule(*node.inputs, **node.attrs)
    assert isinstance(result, Tensor)
    return result


def hashable_attr(value: object) -> Hashable:
    """A key that is equal for equal attributes, including arrays and lists."""
    if type(value) in _PLAIN_TYPES:  # by far the commonest case
        return value
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, list) or type(value) is tuple:  # named tuples, such as a geometry, are hashable already
        return tuple(map(hashable_attr, value))
    return value


def fingerprint(outputs: Sequence[Tensor]) -> Hashable:
    """A key that is equal for graphs that apply the same ops, with the same attributes, to the same variables."""
    positions = {node: position for position, node in enumerate(topological(outputs))}

    def describe(node: Tensor) -> Hashable:
        if node.op is variable:
            return node
        return node.op, *map(positions.get, node.inputs), *node.attrs, *map(hashable_attr, node.attrs.values())

    return tuple(map(describe, positions)), tuple(map(positions.get, outputs))
