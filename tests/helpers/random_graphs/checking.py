"""Training one random graph on one back end, and finding the first node at fault."""

import dataclasses

import numpy as np

import tinynet as tn
from tests.helpers.cpu_plans import FORCINGS, Forcing, forced
from tests.helpers.random_graphs.graphs import draw
from tests.helpers.random_graphs.oracle import Oracle
from tinynet.backends.cpu import CpuBackend

_ONE_THREAD = [Forcing(0, 1, 1, False), Forcing(0, 1, 1, True), Forcing(1, 1, 1, False), Forcing(2, 1, 1, True)]
_THREADED = FORCINGS[1:]
_THREADED_EVERY = 8  # seeds; many threads on tiny tensors are slow where cores are few


class OutOfRange(Exception):
    """The graph's true values come too near the end of float32's range to judge."""


def _with_forced_partition(seed, backend):
    """Graphs this small would always get one thread, so seeds take turns with the forced partitions."""
    turn, kind = divmod(seed, _THREADED_EVERY)
    if not isinstance(backend, CpuBackend) or kind > len(_ONE_THREAD):
        return backend
    return forced(backend, [*_ONE_THREAD, _THREADED[turn % len(_THREADED)]][kind])


def _state(program):
    return {variable: variable.value for variable in program.updates}


def _restore(state):
    for variable, value in state.items():
        variable.value = value


def _run(executable, problem, rows):
    return executable.run(tn.Data(problem.arrays, len(problem.arrays[0])), problem.batch, rows)


def _oracle(tensors, problem, rows):
    feeds = {x: array[rows] for x, array in zip(problem.program.inputs, problem.arrays, strict=True)}
    return Oracle(tensors, feeds, len(rows))


def _first_wrong_node(problem, rows, backend, state):
    """Nodes are read one at a time. Reading all at once would store them all, and so hide the faults of fusion."""
    program, numbers = problem.program, {node: number for number, node in enumerate(problem.program.nodes)}
    _restore(state)
    oracle = _oracle(program.nodes, problem, rows)
    for node in (node for node in program.nodes if node.inputs):
        _restore(state)
        exposed = dataclasses.replace(program, outputs=(*program.outputs, node), checked=(), updates={})
        value = _run(backend.compile(exposed), problem, rows)[-1]
        if complaint := oracle.complaint(numbers[node], value if node.batched else value[0, ...]):
            arguments = ", ".join(f"#{numbers[x]} {x.op.name} {x.shape}" for x in node.inputs)
            return f"the first wrong node is #{numbers[node]} {node.op.name}({arguments}) {node.shape}: {complaint}"
    return "each node is right when it is read on its own"


def _step_fault(executable, problem, rows):
    program = problem.program
    oracle = _oracle([*program.outputs, *program.updates.values()], problem, rows)
    if not oracle.in_range:
        raise OutOfRange
    try:
        results = _run(executable, problem, rows)
    except tn.NonFiniteError:
        return "the step is not finite"
    values = [r if y.batched else r[0, ...] for y, r in zip(program.outputs, results, strict=True)]
    values += [variable.value for variable in program.updates]
    names = [f"output {n}" for n in range(len(results))] + [f"the new {v.name}" for v in program.updates]
    for position, (name, value) in enumerate(zip(names, values, strict=True)):
        if complaint := oracle.complaint(position, value):
            return f"{name}: {complaint}"
    return None


def _training_fault(problem, backend):
    """Each step is judged from the state that the back end began it with, so that errors do not build up."""
    program, executable = problem.program, backend.compile(problem.program)
    order, start = np.arange(len(problem.arrays[0]))[::-1].copy(), _state(program)
    for step, rows in enumerate(np.split(order, [problem.batch]), 1):
        state = _state(program)
        if fault := _step_fault(executable, problem, rows):
            return f"step {step}: {fault}; {_first_wrong_node(problem, rows, backend, state)}"
    end = _state(program)
    _restore(start)
    _run(executable, problem, order)
    differing = [v.name for v, value in end.items() if not np.array_equal(v.value, value)]
    return f"two steps in one call give another {differing[0]} than in two calls" if differing else None


def faults(seed, backends):
    """A line for each back end that trains the graph of `seed` wrongly. Raises `OutOfRange` if there is no telling."""
    problem, found = draw(seed), []
    start = _state(problem.program)
    for backend in backends:
        _restore(start)
        if fault := _training_fault(problem, _with_forced_partition(seed, backend)):
            found.append(f"seed {seed} on {backend.description}, {fault}")
    return found
