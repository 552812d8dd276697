"""A network on a back end: tracing it for the shapes at hand, and running it for inference."""

from collections.abc import Hashable, Sequence
from contextvars import Context
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.cache import Footprint, PlanCache, total
from tinynet._util.checks import check_int
from tinynet.backends import get_backend
from tinynet.backends.base import Backend, Data, Executable, NonFiniteError
from tinynet.inference.input_checks import as_samples, as_tuple, check_finite, common_length
from tinynet.inference.tiled_inference import Tiled, plan_tiles
from tinynet.ir import turns
from tinynet.ir.tensor import Array, Shape, Tensor, tracing
from tinynet.ir.variable import Variable
from tinynet.layers.network import Network, variables_in
from tinynet.layers.tracing import Input, as_tensors, strip_layer_marks
from tinynet.passes.fold_batch_norm import fold_batch_norms, foldable_batch_norms, folds_accurately
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import RandomState, resolve_modes

WEIGHTS, ORDER, TRAINING_RANDOM, INFERENCE_RANDOM = range(4)  # the independent streams that one seed gives


class Inference:
    """A network in inference mode for one set of input shapes."""

    def __init__(self, network: "Runner", shapes: Sequence[Shape]) -> None:
        self.inputs, traced = network.trace(shapes)
        self.outputs, self.updates = resolve_modes(
            strip_layer_marks(traced), network.inference_random_state, training=False
        )
        self._norms = foldable_batch_norms(self.outputs)
        self._clock = -1
        self._folded: tuple[Tensor, ...] = ()
        self.executables: PlanCache[Executable] = PlanCache()

    def folded(self) -> tuple[Tensor, ...]:
        """The batch norms that fold, with the statistics as they are now."""
        if self._norms and self._clock != Variable.clock:
            self._clock, self._folded = Variable.clock, tuple(filter(folds_accurately, self._norms))
        return self._folded

    def program(self) -> Program:
        outputs = fold_batch_norms(self.outputs, self.folded())
        return Program(self.inputs, tuple(outputs), self.inputs, self.updates)

    @cached_property
    def _graph_bytes(self) -> int:
        return Program(self.inputs, tuple(self.outputs)).nbytes

    def footprint(self) -> Footprint:
        return total([Footprint(self._graph_bytes), self.executables.footprint()])

    def release(self) -> None:
        self.executables.release()


class _LastPrediction(NamedTuple):
    call: Hashable = None
    executable: Executable | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LastPrediction, ()  # plans belong to one process


class Runner(Network):
    """A network with a seed and a back end."""

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        *,
        backend: str | Backend = "auto",
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(inputs, outputs, name=name)
        if not all(y.batched for y in self.outputs):
            raise ValueError("each output of a model must have a value for each sample, so it must depend on an input")
        self.backend = get_backend(backend)
        self.start(seed)

    def start(self, seed: int | None) -> None:
        """Begin the random streams of a seed, and draw each variable that has no value yet."""
        self.seed = int(np.random.default_rng().integers(2**32)) if seed is None else check_int(seed, "seed", 0)
        self.training_random_state = RandomState((self.seed, TRAINING_RANDOM))
        self.inference_random_state = RandomState((self.seed, INFERENCE_RANDOM))
        self.forget_inferences()
        variables = variables_in(self.outputs)
        self._all_variables = frozenset(variables)
        for position, variable in enumerate(variables):
            if not variable.version:
                variable.initialize(np.random.default_rng((self.seed, WEIGHTS, position)))

    def forget_inferences(self) -> None:
        """Have the next prediction trace the model again."""
        self._inferences: PlanCache[Inference] = PlanCache()
        self._last_prediction = _LastPrediction()

    def _between_steps(self, *, writing: bool = False) -> turns.Turn:
        """A block in which no other thread takes a training step on this model nor, if `writing`, uses it."""
        return turns.Turn(self._all_variables, self._all_variables if writing else frozenset())

    def trace(self, shapes: Sequence[Shape]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """New inputs of the given shapes, and the outputs for them."""
        inputs = tuple(map(Input, shapes))
        try:
            return inputs, as_tensors(self.forward(*inputs), "outputs")
        except ValueError as error:
            if tuple(shapes) == self.built_for:
                raise
            built, given = (", ".join(map(str, item)) for item in (self.built_for or (), shapes))
            raise ValueError(f"the model was built for samples of {built} and cannot take {given}: {error}") from None

    def inference(self, shapes: tuple[Shape, ...]) -> Inference:
        return self._inferences.get(shapes, lambda: Inference(self, shapes))

    def executable(self, inference: Inference) -> Executable:
        def compiled() -> Executable:
            program = inference.program()
            tiling = plan_tiles(program, lambda shapes: Inference(self, shapes).program())
            return (
                Tiled(program, tiling, self.backend.compile(tiling.part)) if tiling else self.backend.compile(program)
            )

        return inference.executables.get((self.backend, inference.folded()), compiled, size=())

    def samples(self, x: Any, what: str = "x") -> list[Array]:
        """The user's input arrays, each with a row for each sample."""
        items = as_tuple(x, len(self.inputs), what)
        return [as_samples(item, i.shape, what, any_size=True) for item, i in zip(items, self.inputs, strict=True)]

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """The outputs for an array of samples (a tuple of arrays, for several inputs or outputs).

        Without `batch_size` the back end picks the fastest. A model without dense layers takes any spatial size.
        """
        if tracing.get() is not None:  # a loss may work out a constant this way, which is no part of its trace
            return Context().run(self.predict, x, batch_size)
        # A small network takes microseconds, too little to take a turn each time. In the rare case that another thread
        # has trained it meanwhile, the result is thrown away instead.
        clock = Variable.clock
        if not (turns.queue and turns.being_written(self._all_variables)):
            result = self._predict(x, batch_size)
            if (not turns.queue and clock == Variable.clock) or not self._trained_since(clock):
                return result
        with self._between_steps():
            return self._predict(x, batch_size)

    def _trained_since(self, clock: int) -> bool:
        return turns.being_written(self._all_variables) or any(
            variable.version > clock for variable in self._all_variables
        )

    def _predict(self, x: Any, batch_size: int | None) -> Any:
        # A call like the last one skips the search for its executable.
        call = (x.shape, self.backend, Variable.clock) if type(x) is np.ndarray and x.dtype.kind in "fu" else None
        last_call, executable = self._last_prediction
        if call == last_call and executable:
            arrays, count = [x], len(x)
        else:
            arrays = self.samples(x)
            count = common_length(arrays)
            inference = self.inference(tuple([array.shape[1:] for array in arrays]))
            if not count:
                return self._outputs([np.empty((0, *y.shape), np.float32) for y in inference.outputs])
            executable = self.executable(inference)
            self._last_prediction = _LastPrediction(call, executable if call and arrays[0] is x else None)
        batch = None if batch_size is None else check_int(batch_size, "batch_size")
        try:
            return self._outputs(executable.run(Data(arrays, count), batch))
        except NonFiniteError:
            for array in arrays:
                check_finite(array, "x")
            raise

    def _outputs(self, results: list[Array]) -> Any:
        return results[0] if self.single_output else tuple(results)
