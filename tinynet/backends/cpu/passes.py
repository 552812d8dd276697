"""Rewrites of a program that suit the CPU kernels."""

import dataclasses
import math

from tinynet.graph.convolution import gather, scatter
from tinynet.graph.fusion import storage
from tinynet.graph.pointwise import maximum, minimum
from tinynet.graph.program import Program
from tinynet.graph.reductions import sum_
from tinynet.graph.rewrite import consumers
from tinynet.graph.tensor import Tensor, input_, scalar


def _checkable(x: Tensor) -> Tensor:
    """Kernels check inputs and unbatched tensors. This sum is NaN if any value is not finite."""
    return sum_(x * 0.0, batch=True) if x.batched and storage(x).op is not input_ else x


def _fuse_clamps(program: Program) -> Program:
    """A ReLU or clip right after a linear op becomes its `bounds`, applied while the sums are in registers."""
    users, roots = consumers(program.nodes), set(program.roots)
    done: dict[Tensor, Tensor] = {}
    for node in program.nodes:
        done[node] = node.with_inputs([done[x] for x in node.inputs])
        if node.op in (maximum, minimum) and (bound := scalar(node.inputs[1])) is not None:
            source, linear = node.inputs[0], done[node.inputs[0]]
            if (
                linear.op in (gather, scatter)
                and len(users[source]) == 1
                and source not in roots
                and source.spec == node.spec
            ):
                limit = max if node.op is maximum else min
                bounds = tuple(limit(edge, bound) for edge in linear.attrs.get("bounds", (-math.inf, math.inf)))
                done[node] = Tensor(linear.op, linear.inputs, linear.attrs | {"bounds": bounds}, *linear.spec)
    return program.with_roots([done[root] for root in program.roots])


def prepare(program: Program) -> Program:
    program = dataclasses.replace(program, checked=tuple(map(_checkable, program.checked)))
    return _fuse_clamps(program.lower())
