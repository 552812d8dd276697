"""Checkpoints of a training loop that the user writes with `Step`.

The file is a model file. Its model calls all the loop's models side by side, so that their structure is compared, and
the variables that they share are stored, as in any other. The optimizers, the steps, the random generators and the
caller's position are its extra arrays and metadata.
"""

from __future__ import annotations  # Evaluating `np.random` in an annotation would import it, which is slow.

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinynet._util.checks import check_float, check_int
from tinynet._util.paths import PathLike
from tinynet.backends.numpy import NumpyBackend
from tinynet.inference.interface import Model, as_layer, is_model
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array, Tensor
from tinynet.layers.base import Layer
from tinynet.layers.tracing import Input, as_tensors
from tinynet.serialization.model_file import ModelFile, save_model
from tinynet.serialization.serialize import Serializer, random_state_variables
from tinynet.training import run_identity
from tinynet.training.interrupts import critical_section, deferred_ctrl_c
from tinynet.training.optimizers import STATE_LIMIT, Optimizer
from tinynet.training.run_state import arrays_under, checked_values
from tinynet.training.step import Step

Part: TypeAlias = "Step | Layer | Optimizer | np.random.Generator"

_METADATA_KEY = "step_loop"


def _as_json(value: Any, what: str) -> Any:
    """Return the value with plain lists and numbers for tuples and NumPy values, or refuse what JSON would alter."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item, what) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item, what) for key, item in value.items()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    raise TypeError(f"{what} may hold only finite numbers, text, None, lists and dicts with text keys, not {value!r}")


def _side_by_side(models: Sequence[Model]) -> Model:
    """Return one model that has the inputs and outputs of all."""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    for model in models:
        model_inputs = [Input(x.shape) for x in model.inputs]
        inputs += model_inputs
        outputs += as_tensors(as_layer(model)(*model_inputs), "a model's outputs")
    names = [model.name for model in models]
    try:
        return models[0].constructors.graph(inputs, outputs, backend=NumpyBackend(), seed=0)
    finally:
        for model, name in zip(models, names, strict=True):
            model.name = name  # A graph names its unnamed layers, but these are the user's models.


class _LoopParts:
    """The objects of a loop, sorted by kind. Each is listed once, in the order of its first mention."""

    def __init__(self, parts: Sequence[Part]) -> None:
        if not isinstance(parts, list | tuple):
            raise TypeError(f"parts must be a list of steps, models, optimizers and NumPy generators, not {parts!r}")
        found: dict[int, object] = {}
        for part in parts:
            if not isinstance(part, Step | Layer | Optimizer | np.random.Generator):
                raise TypeError(f"a checkpoint holds steps, models, optimizers and NumPy generators, not {part!r}")
            for item in (part, *part.update, part.optimizer) if isinstance(part, Step) else (part,):
                found.setdefault(id(item), item)
        items = list(found.values())
        self.steps = [item for item in items if isinstance(item, Step)]
        self.optimizers = [item for item in items if isinstance(item, Optimizer)]
        self.generators = [item for item in items if isinstance(item, np.random.Generator)]
        self._listed_layers = [item for item in items if isinstance(item, Layer)]
        self._models: list[Model] = [item for item in items if is_model(item)]
        if not self._models:
            raise ValueError("a checkpoint needs at least one model, or a step that updates one")
        self.model = _side_by_side(self._models)
        self.description = Serializer(self.model)
        # A step may also update plain layers. They and their variables lie outside the file's model.
        layers = dict.fromkeys(inner for layer in self._listed_layers for inner in (layer, *layer.sublayers()))
        self._loose_layers = [layer for layer in layers if layer.variables and layer not in self.description.layers]
        loose = [variable for layer in self._loose_layers for variable in layer.variables.values()]
        loose += [variable for model in self._models for variable in random_state_variables(model)]
        self._loose_variables = [v for v in dict.fromkeys(loose) if v not in self.description.variables]
        self.variables = [*self.description.variables, *self._loose_variables]

    def identity(self) -> dict[str, Any]:
        """Return what a file must agree with, by the name that an error gives it."""
        wiring = [
            [self.optimizers.index(step.optimizer), [self._listed_layers.index(layer) for layer in step.update]]
            for step in self.steps
        ]
        return {
            "number of models": len(self._models),
            "optimizers": [run_identity.optimizer_settings(optimizer) for optimizer in self.optimizers],
            "schedule formulas": [run_identity.schedule_digest(o.schedule, self.variables) for o in self.optimizers],
            "steps, each as [optimizer, models]": wiring,
            "random generators": [type(generator.bit_generator).__name__ for generator in self.generators],
            "shapes of variables outside the models (a layer has none until it is first called)": [
                list(variable.shape) for variable in self._loose_variables
            ],
        }

    def capture(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return the state that the file's model does not hold, as arrays and metadata."""
        arrays = {f"variable.{position}": v.value for position, v in enumerate(self._loose_variables)}
        for number, optimizer in enumerate(self.optimizers):
            if not optimizer.storage.leaders.keys() <= set(self.variables):
                raise ValueError(f"optimizer {number} holds the state of a model that is not listed; list that too")
            arrays |= {f"optimizer.{number}.{name}": array for name, array in optimizer.state(self.variables).items()}
        return arrays, {
            "identity": self.identity(),
            "lr": [optimizer.lr for optimizer in self.optimizers],
            "last_batch_sizes": [step.last_batch_size for step in self.steps],
            "generators": [_as_json(generator.bit_generator.state, "a generator") for generator in self.generators],
            "trainable": [layer.trainable for layer in self._loose_layers],
        }

    def prepare_restore(self, file: ModelFile, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Check a file's extras against these objects, and return a function that restores them and cannot fail."""
        for name, ours in self.identity().items():
            if saved["identity"][name] != ours:
                raise ValueError(
                    f"it holds another loop, which differs in its {name}: {saved['identity'][name]}, not {ours}; "
                    "pass the same parts, in the same order, as when it was saved"
                )
        file.check_structure(self.description)
        layers = [*self.description.layers, *self._loose_layers]
        trainable = list(zip(layers, map(bool, [*file.trainable, *saved["trainable"]]), strict=True))
        values = checked_values("variable.", file.arrays, self._loose_variables)
        restore_optimizers = [
            self._prepare_optimizer(optimizer, lr, arrays_under(f"optimizer.{number}.", file.arrays))
            for number, (optimizer, lr) in enumerate(zip(self.optimizers, saved["lr"], strict=True))
        ]
        sizes = [check_int(size, "a step's batch size", 0) for size in saved["last_batch_sizes"]]
        step_sizes = list(zip(self.steps, sizes, strict=True))
        generator_states = list(zip(self.generators, saved["generators"], strict=True))
        for generator, state in generator_states:
            copy.deepcopy(generator.bit_generator).state = state  # The setter checks the state.

        def restore() -> None:
            for layer, flag in trainable:
                vars(layer)["trainable"] = flag  # Plain assignment would also set the layers inside it.
            for variable, array in values.items():
                variable.value = array
            for restore_optimizer in restore_optimizers:
                restore_optimizer()
            for step, size in step_sizes:
                step.last_batch_size = size
            for generator, state in generator_states:
                generator.bit_generator.state = state

        return restore

    def _prepare_optimizer(self, optimizer: Optimizer, lr: float, arrays: Mapping[str, Array]) -> Callable[[], None]:
        lr, storage = check_float(lr, "lr", 0, STATE_LIMIT), optimizer.storage
        restore_storage = storage.prepare_restore(self.variables, arrays)
        parameters = {v for v, leader in zip(self.variables, arrays["leaders"], strict=True) if leader >= 0}
        if parameters and storage.claimed and storage.claimed.isdisjoint(parameters):
            raise ValueError("an optimizer in it belongs to another of the models; list the parts as when it was saved")

        def restore() -> None:
            restore_storage()
            storage.claimed.update(parameters)  # From now on it refuses another model, as it did when it was saved.
            optimizer.lr = lr

        return restore


def save_checkpoint(path: PathLike, parts: Sequence[Part], *, position: Any = None) -> None:
    """Write all the state of a loop of `Step`s to one safetensors file. If that fails, an earlier file stays whole.

    Args:
        path: The file, which is replaced if it exists.
        parts: The steps, and any further models, optimizers and `np.random.Generator`s that the loop changes. A step
            brings its optimizer and the models that it updates.
        position: Where the loop stands, such as `{"epoch": 3, "batch": 40}`: numbers, text, None, and lists and dicts
            of those. Tuples and arrays come back as lists.
    """
    position = _as_json(position, "position")
    loop = _LoopParts(parts)
    with VariableLock(
        frozenset(loop.variables)
    ):  # No other thread takes a step between reading one variable and the next.
        arrays, metadata = loop.capture()
        save_model(loop.model, path, arrays=arrays, metadata={_METADATA_KEY: metadata | {"position": position}})


def load_checkpoint(path: PathLike, parts: Sequence[Part]) -> Any:
    """Restore what `save_checkpoint` wrote into the given objects, and return its `position`.

    The models stay on their own back ends. A file whose models, optimizers or steps differ from `parts` raises
    `ValueError`, and then nothing has changed.

    Args:
        path: The file.
        parts: Objects built as those that were saved, in the same order.
    """
    loop, file = _LoopParts(parts), ModelFile(path)
    with file.blamed():
        if not isinstance(file.metadata, dict) or _METADATA_KEY not in file.metadata:
            raise ValueError("it was not written by tn.save_checkpoint; open it with tn.load, or resume it with fit")
        saved = file.metadata[_METADATA_KEY]
        position, restore = saved["position"], loop.prepare_restore(file, saved)
    variables = frozenset(loop.variables)
    with deferred_ctrl_c(), critical_section, VariableLock(variables, variables):
        file.load_into(loop.model)
        restore()
    return position
