"""`predict`: compiling a model for the input shapes at hand, caching the result and running it."""

from collections.abc import Callable, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tinynet._util.cache import Cache, PlanCache
from tinynet._util.checks import check_int
from tinynet.backends.base import Backend, Data, Executable, NonFiniteError
from tinynet.inference.free_inputs import find_free_inputs
from tinynet.inference.inference_graph import Inference
from tinynet.inference.input_checks import check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.inference.tiled_inference import TiledExecutable, TilePlan, largest_sample, plan_tiles
from tinynet.ir import locks
from tinynet.ir.tensor import Array, Shape, tracing
from tinynet.ir.variable import VariableSet
from tinynet.layers.network import Network, user_layers_in, variables_in
from tinynet.passes.program import Program

if TYPE_CHECKING:
    from tinynet.inference.any_size import AnySizePlan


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


def _plan_any_size(model: Model, shapes: tuple[Shape, ...]) -> "AnySizePlan":
    from tinynet.inference.any_size import AnySizePlan

    def fits_memory(inference: Inference) -> bool:
        program, tiling = plan_inference(model, inference)
        return tiling is not None or largest_sample(program) <= model.tile_limits.max_untiled_elements

    return AnySizePlan(tuple(x.shape for x in model.inputs), shapes, model.inference, fits_memory)


class _LastCall(NamedTuple):
    """The function that repeats the latest `predict` on another array, and what must be the same for it to serve."""

    shape: Shape | None = None
    dtype: np.dtype[Any] | None = None
    batch_size: int | None = None
    backend: Backend | None = None
    writes: int = -1  # to the model's variables
    run: Callable[[Array], list[Array]] | None = None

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
        self.free_inputs = find_free_inputs(network.outputs)
        self.clear()

    def clear(self) -> None:
        """Drop all plans, so that the next prediction traces the model again."""
        self._inferences: PlanCache[Inference] = PlanCache()
        self._any_size_plans: Cache[AnySizePlan] = Cache()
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
        if batch_size is not None:
            batch_size = check_int(batch_size, "batch_size")
        # A small network takes microseconds, so locking on each call would dominate. Run optimistically, and repeat
        # under the lock in the rare case that another thread trained the model meanwhile.
        variables, outputs = self._variables, None
        writes = variables.write_count
        try:
            if not (locks.queue and locks.being_written(variables)):
                shape, dtype, size, backend, last_writes, repeat = self._last_call
                is_same_call = size == batch_size and backend is model.backend and last_writes == writes
                if repeat and is_same_call and type(x) is np.ndarray and x.shape == shape and x.dtype is dtype:
                    outputs = repeat(x)  # The shape checks and cache look-ups would give the same result again.
                else:
                    outputs = self._run(model, x, batch_size)
            if outputs is None or (locks.queue and locks.being_written(variables)) or writes != variables.write_count:
                with self.between_steps():
                    outputs = self._run(model, x, batch_size)
        except NonFiniteError:
            for array in model.samples(x):
                check_finite(array, "x")  # This names the sample.
            raise
        return outputs[0] if self.network.single_output else tuple(outputs)

    def predict_any_size(self, model: Model, x: Any, batch_size: int | None) -> Any:
        """Return outputs that cover the samples `x`, whatever their spatial size."""
        if self._has_user_layers:
            model.drop_stale_plans()
        arrays = model.samples(x)
        common_length(arrays)
        for array in arrays:
            check_finite(array, "x")  # Later, the number of the sample would be lost.

        def predict(parts: list[Array]) -> Sequence[Array]:
            outputs = self.predict(model, parts if len(parts) > 1 else parts[0], batch_size)
            return [outputs] if self.network.single_output else outputs

        shapes = tuple([array.shape[1:] for array in arrays])
        plan = self._any_size_plans.get(shapes, lambda: Context().run(_plan_any_size, model, shapes))
        with self.between_steps():
            outputs = plan.run(arrays, predict)
        return outputs[0] if self.network.single_output else tuple(outputs)

    def _run(self, model: Model, x: Any, batch_size: int | None) -> list[Array]:
        """Predict with all checks and look-ups, and note how to repeat the call without them."""
        writes, backend, arrays = self._variables.write_count, model.backend, model.samples(x)
        count = common_length(arrays)
        inference = self.inference(model, tuple([array.shape[1:] for array in arrays]))
        if not count:
            return [np.empty((0, *y.shape), np.float32) for y in inference.outputs]
        executable = inference.executables.get(
            (backend, inference.folded()), lambda: compile_inference(model, inference), size=()
        )
        # A repeated call skips `samples`, so it cannot serve data that this converts or whose values it checks.
        if arrays[0] is not x or (model.signature and model.signature.has_wide_integers):
            self._last_call = _LastCall()
            return executable.run(Data(arrays, count), batch_size)
        run = executable.specialize(count, batch_size)
        self._last_call = _LastCall(x.shape, x.dtype, batch_size, backend, writes, run)
        return run(x)
