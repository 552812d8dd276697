"""What identifies a run, as JSON that is the same in every process, for checkpoints and MPI ranks to compare.

The keys and texts are stored in checkpoints, so changing one makes existing files look like those of another run.
"""

from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any

import numpy as np

from tinynet.inference.input_checks import sample_chunks
from tinynet.ir.tensor import Array, Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import Input, strip_layer_marks, trace
from tinynet.training import schedules
from tinynet.training.data import DataSource
from tinynet.training.formula import Formula, user_code
from tinynet.training.loop import TrainingLoop
from tinynet.training.losses.base import LossSum
from tinynet.training.optimizers import Optimizer
from tinynet.training.settings import unused_settings

_DIGEST_DIGITS = 16


def _stable_text(value: object) -> str:
    """Return a description that holds no memory address."""
    if isinstance(value, LossSum):
        return " + ".join(f"{factor} * {_stable_text(loss)}" for factor, loss in value.addends)
    if is_dataclass(value) and not isinstance(value, type):
        text = str(value)
        for name in unused_settings(value):
            text = text.replace(f", {name}={getattr(value, name)!r}", "")
        return text
    if type(value).__module__ in ("builtins", "numpy"):
        return str(getattr(value, "__name__", value))
    return type(value).__name__


def optimizer_settings(optimizer: Optimizer) -> str:
    """Return the optimizer's class and settings, apart from the learning rate, which may change during a run."""
    names = [field.name for field in fields(optimizer) if field.name not in ("lr", *unused_settings(optimizer))]
    options = ", ".join(f"{name}={_stable_text(getattr(optimizer, name))}" for name in names)
    return f"{type(optimizer).__name__}({options})"


def settings(loop: TrainingLoop) -> dict[str, Any]:
    """Return the arguments of the run, apart from the learning rate and the stopping rule."""
    dataset = loop.source.dataset
    optional = {
        "number of steps for the schedule": loop.schedule_length,
        "number of samples to train on": dataset and dataset.rows is not None and dataset.count,
        "list of classes": list(loop.source.labels.names or ()),
    }
    return {
        "optimizer": optimizer_settings(loop.optimizer),
        "loss": [[_stable_text(spec.loss), spec.loss_weight] for spec in loop.source.objective],
        "history": loop.history_names,
        "data": dataset and [list(array.shape) for array in dataset.arrays],
        "batch_size": loop.batch_size,
        "shuffle": loop.shuffle,
    } | {name: value for name, value in optional.items() if value}


def _digest(text: str, arrays: Iterable[Array]) -> str:
    """Hash a text and some arrays. These count as the float32 values that training sees, whatever their layout."""
    import hashlib

    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(str(array.shape).encode())
        for _, piece in sample_chunks(np.atleast_1d(array)):
            with np.errstate(over="ignore"):
                digest.update(np.ascontiguousarray(piece, np.float32).data)
    return digest.hexdigest()[:_DIGEST_DIGITS]


def data_digest(source: DataSource | None) -> str | None:
    """Return a digest of arrays or of a list of batches.

    Reading any other stream has side effects, so only its length is described.
    """
    if source is None:
        return None
    if not source.dataset and not source.is_batch_list:
        return f"a stream of {source.batches(1) or 'any number of'} batches"
    parts = [_digest(str(examples.layout.aliased_inputs), examples.arrays) for examples in source]
    return _digest("".join(sorted(parts)), ())  # Sorted, since a list of batches may be shuffled in place.


def _formula_digest(arguments: Sequence[Tensor], results: Sequence[Tensor], trained: Sequence[Variable]) -> str:
    """Hash a formula. The `trained` variables count by position, and those of any other model by value."""
    formula = Formula(arguments, strip_layer_marks(results))
    positions = {variable: position for position, variable in enumerate(trained)}
    other_values = [variable.host() for variable in formula.variables if variable not in positions]
    text = repr((formula.structure, [positions.get(variable) for variable in formula.variables]))
    return _digest(text, [*formula.values(), *other_values])


def constants_digest(outputs: Sequence[Tensor]) -> str:
    """Hash what a model computes with besides its variables: its ops, their plain settings and its constant arrays."""
    nodes = topological(strip_layer_marks(outputs))
    ops = [(node.op.name, [value for value in node.attrs.values() if isinstance(value, Real | str)]) for node in nodes]
    return _digest(repr(ops), [node.attrs["value"] for node in nodes if node.op is constant])


def schedule_digest(schedule: schedules.RateSchedule | None, trained: Sequence[Variable]) -> str | None:
    """Return the digest of a user-defined schedule as it is now. A built-in one is identified by its settings."""
    if schedule is None or not schedules.is_user_defined(schedule):
        return None
    step, factor = schedules.trace_schedule(schedule)
    return _formula_digest([step], [factor], trained)


def formula_digests(loop: TrainingLoop, shapes: Any, trained: Sequence[Variable]) -> dict[str, str]:
    """Return digests of the losses, metrics and schedule. `shapes` pairs each output's shape with its target's."""
    digests = {}
    for spec, (output_shape, target_shape) in zip(loop.source.objective, shapes, strict=True):
        for name, loss in ({"loss": spec.loss} | spec.metrics).items():
            if loss is not None and user_code(loss):
                output, target = Input(output_shape), Input(target_shape)
                parts = loss._users_parts()
                results = [
                    y for p in parts for y in (trace(p.terms, (output, target)), p.weights(target, output.shape))
                ]
                digest = _formula_digest((output, target), [y for y in results if y is not None], trained)
            else:
                digest = _stable_text(loss)
            digests[name + spec.suffix] = digest
        digests |= {name + spec.suffix: repr(score) for name, score in spec.scores.items()}
    if of_schedule := schedule_digest(loop.optimizer.schedule, trained):
        digests["the schedule"] = of_schedule
    return digests
