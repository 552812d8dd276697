"""`predict`: compiling a model for the input shapes at hand, caching the result and running it."""

from collections.abc import Hashable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.cache import PlanCache
from tinynet._util.checks import check_int
from tinynet.backends.base import Data, Executable, NonFiniteError
from tinynet.inference.inference_graph import Inference
from tinynet.inference.input_checks import check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.inference.step_vectors import find_step_vectors
from tinynet.inference.tiled_inference import TiledExecutable, TilePlan, plan_tiles
from tinynet.ir import locks
from tinynet.ir.tensor import Array, Shape, tracing
from tinynet.ir.variable import VariableSet
from tinynet.layers.network import Network, user_layers_in, variables_in
from tinynet.passes.program import Program


def trace_inference(model: Model, shapes: Sequence[Shape]) -> Inference:
    """Trace a model in inference mode, bypassing its cache."""
    return Inference(*model.trace(shapes), model.inference_random_state)


def plan_inference(model: Model, inference: Inference) -> tuple[Program, TilePlan | None]:
    """Return the program of an inference graph, and how to tile it if its samples are large."""
    program = inference.program()
    return program, plan_tiles(program, lambda shapes: trace_inference(model, shapes).program(), model.tile_limits)


def compile_inference(model: Model, inference: Inference) -> Executable:
    """Compile an inference graph on the model's back end."""
    program, tiling = plan_inference(model, inference)
    if tiling is None:
        return model.backend.compile(program)
    return TiledExecutable(program, tiling, model.backend.compile(tiling.program))


class _LastCall(NamedTuple):
    """The executable of the latest `predict`, and what must be the same for the next call to reuse it."""

    key: Hashable = None
    executable: Executable | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LastCall, ()  # An executable belongs to one model in one process, so a copy starts without.


class Predictor:
    """Runs one model's network for inference, and caches its plans.

    The methods take the model as an argument. Keeping it here would make a reference cycle, and a dropped model would
    hold its workspaces until the next garbage collection.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._variables = VariableSet(variables_in(network.outputs))
        self._has_user_layers = bool(user_layers_in(network.outputs))
        self.step_vectors = find_step_vectors(network.outputs)
        self.clear()

    def clear(self) -> None:
        """Drop all plans, so that the next prediction traces the model again."""
        self._inferences: PlanCache[Inference] = PlanCache()
        self._last_call = _LastCall()

    def between_steps(self, *, writing: bool = False) -> locks.VariableLock:
        """Return a context in which no other thread trains the model nor, if `writing`, uses it at all."""
        return locks.VariableLock(self._variables, self._variables if writing else frozenset())

    def inference(self, model: Model, shapes: tuple[Shape, ...]) -> Inference:
        """Return the cached inference graph for these sample shapes."""
        return self._inferences.get(shapes, lambda: trace_inference(model, shapes))

    def predict(self, model: Model, x: Any, batch_size: int | None) -> Any:
        """Return the outputs for `x`, computed from weights that all belong to the same training step."""
        if tracing.get() is not None:
            # A loss that is being traced may call `predict` to compute a constant, which must stay out of its trace.
            return Context().run(self.predict, model, x, batch_size)
        if self._has_user_layers:
            model.drop_stale_plans()
        # A small network takes microseconds, so locking on each call would dominate. Run optimistically, and repeat
        # under the lock in the rare case that another thread trained the model meanwhile.
        variables = self._variables
        writes = variables.write_count
        if not (locks.queue and locks.being_written(variables)):
            result = self._run(model, x, batch_size)
            if not (locks.queue and locks.being_written(variables)) and writes == variables.write_count:
                return result
        with self.between_steps():
            return self._run(model, x, batch_size)

    def _run(self, model: Model, x: Any, batch_size: int | None) -> Any:
        is_plain_array = type(x) is np.ndarray and x.dtype.kind in "fu"
        key = (x.shape, model.backend, self._variables.write_count) if is_plain_array else None
        last_key, executable = self._last_call
        if key == last_key and executable:  # The shape checks and cache look-ups would give the same result again.
            arrays, count = [x], len(x)
        else:
            arrays = model.samples(x)
            count = common_length(arrays)
            inference = self.inference(model, tuple([array.shape[1:] for array in arrays]))
            if not count:
                empty = [np.empty((0, *y.shape), np.float32) for y in inference.outputs]
                return empty[0] if self.network.single_output else tuple(empty)
            executable = inference.executables.get(
                (model.backend, inference.folded()), lambda: compile_inference(model, inference), size=()
            )
            self._last_call = _LastCall(key, executable if key and arrays[0] is x else None)
        if batch_size is not None:
            batch_size = check_int(batch_size, "batch_size")
        try:
            outputs: list[Array] = executable.run(Data(arrays, count), batch_size)
        except NonFiniteError:
            for array in arrays:
                check_finite(array, "x")  # This names the sample.
            raise
        return outputs[0] if self.network.single_output else tuple(outputs)
