"""`Stream`: running a causal model on a sequence as it arrives.

A chunk's program is the model's, with one more input and one more output: a vector that holds the states of all scans
and the recent inputs of all convolutions. Its layout is the same for every chunk length.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tinynet._util.cache import PlanCache
from tinynet.backends.base import Data, Executable, NonFiniteError
from tinynet.inference.inference_graph import Inference
from tinynet.inference.input_checks import check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.ir import locks
from tinynet.ir.rewrite import Match, Rule, apply_rules, substitute
from tinynet.ir.tensor import Array, Shape, Spec, Tensor, scalar, topological
from tinynet.layers.network import user_layers_in, variables_in
from tinynet.layers.tracing import Input, layer_output
from tinynet.model.causality import LAST_AXIS, CausalGraph
from tinynet.ops.convolution import gather
from tinynet.ops.integer import quantize
from tinynet.ops.movement import concat, reshape
from tinynet.ops.pointwise import broadcast, broadcast_like, where
from tinynet.ops.scan import scan_final, scan_loop, scan_sequence, scan_state, states_of
from tinynet.serialization.serialize import is_plain_model
from tinynet.serialization.traced_layer import specs_of, trace_of
from tinynet.serialization.values import is_built_in

if TYPE_CHECKING:
    from tinynet.training.user_layers import UserLayerMonitor


def _starts_at_zero(state: Tensor) -> bool:
    (initial,) = state.inputs
    while initial.op is broadcast:
        (initial,) = initial.inputs
    return scalar(initial) == 0


def _carried_shapes(node: Tensor, graph: CausalGraph) -> list[Shape]:
    """The shapes of what a node carries from chunk to chunk. A scan may also need to know whether it has begun."""
    if node.op is scan_loop:
        states = states_of(node)
        begun_flag: list[Shape] = [] if all(map(_starts_at_zero, states)) else [()]
        return [state.shape for state in states] + begun_flag
    if node.op is gather and graph.timings.get(node) == LAST_AXIS:
        history = node.attrs["geometry"].axes[-1].offset
        return [(*node.inputs[0].shape[:-1], history)] if history else []
    return []


class _StateThreading:
    """Rewrites a causal graph so that it reads `state`, which is zero at first, and also gives `next_state`."""

    def __init__(self, graph: CausalGraph) -> None:
        shapes = {node: _carried_shapes(node, graph) for node in topological(graph.outputs)}
        size = sum(math.prod(shape) for own in shapes.values() for shape in own)
        self.state = Input(max(size, 1))
        self._carried: dict[Tensor, list[Tensor]] = {}
        start = 0
        for node, own in shapes.items():
            for shape in own:
                part = self.state[start : start + math.prod(shape)]
                self._carried.setdefault(node, []).append(reshape(part, shape=shape))
                start += part.size
        self._next: dict[Tensor, list[Tensor]] = {}
        self._new_states: dict[Tensor, dict[Tensor, Tensor]] = {}  # by new loop

        def carries(match: Match) -> bool:
            return match.original in self._carried

        rules = [
            Rule("continue_convolution", (gather,), self._continue_convolution, carries),
            Rule("continue_scan", (scan_loop,), self._continue_scan, carries),
            Rule("follow_scan", (scan_sequence,), self._follow_scan),
        ]
        self.outputs = apply_rules("thread_state", graph.outputs, rules)
        parts = [reshape(part, shape=(-1,)) for node in self._carried for part in self._next[node]]
        self.next_state = concat(*parts) if parts else self.state

    def _continue_convolution(self, match: Match) -> Tensor:
        """The last inputs of the chunks before take the place of the padding."""
        (x, *weights), geometry = match.node.inputs, match.node.attrs["geometry"]
        (history,), axis = self._carried[match.original], geometry.axes[-1]
        joined = concat(history, x.inputs[0] if x.op is quantize else x, axis=-1)
        self._next[match.original] = [joined[..., axis.wide :]]
        geometry = geometry._replace(axes=(*geometry.axes[:-1], axis._replace(wide=joined.shape[-1], offset=0)))
        return gather(quantize(joined, **x.attrs) if x.op is quantize else joined, *weights, geometry=geometry)

    def _continue_scan(self, match: Match) -> Tensor:
        """The carried states take the place of the initial ones, except in the first chunk if those are not zero."""
        states, carried = states_of(match.node), self._carried[match.original]
        begun = carried[len(states) :]
        new_states = {
            state: scan_state(where(begun[0], value, state.inputs[0]) if begun else value, index=index)
            for index, (state, value) in enumerate(zip(states, carried, strict=False))
        }
        loop = match.node.with_inputs([match.node.inputs[0], *_with_states(match.node.inputs[1:], new_states)])
        self._new_states[loop] = new_states
        finals = [scan_final(loop, index=index) for index in range(len(states))]
        self._next[match.original] = finals + [broadcast_like(1.0, Spec((), True)) for _ in begun]
        return loop

    def _follow_scan(self, match: Match) -> Tensor:
        """A scan's sequence of results must read the same new states as its loop."""
        loop, value = match.node.inputs
        return scan_sequence(loop, *_with_states([value], self._new_states.get(loop, {})))


