"""Checking one data set or batch against a model and its losses, and laying its arrays out as a program's inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.arrays import REAL_KINDS
from tinynet.inference.input_checks import (
    as_array,
    as_samples,
    as_tuple,
    check_finite,
    check_range,
    common_length,
    sample_chunks,
)
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.network import layers_in
from tinynet.layers.tracing import Input
from tinynet.training.labels import LabelEncoder
from tinynet.training.objective import Objective, OutputSpec, Weights
from tinynet.training.optimizers import STATE_LIMIT


class ExampleLayout(NamedTuple):
    """The shapes of one example. A target that is the same array as an input, as in an autoencoder, is fed once."""

    inputs: tuple[Shape, ...]
    targets: tuple[Shape, ...]
    aliased_inputs: tuple[int | None, ...]  # For each target, the position of the input that it is, if any.
    weights: tuple[Shape | None, ...]  # Of the sample weights: none, one for all outputs, or one for each.

    def tensors(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Tensor], Weights]:
        """Given the model's inputs, return all of a program's inputs, the targets, and each output's sample weights."""
        pairs = zip(self.targets, self.aliased_inputs, strict=True)
        targets = [Input(shape) if alias is None else inputs[alias] for shape, alias in pairs]
        weights = [None if shape is None else Input(shape) for shape in self.weights]
        fed = [*inputs, *targets, *(x for x in weights if x is not None)]
        return tuple(dict.fromkeys(fed)), targets, _for_each_output(weights, len(targets))


def _for_each_output(weights: list[Any], outputs: int) -> list[Any]:
    """Return an item for each output, given none, one that they all share, or one for each."""
    return weights if len(weights) == outputs else (weights or [None]) * outputs


def listed_weights(sample_weight: Any, outputs: int, samples: int) -> list[Any]:
    """Return the user's sample weights as no item, one for all outputs, or one for each."""
    if sample_weight is None:
        return []
    is_list_of_outputs = isinstance(sample_weight, list | tuple) and len(sample_weight) == outputs
    if is_list_of_outputs and outputs == 1 and sample_weight[0] is not None:
        # [w] lists the one output's weights if w has a row for each sample. Otherwise w is a single sample's weights.
        is_list_of_outputs = samples != 1 and np.shape(sample_weight[0])[:1] == (samples,)
    if is_list_of_outputs and not any(map(np.isscalar, sample_weight)):
        return list(sample_weight)
    return [sample_weight]


def _checked_weights(value: Any, spec: OutputSpec, output: Tensor, what: str) -> Array | None:
    """Return sample weights as (N,), as (N, 1, *spatial) for each pixel, or in the targets' shape for each value."""
    if value is None:
        return None
    array = as_array(value, what)
    given = array.shape[1:]
    if given in ((), (1,)):
        array = as_samples(array, (), what)
    elif given not in spec.loss._target_shapes(output.shape):
        array = as_samples(array, (1, *output.shape[1:]), what)
    check_range(array, what, 0, STATE_LIMIT, "weights must not be negative")
    return array


def _with_masked_filled(y: Any, weights: Array, what: str) -> Any:
    """Return the targets with a valid number in place of each NaN whose weight is 0."""
    targets = as_array(y, what)
    if targets.dtype.kind != "f" or len(targets) != len(weights):
        return targets
    if not any(np.isnan(chunk.min(initial=0)) for _, chunk in sample_chunks(targets)):
        return targets
    if targets.size == weights.size:
        masked = weights.reshape(targets.shape) == 0
    elif weights.shape[2:] in ((), targets.shape[2:]) and weights.shape[1:2] in ((), (1,)):
        masked = weights.reshape(weights.shape + (1,) * (targets.ndim - weights.ndim)) == 0
    else:
        return targets  # Its loss will refuse the shape.
    missing = np.isnan(targets)
    return np.where(missing & masked, 0 if missing.all() else np.nanmin(targets), targets)


