"""Making the targets of `fit` follow the augmentation inside the model.

Input: a model's outputs in training mode, and for each its target and sample weights as they are fed.
Output: the targets and weights that belong to the augmented inputs, and the losses and metrics on those.
Invariant: a target goes through the same flips, warps and mixing as the inputs of its output, with the same draws and
in the same order.
Method: the layers mark their results with `followed_by_targets`, and the marked ops are repeated on the target. Labels
cannot be blended, so mixup keeps both samples' labels and blends their losses, which suits every loss.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tinynet import ops
from tinynet.ir.tensor import Tensor, input_, topological
from tinynet.ops.augmentation import followed_by_targets, mix, repeat_move, roll_batch
from tinynet.ops.warping import centre, source_offsets, warp
from tinynet.training.losses.base import safe_ratio
from tinynet.training.metrics import Metric
from tinynet.training.objective import Objective, OutputSpec, Weights

_EDGE_TOLERANCE = 1e-3  # in cells, for rounding errors in a position


class _Target(NamedTuple):
    """A target with its sample weights and, after mixup, its share of the loss."""

    values: Tensor
    weights: Tensor | None
    share: Tensor | None = None


def _marks_of_each_change(output: Tensor) -> list[list[Tensor]]:
    """Return the marks behind an output, grouped by the change that they mark, with the earliest change first."""
    marks: dict[Tensor, list[Tensor]] = {}
    for node in topological([output]):
        if node.op is followed_by_targets:
            marks.setdefault(node.inputs[1], []).append(node)
    return list(marks.values())


def _check_nothing_bypasses(marks: Sequence[Tensor], output: Tensor) -> None:
    """Refuse an output that also sees unchanged inputs, since its target cannot agree with both."""
    change = marks[0].inputs[1]
    unchanged = [node for node in topological([output], set(marks)) if node.op is input_]
    if change.op is mix and unchanged:
        raise ValueError("some input reaches the output without passing Mixup; call one Mixup on all inputs together")
    if any(len(x.shape) == len(change.shape) for x in unchanged):
        raise ValueError(
            "some input reaches the output without passing a layer that flips, crops or warps, so the targets cannot "
            "follow that layer; call one such layer on all images together, or give it move_targets=False"
        )


def _from_inside(moved: Tensor) -> Tensor:
    """Return 1 for each pixel of a `warp` that holds nothing of its fill, as one channel."""
    (source, transform), size = moved.inputs, moved.shape[1:]
    margin = 0.5 - _EDGE_TOLERANCE if moved.attrs["nearest"] else _EDGE_TOLERANCE
    pairs = zip(source_offsets(transform, size), source.shape[1:], strict=True)
    return math.prod((abs(offset) < centre(cells) + margin for offset, cells in pairs), start=ops.constant(1.0))[None]


class _Follower:
    """Applies the changes behind one output to its target."""

    def __init__(self, spec: OutputSpec, output: Tensor, fed: _Target, *, is_input: bool) -> None:
        self._spec, self._output, self._fed = spec, output, fed
        reads_classes = spec.loss.classifies or spec.counts_classes or fed.values.shape[:1] != output.shape[:1]
        self._is_labels = reads_classes and not is_input

    def targets(self) -> list[_Target]:
        """Return the target after all changes. Mixed labels are several, of which the first is a sample's own."""
        targets, fills = [self._fed], set[float | None]()
        for marks in _marks_of_each_change(self._output):
            change = marks[0].inputs[1]
            if change.op is mix:
                targets = [mixed for target in targets for mixed in self._mixed(target, change.inputs[1])]
            elif self._has_pixels_like(change):
                targets = [self._moved(target, change, **marks[0].attrs) for target in targets]
                if change.op is warp:
                    fills.add(marks[0].attrs["fill"])
            else:
                self._check_not_flattened(change)
                self._check_not_coordinates(change)
                continue
            _check_nothing_bypasses(marks, self._output)
        if fills:
            self._check(targets[0], fills)
        return targets

    def _has_pixels_like(self, x: Tensor) -> bool:
        shape = self._fed.values.shape
        return len(shape) == len(x.shape) and math.prod(shape[1:]) > 1

    def _check_not_flattened(self, moved: Tensor) -> None:
        """Refuse a target that looks like a flattened image, which would stay in place while its input moves."""
        shape, image = self._fed.values.shape, moved.inputs[0].shape
        if len(image) > 2 and shape != (1,) and shape in ((math.prod(image),), (math.prod(image[1:]),)):
            raise ValueError(
                f"the targets have {shape}, a value for each pixel of the input's {image}, but cannot follow its "
                "flips, crops or warps as a vector; give them the shape of an image and end the model in Reshape, or "
                "give the layer move_targets=False"
            )

    def _check_not_coordinates(self, moved: Tensor) -> None:
        """Refuse a vector of numbers for an image, because boxes and key points look like any other such target."""
        values = self._fed.values
        if len(moved.shape) > 2 and values.size > 1 and not self._is_labels:
            raise ValueError(
                f"the targets have {values.shape} and are not classes, so they may be boxes or key points, which "
                "cannot follow the input's flips, crops or warps; if they stay true, give the layer move_targets=False"
            )

    def _mixed(self, target: _Target, share: Tensor) -> Iterator[_Target]:
        values, weights, earlier_share = target
        partner = _Target._make(x if x is None else roll_batch(x, step=1) for x in target)
        if self._is_labels:
            yield target._replace(share=share if earlier_share is None else share * earlier_share)
            yield partner._replace(share=1 - share if partner.share is None else (1 - share) * partner.share)
        elif weights is None:
            yield _Target(mix(values, share), None)
        else:  # A value that is missing in either sample is missing in the blend.
            yield _Target(mix(values, share), ops.where(ops.minimum(weights, partner.weights), mix(weights, share), 0))

    def _moved(self, target: _Target, move: Tensor, fill: float | None, nearest: bool | None) -> _Target:
        values, weights, _ = target
        leaves_out = fill is None
        if nearest is None:  # Interpolation would spread the targets that the user's weights mark as missing.
            may_be_missing = self._fed.weights is not None and bool(self._fed.weights.shape)
            nearest = self._is_labels or may_be_missing or move.attrs.get("nearest", True)
        if fill is None:
            fill = 0.0 if self._is_labels else move.attrs["fill"]
        try:
            values = repeat_move(move, values, fill=fill, nearest=nearest)
        except ValueError as error:
            raise ValueError(f"{error}, or the layer needs move_targets=False") from None
        if weights is not None and weights.shape:
            weights = repeat_move(move, weights, fill=1.0, nearest=True)
        if leaves_out:
            weights = _from_inside(values) if weights is None else _from_inside(values) * weights
        return target._replace(values=values, weights=weights)

    def _check(self, target: _Target, fills: set[float | None]) -> None:
        """Refuse a warped target that the loss cannot take. `fills` has the `target_fill` of each layer."""
        spec, output, (values, weights, _) = self._spec, self._output, target
        if self._has_pixels_like(output) and values.shape[1:] != output.shape[1:]:
            raise ValueError(
                f"in training the output has size {output.shape[1:]}, but the targets {values.shape[1:]}; to train on "
                "patches of images and targets, give RandomCrop predict_whole=True"
            )
        for fill in fills - {None}:
            spec.targets(np.full((1, *values.shape), fill), output, "a target that holds target_fill")
        if None in fills:
            try:
                list(spec.traced_losses(output, values, weights))
            except ValueError as error:
                raise ValueError(
                    f"the loss {spec.loss!r} has no term for each pixel, so it cannot leave out those that "
                    "augmentation brings in from outside the image; give the layer a target_fill"
                ) from error