def _with_states(values: Sequence[Tensor], states: dict[Tensor, Tensor]) -> list[Tensor]:
    """Values of a cell, on other states. Earlier scans are left alone, although they may use equal state nodes."""
    earlier = {node: node for node in topological(values) if node.op in (scan_sequence, scan_final)}
    return substitute(values, earlier | states)


def _check_own_layers(outputs: Sequence[Tensor]) -> None:
    for call in dict.fromkeys(node.attrs["call"] for node in topological(outputs) if node.op is layer_output):
        layer = call.layer
        if not (is_built_in(layer) or is_plain_model(layer) or trace_of(layer, specs_of(call.inputs)).any_size):
            raise ValueError(f"cannot stream this model: {layer.label} reads the sequence's length or fixes it")


def _checked_state_size(model: Model) -> int:
    """Return the length of one sequence's state vector, having checked that the model can be streamed."""
    if not all(x.shape for x in model.inputs):
        raise ValueError("cannot stream this model: each input must be a sequence, with time as its last axis")
    # With one step, looking along the sequence could not be told from looking at that step.
    inputs, outputs = model.trace([(*x.shape[:-1], max(x.shape[-1], 2)) for x in model.inputs])
    size = _StateThreading(CausalGraph(inputs, outputs)).state.size
    _check_own_layers(outputs)
    return size


def _user_layer_monitor(model: Model) -> "UserLayerMonitor | None":
    """Return what notices changes in the Python values that the model's user-defined layers read, if it has any."""
    if not user_layers_in(model.outputs):
        return None
    from tinynet.training.user_layers import UserLayerMonitor

    return UserLayerMonitor()


@dataclass(frozen=True, slots=True)
class _Bound:
    """An executable bound to arrays for one type of chunk. A step takes microseconds, so all checks would dominate."""

    key: Hashable
    run: Callable[[], None]
    chunk: Array
    state: Array
    outputs: Sequence[Array]
    next_state: Array


