"""What makes a run the one it is, in JSON that is the same in every process, for checkpoints and ranks to compare."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from tinynet.inference.input_checks import sample_chunks
from tinynet.ir.tensor import Array, Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import Input, strip_layer_marks, trace
from tinynet.training import schedules
from tinynet.training.data import Source
from tinynet.training.fit import TrainingLoop
from tinynet.training.formula import Formula, own_code

_DIGEST_DIGITS = 16


def _text(value: object) -> str:
    """The same in every process: no addresses."""
    if hasattr(value, "__dataclass_fields__") or type(value).__module__ in ("builtins", "numpy"):
        return str(getattr(value, "__name__", value))
    return type(value).__name__


def settings(loop: TrainingLoop) -> dict[str, Any]:
    """The arguments of the run, apart from the learning rate and the stopping rule."""
    optimizer, whole = loop.optimizer, loop.source.whole
    options = [f"{f.name}={_text(getattr(optimizer, f.name))}" for f in fields(optimizer) if f.name != "lr"]
    return {
        "optimizer": f"{type(optimizer).__name__}({', '.join(options)})",
        "loss": [[_text(goal.loss), goal.share] for goal in loop.source.objective],
        "history": list(loop.history),
        "data": whole and [list(array.shape) for array in whole.arrays],
        "batch_size": loop.batch_size,
        "shuffle": loop.shuffle,
    }


def _digest(text: str, arrays: Iterable[Array]) -> str:
    """Arrays count as the float32 values that training sees, whatever their type and layout."""
    import hashlib

    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(str(array.shape).encode())
        for _, piece in sample_chunks(np.atleast_1d(array)):
            with np.errstate(over="ignore"):
                digest.update(np.ascontiguousarray(piece, np.float32).data)
    return digest.hexdigest()[:_DIGEST_DIGITS]


def data_digest(source: Source | None) -> str | None:
    """Only arrays and lists of batches can be read without consequence; of another stream, this is the length."""
    if source is None:
        return None
    if not source.whole and not source.listed:
        return f"a stream of {source.batches(1) or 'any number of'} batches"
    parts = [_digest(str(examples.layout.twins), examples.arrays) for examples in source]
    return _digest("".join(sorted(parts)), ())  # sorted, since a list of batches may be shuffled in place


def _formula_digest(arguments: Sequence[Tensor], results: Sequence[Tensor], model: Sequence[Variable]) -> str:
    """The model's own variables count by position, and those of any other model that is called by value."""
    formula, places = (
        Formula(arguments, strip_layer_marks(results)),
        {variable: place for place, variable in enumerate(model)},
    )
    others = [variable.host() for variable in formula.variables if variable not in places]
    return _digest(repr((formula.outline, [places.get(v) for v in formula.variables])), [*formula.values(), *others])


def formula_digests(loop: TrainingLoop, shapes: Any, model: Sequence[Variable]) -> dict[str, str]:
    """Of the losses, metrics and schedule as they are now. `shapes` has an output's and a target's for each goal."""
    digests = {}
    for goal, (output_shape, target_shape) in zip(loop.source.objective, shapes, strict=True):
        for name, loss in ({"loss": goal.loss} | goal.metrics).items():
            if loss is not None and own_code(loss):
                output, target = Input(output_shape), Input(target_shape)
                results = [trace(loss.terms, (output, target)), loss.weights(target, output.shape)]
                digest = _formula_digest((output, target), [y for y in results if y is not None], model)
            else:
                digest = _text(loss)
            digests[name + goal.suffix] = digest
    if (schedule := loop.optimizer.schedule) and schedules.is_own(schedule):
        step, factor = schedules.traced(schedule)
        digests["the schedule"] = _formula_digest([step], [factor], model)
    return digests