def _checked_targets(
    spec: OutputSpec, y: Any, output: Tensor, weights: Array | None, labels: LabelEncoder, where: str
) -> Array:
    """Return one output's targets as numbers. Those that have a weight of 0 may be missing."""
    what = f"y{spec.suffix}{where}"
    is_numeric = type(y) is np.ndarray and y.dtype.kind in REAL_KINDS
    if not is_numeric and (spec.loss.classifies or labels.names or spec.counts_classes):
        y = labels.encode(y, what)
    if weights is None:
        return spec.targets(y, output, what)
    targets = spec.targets(_with_masked_filled(y, weights, what), output, what)
    spec.check_weights(weights, output, targets)
    return targets


def _crops_at_inference(model: Model) -> bool:
    from tinynet.layers.geometric_augmentation import RandomCrop  # Only an error's advice needs it.

    return any(isinstance(layer, RandomCrop) and layer.crops_at_inference for layer in layers_in(model.outputs))


def _aliased_input(target: Array, inputs: Sequence[Array]) -> int | None:
    """Return the position of the input that views the same memory in the same way as `target`, if there is one."""
    for position, array in enumerate(inputs):
        if array.shape == target.shape and array.__array_interface__ == target.__array_interface__:
            return position
    return None


class Examples:
    """A checked data set or batch. `arrays` is in the order of `layout.tensors`, and has `length` rows each.

    It has `count` samples: all rows, or with a validation split those in `rows`. `items` is (x, y) or (x, y, weights).
    `where` follows an array's name in errors, as in " of validation".
    """

    rows: Array | None = None

    def __init__(
        self, model: Model, objective: Objective, labels: LabelEncoder, items: Sequence[Any], where: str
    ) -> None:
        x, y, sample_weight = (*items, None)[:3]
        inputs = model.samples(x, "x" + where)
        input_shapes = tuple([array.shape[1:] for array in inputs])
        inference = model.inference(input_shapes)
        self.outputs = inference.outputs
        self.targets: list[Array] = []
        weights: list[Array] = []
        weight_shapes: tuple[Shape | None, ...] = ()
        weights_by_output = [None] * len(objective)
        if sample_weight is not None:
            weight_items = listed_weights(sample_weight, len(objective), len(inputs[0]))
            weighted = zip(weight_items, objective, self.outputs, strict=False)
            given = [_checked_weights(*arguments, "sample_weight" + where) for arguments in weighted]
            weights = [array for array in given if array is not None]
            weight_shapes = tuple([None if array is None else array.shape[1:] for array in given])
            weights_by_output = _for_each_output(given, len(objective))
        for position, item in enumerate(as_tuple(y, len(objective), "y" + where)):
            spec, output = objective[position], self.outputs[position]
            try:
                self.targets.append(_checked_targets(spec, item, output, weights_by_output[position], labels, where))
            except ValueError as error:
                if len(output.shape) < 2 or not _crops_at_inference(model):
                    raise
                advice = "for targets of the whole image, give RandomCrop predict_whole=True"
                raise ValueError(f"{error}; {advice}") from None
        self.count = self.length = common_length([*inputs, *self.targets, *weights])
        if not self.count:
            raise ValueError(f"x{where} holds no samples")
        inference.index_checks.check(inputs, "x" + where)
        aliases = tuple([_aliased_input(target, inputs) for target in self.targets])
        for position, array in enumerate(inputs):
            if position not in aliases:  # Otherwise its loss has checked it as a target.
                check_finite(array, "x" + where)
        fed_targets = [target for target, alias in zip(self.targets, aliases, strict=True) if alias is None]
        self.arrays = [*inputs, *fed_targets, *weights]
        target_shapes = tuple([target.shape[1:] for target in self.targets])
        self.layout = ExampleLayout(input_shapes, target_shapes, aliases, weight_shapes)

    def ordered(self, samples: Array) -> Array:
        """Return the rows of `arrays` that hold the samples with these numbers."""
        return samples if self.rows is None else self.rows[samples]