def _blended(losses: Sequence[Metric], shares: Sequence[Tensor]) -> Metric:
    """Return one loss from its values for each of the mixed labels."""
    pairs = zip(losses, shares, strict=True)
    weights = [share if loss.weights is None else share * loss.weights for loss, share in pairs]
    total = sum((loss.terms * weight for loss, weight in zip(losses, weights, strict=True)), ops.constant(0.0))
    if losses[0].weights is None:
        return losses[0]._replace(terms=total)
    weight = sum(weights[1:], weights[0])
    return losses[0]._replace(terms=safe_ratio(total, weight), weights=weight)


class LossArguments:
    """The outputs of a training step, with the `targets` and sample `weights` that belong to its augmented inputs."""

    def __init__(
        self,
        objective: Objective,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        targets: Sequence[Tensor],
        weights: Weights,
    ) -> None:
        self._by_output = [
            _Follower(spec, output, _Target(target, weight), is_input=target in inputs).targets()
            for spec, output, target, weight in zip(objective, outputs, targets, weights, strict=True)
        ]
        self.outputs = outputs
        self.targets = [own.values for own, *_ in self._by_output]
        self.weights = [own.weights for own, *_ in self._by_output]

    def tensors(self) -> list[Tensor]:
        """Return every tensor that the losses and metrics read."""
        fields = (x for targets in self._by_output for target in targets for x in target)
        return [*self.outputs, *dict.fromkeys(x for x in fields if x is not None)]

    def traced_metrics(self, objective: Objective) -> list[Metric]:
        """Return the losses and metrics as ops. Metrics compare a mixed sample with its own label."""
        metrics = objective.traced_metrics(self.outputs, self.targets, self.weights)
        position = 0
        for spec, output, (own, *others) in zip(objective, self.outputs, self._by_output, strict=True):
            other_losses = [list(spec.traced_losses(output, other.values, other.weights)) for other in others]
            shares = [target.share for target in (own, *others) if target.share is not None]
            for part, losses in enumerate(zip(*other_losses, strict=True), position):
                metrics[part] = _blended([metrics[part], *losses], shares)
            position += len(spec.loss._addends())
        return metrics