class Stream:
    """A causal model's place in a batch of sequences. `net.stream()` makes one.

    It uses the model's current weights at each `push`. One thread at a time may use it, but a model can have many.
    `copy.copy` gives a stream of the same model that continues from the same place on its own.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._variables = model, frozenset(variables_in(model.outputs))
        self._state_size: int | None = _checked_state_size(model)  # None once the model's formula has changed.
        self._user_layers = _user_layer_monitor(model)
        self._single_output = model.network.single_output
        self._executables: PlanCache[Executable] = PlanCache()
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy its own state and plans, since a bound executable keeps writing to the original's arrays."""
        return vars(self) | {
            "_state": None if self._state is None else self._state.copy(),
            "_state_size": None,
            "_user_layers": _user_layer_monitor(self._model),
            "_executables": PlanCache(),
            "_last_key": None,
            "_bound": None,
        }

    def reset(self) -> None:
        """Start new sequences. Their number may differ from before."""
        self._state: Array | None = None
        self._last_key: Hashable = None
        self._bound: _Bound | None = None

    def trace(self, shapes: Sequence[Shape]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The symbolic inputs and outputs for a chunk of these shapes. The last of each is the state."""
        inputs, outputs = self._model.trace(shapes)
        threaded = _StateThreading(CausalGraph(inputs, outputs))
        return (*inputs, threaded.state), (*threaded.outputs, threaded.next_state)

    def _compile(self, shapes: Sequence[Shape]) -> Executable:
        inference = Inference(*self.trace(shapes), self._model.inference_random_state)
        return self._model.backend.compile(inference.program())

    def _state_for(self, count: int) -> Array:
        """Return the state that the next chunk of `count` sequences starts from."""
        if self._state_size is None:
            self._state_size = _checked_state_size(self._model)
        if self._state is None:
            return np.zeros((count, self._state_size), np.float32)
        if self._state.shape[1] != self._state_size:
            raise ValueError("a layer has changed what it keeps from earlier steps; reset the stream first")
        return self._state

    def _prepare(self, arrays: Sequence[Array]) -> Executable:
        count, shapes = common_length(arrays), tuple(array.shape[1:] for array in arrays)
        if not count or len({shape[-1] for shape in shapes}) > 1:
            raise ValueError(f"a chunk needs samples, and one number of steps in all inputs, not {count} of {shapes}")
        if self._state is not None and len(self._state) != count:
            raise ValueError(f"the stream holds {len(self._state)} sequences, not {count}; reset it first")
        return self._executables.get((self._model.backend, shapes), lambda: self._compile(shapes), size=())

    def push(self, chunk: Any) -> Any:
        """Return the outputs for the next steps, given as (N, features, steps), or as a tuple for several inputs.

        They are what `predict` gives for those steps of the whole sequence. An output without a time axis, such as a
        last state, is that of the sequence so far. A push that raises an error leaves the stream as it was.
        """
        if self._user_layers is not None and self._user_layers.changed(self._model):
            self._executables, self._bound, self._state_size = PlanCache(), None, None
        key = (chunk.shape, chunk.dtype, self._model.backend) if type(chunk) is np.ndarray else None
        bound = self._bound
        if bound is None or key != bound.key or locks.queue:
            return self._checked_push(chunk, key)
        bound.chunk[...] = chunk
        try:
            bound.run()
        except NonFiniteError:
            return self._checked_push(chunk, key)  # which names the cause
        bound.state[...] = bound.next_state
        return bound.outputs[0].copy() if self._single_output else tuple([y.copy() for y in bound.outputs])

    def _checked_push(self, chunk: Any, key: Hashable) -> Any:
        """Push with all checks and the lock. After two chunks of one type in a row, bind an executable for more."""
        arrays = self._model.samples(chunk, "the chunk")
        executable, count = self._prepare(arrays), len(arrays[0])
        state = self._state_for(count)
        try:
            with locks.VariableLock(self._variables):
                *outputs, state = executable.run(Data([*arrays, state], count))
        except NonFiniteError:
            for array in arrays:
                check_finite(array, "the chunk")
            raise ValueError("the stream's state has grown to infinity or NaN; reset it") from None
        self._state, self._bound = state, None
        if key and key == self._last_key and arrays[0] is chunk:  # more chunks of this type are likely to follow
            inputs, results = [np.array(chunk, order="C"), state], [np.empty_like(y) for y in (*outputs, state)]
            self._bound = _Bound(key, executable.bind(inputs, results), inputs[0], state, results[:-1], results[-1])
        self._last_key = key
        return outputs[0] if self._single_output else tuple(outputs)
