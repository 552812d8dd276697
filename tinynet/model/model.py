"""The model class, `Graph`, and its chain case, `Sequential`.

Every public method of a model is defined here, and delegates its work: the topology to `Network`, inference to
`Predictor`, training to `tinynet.training`, and so on. A method imports what only it needs, so that a program loads
no more of tinynet than it uses.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from tinynet._util.checks import check_bool, check_int
from tinynet._util.paths import PathLike
from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.inference.free_inputs import as_free_samples
from tinynet.inference.inference_graph import Inference
from tinynet.inference.input_checks import as_samples, as_tuple, repeat_scalars, unlisted
from tinynet.inference.interface import INFERENCE_STREAM, TRAINING_STREAM, WEIGHT_STREAM, Constructors
from tinynet.inference.predictor import Predictor
from tinynet.inference.signature import Signature, check_integers
from tinynet.inference.tiled_inference import TileLimits
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.base import Layer
from tinynet.layers.network import Network, variables_in
from tinynet.layers.tracing import Input, as_tensors
from tinynet.model.chains import checked_chain, remember_wiring, trace_chain
from tinynet.model.cutting import cut
from tinynet.model.pickle_records import added_attributes, callee_states, model_record, restore_model
from tinynet.passes.resolve_modes import RandomState
from tinynet.serialization.paths import layer_paths, no_such_layer

if TYPE_CHECKING:
    from PIL.Image import Image

    from tinynet import inspection, quantization
    from tinynet.interop.c.exporter import ExportReport
    from tinynet.interop.c.ports import Int8Option
    from tinynet.model.stream import Stream
    from tinynet.model.weights import LoadedWeights
    from tinynet.training.checkpoints import Checkpoint
    from tinynet.training.early_stopping import EarlyStopping
    from tinynet.training.evaluation import Evaluation
    from tinynet.training.history import History
    from tinynet.training.losses import LossLike
    from tinynet.training.optimizers import Optimizer
    from tinynet.training.run import Callback
    from tinynet.training.state import TrainingState


class Graph(Layer):
    """A model made of everything between some `Input`s and some outputs.

    A model is itself a layer: calling it on tensors applies the same layers, with the same weights, to them.

    Args:
        inputs: A tensor made by `tn.Input`, or a list of them.
        outputs: A tensor computed from the inputs, or a list of them.
        backend: The back end's name, or a `Backend`.
        precision: "float32" (the default), or "mixed" to allow 16-bit operands in large products where that is faster.
        seed: Determines the initial weights, the shuffling and the dropout masks. By default it is random.
        name: The model's name in summaries and error messages.
    """

    tile_limits = TileLimits()  # When and how `predict` and `evaluate` cut large images into tiles.
    signature: Signature | None = None  # The names and types of the inputs and outputs in the file that it came from.

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        *,
        backend: str | Backend = "auto",
        precision: str | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        network = Network(inputs, outputs)
        if not all(y.batched for y in network.outputs):
            raise ValueError("each output of a model must have a value for each sample, so it must depend on an input")
        self.inputs, self.outputs, self.layers = network.inputs, network.outputs, network.layers
        self.built_for = network.built_for
        self.backend = get_backend(backend, precision)
        self._predictor = Predictor(network)
        self._initialize(seed)
        if not self.is_chain:
            remember_wiring(network)

    def _initialize(self, seed: int | None) -> None:
        """Start the random streams of a seed, forget all training, and draw each variable that has no value yet."""
        self.seed = int(np.random.default_rng().integers(2**32)) if seed is None else check_int(seed, "seed", 0)
        self.training_random_state = RandomState((self.seed, TRAINING_STREAM))
        self.inference_random_state = RandomState((self.seed, INFERENCE_STREAM))
        self._predictor.clear()
        # Holds `_training` once it exists. Added later as an attribute, it would be pickled as one of the user's.
        self._on_demand: dict[str, TrainingState] = {}
        for position, variable in enumerate(variables_in(self.outputs)):
            if not variable.version:
                variable.initialize(np.random.default_rng((self.seed, WEIGHT_STREAM, position)))

    @property
    def _training(self) -> TrainingState:
        """What the model keeps between fits. A model that only predicts never needs it."""
        if "training" not in self._on_demand:
            from tinynet.model.training_pickles import restore_training_state

            self._on_demand.setdefault("training", restore_training_state({}))  # Of two threads, the first wins.
        return self._on_demand["training"]

    # Inference and training

    def predict(self, x: Any, batch_size: int | None = None, *, any_size: bool = False) -> Any:
        """Return the outputs for an array of samples, of shape (N, *input_shape).

        With several inputs or outputs, `x` or the result is a tuple of arrays. Without `batch_size` the back end picks
        the fastest. A model without dense layers takes other spatial sizes too. With `any_size`, one that gives images
        takes every size, and its outputs cover the input exactly.
        """
        if any_size is not False and check_bool(any_size, "any_size"):
            return self._predictor.predict_any_size(self, x, batch_size)
        return self._predictor.predict(self, x, batch_size)

    def stream(self) -> Stream:
        """Return a stream, whose `push(chunk)` gives the outputs for further steps of a batch of sequences.

        Recurrent layers and causal convolutions keep their state between chunks. A model that looks ahead is refused.
        """
        from tinynet.model.stream import Stream

        return Stream(self)

    def classify(self, x: Any, *, any_size: bool = False) -> Array:
        """Return the predicted class of each sample or pixel: its name if the model has `classes`, else its number.

        It is the largest channel or, with a single channel, class 1 for a probability above 0.5 or a logit above 0.
        `any_size` is as in `predict`.
        """
        from tinynet.training.labels import decode_classes

        return decode_classes(self, self.predict(x, any_size=any_size))

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the classes in the order of the outputs, or None. Labels that are text set it in `fit`."""
        names: tuple[str, ...] | None = vars(self).get("classes")
        return names

    @classes.setter
    def classes(self, names: Iterable[str] | None) -> None:
        from tinynet.training.labels import checked_names

        if names is None:
            vars(self).pop("classes", None)
        else:  # Copies and pickles take it along as an added attribute.
            vars(self)["classes"] = checked_names(names, self.outputs)

    @property
    def history(self) -> History:
        """The finished epochs of the latest `fit`, even if that ended in an error or Ctrl-C."""
        return self._training.history

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: LossLike | Sequence[LossLike],
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        progress: bool = True,
        metrics: Any = (),
        loss_weights: Sequence[float] | None = None,
        sample_weight: Any = None,
        on_batch: Callback | None = None,
        on_epoch: Callback | None = None,
        early_stopping: EarlyStopping | None = None,
        checkpoint: Checkpoint | PathLike | None = None,
        comm: Any = None,
    ) -> History:
        """Train on inputs `x` and targets `y`, or on a stream of batches, and return the history.

        A later call with the same optimizer continues exactly where this one ends. With several inputs or outputs, `x`,
        `y`, `loss`, `loss_weights` and `metrics` have an item for each.

        Args:
            x: Inputs of shape (N, *input_shape), or a stream of (x, y) or (x, y, weights) batches.
            y: Targets with a row for each sample, as the loss takes them. A stream needs none.
            loss: A name such as "mse" or "cross_entropy", a `tn.Loss`, or a function of (output, target).
            optimizer: By default, an `Adam(1e-3)` that the model keeps from one call to the next.
            epochs: The number of passes over the data.
            batch_size: The number of samples in a step, 32 by default. A stream brings its own batches.
            shuffle: Take the samples of arrays in a new order each epoch, which follows from the model's seed.
            validation: (x, y), (x, y, weights), a stream, or a share of the samples to hold out, such as 0.2.
            progress: Show a progress bar, and the epochs' results, on stderr.
            metrics: Further values to report: names such as "accuracy", `tn.metrics` objects, losses or functions.
            loss_weights: With several outputs, the factor of each one's loss. By default all are 1.
            sample_weight: A weight for each sample, (N,), for each pixel, (N, H, W), or for each target value.
            on_batch: A function that is called with the `Run` after each step.
            on_epoch: A function that is called with the `Run` after each epoch.
            early_stopping: A `tn.EarlyStopping` rule.
            checkpoint: A path or a `tn.Checkpoint`, to save the run and to resume it.
            comm: An mpi4py communicator, whose ranks share each batch.
        """
        from tinynet.training.fit import fit_model

        return fit_model(
            self,
            self._training,
            x,
            y,
            loss=loss,
            optimizer=optimizer,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            validation=validation,
            progress=progress,
            metrics=metrics,
            loss_weights=loss_weights,
            sample_weight=sample_weight,
            on_batch=on_batch,
            on_epoch=on_epoch,
            early_stopping=early_stopping,
            checkpoint=checkpoint,
            comm=comm,
        )

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: LossLike | Sequence[LossLike],
        metrics: Any = (),
        loss_weights: Sequence[float] | None = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        per_sample: bool = False,
    ) -> Evaluation:
        """Return the loss and metrics in inference mode and, for a classifier, the accuracy and confusion matrix.

        The arguments are those of `fit`. With `per_sample`, the result also has each sample's loss.
        """
        from tinynet.training.fit import make_evaluator

        evaluator = make_evaluator(
            self,
            self._training,
            x,
            y,
            loss=loss,
            metrics=metrics,
            loss_weights=loss_weights,
            sample_weight=sample_weight,
            per_sample=per_sample,
        )
        with self._predictor.between_steps():
            return evaluator(None if batch_size is None else check_int(batch_size, "batch_size"))

    # Parts

    def __getitem__(self, name: str) -> Any:
        """Return the layer with this name. One inside a nested model has a path, such as "backbone.conv_1"."""
        if not isinstance(name, str):
            raise TypeError(
                f"a model is indexed by a layer's name, not by {name!r}; net.layers is a list of its layers, and "
                "net.until(layer) cuts it"
            )
        layers = layer_paths(self)
        if name not in layers:
            raise KeyError(no_such_layer(name, layers))
        return layers[name]

    def __contains__(self, name: str) -> bool:
        return name in layer_paths(self)

    __iter__ = None  # Python would otherwise iterate through `__getitem__` with numbers.

    def until(self, name: str | Layer) -> Graph:
        """Return a model that ends at a layer, or at a layer or op that is named as in `summary`.

        It shares this model's layers and weights. It has all the connections that lead there, and only those inputs.
        """
        return cast(Graph, cut(self, name))

    @property
    def weights(self) -> dict[str, Array]:
        """A read-only copy of every parameter and running statistic, by names such as "conv_1.weight"."""
        from tinynet.model.weights import snapshot

        return snapshot(self)

    def load_weights(self, path: PathLike | Mapping[str, Any], strict: bool = True) -> LoadedWeights:
        """Take weights and running statistics, and return the names `loaded`, `missing`, `unexpected` and `mismatched`.

        Args:
            path: A model file, a safetensors file of a PyTorch `state_dict`, tiny-dnn's text weights, or a dict of
                arrays like `weights`.
            strict: Require a model file to have the same structure, and any other source exactly the model's names and
                shapes. Otherwise, load the arrays whose names and shapes match.
        """
        from tinynet.model.weights import load_weights

        with self._predictor.between_steps(writing=True):
            return load_weights(self, path, check_bool(strict, "strict"))

    def copy_from(self, other: Graph, rate: float = 1.0) -> None:
        """Move each weight and running statistic towards another model's: w ← w + rate · (other's w − w).

        They are paired by name or, if the names differ, in order.
        """
        from tinynet.model.weights import copy_weights

        if not isinstance(other, Graph):
            raise TypeError(f"copy_from takes another model, not {type(other).__name__}; see load_weights")
        copy_weights(self, other, rate)

    # Back ends, files, copies and inspection

    def to(self, backend: str | Backend | None = None, *, precision: str | None = None) -> Self:
        """Use another back end or precision from now on; what is not given stays as it is.

        The weights and the optimizer's state move with the model.
        """
        self.backend = get_backend(
            self.backend if backend is None else backend, self.precision if precision is None else precision
        )
        return self

    @property
    def precision(self) -> str:
        """Either "float32" or "mixed". It is a setting of the back end, so files do not hold it."""
        return self.backend.precision

    def save(self, path: PathLike) -> None:
        """Write the graph and the weights to one safetensors file. If that fails, an earlier file stays whole."""
        from tinynet.serialization.model_file import save_model

        with self._predictor.between_steps():
            save_model(self, path)

    def clone(self, seed: int | None = None) -> Self:
        """Return an untrained copy with new weights from `seed`. `copy.deepcopy` gives one with the same weights."""
        duplicate = copy.deepcopy(self)
        for variable in variables_in(duplicate.outputs):
            if variable.draw:
                variable.version = 0  # It now counts as having no value, so `_initialize` draws one.
            elif variable.dtype == "int8":
                raise ValueError("an int8 model cannot be trained, so it has no clone; clone the float32 model")
        duplicate._initialize(seed)
        return duplicate

    def quantize(
        self,
        calibration: Any,
        *,
        per_channel: bool = True,
        quantile: float = 1.0,
        skip: Iterable[str] = (),
        tolerance: float | None = 0.05,
    ) -> Graph:
        """Return a new model for inference, with batch norm folded and int8 dense and convolution layers.

        Args:
            calibration: A few hundred typical samples.
            per_channel: Give the weights a scale for each output channel, instead of one for the whole layer.
            quantile: A layer's input scale covers this quantile of the samples' largest values.
            skip: The names of layers that stay float32.
            tolerance: As few other layers stay float32 as keep the outputs' relative error within this. With None, no
                others do.
        """
        from tinynet import quantization

        with self._predictor.between_steps():
            return cast(Graph, quantization.quantize_model(self, calibration, per_channel, quantile, skip, tolerance))

    def quantization_report(self, x: Any, original: Graph) -> quantization.QuantizationReport:
        """Return each int8 layer's saturation and error against the float32 `original`, on the samples `x`."""
        from tinynet import quantization

        return quantization.quantization_report(self, x, original)

    def export_onnx(
        self,
        path: PathLike,
        *,
        any_size: bool = True,
        opset: int | None = None,
        float16: bool = False,
        input_names: str | Sequence[str] | None = None,
        output_names: str | Sequence[str] | None = None,
    ) -> None:
        """Write the model as ONNX, for any batch size.

        Args:
            path: The .onnx file.
            any_size: Leave the spatial axes free wherever they can be.
            opset: The version of ONNX's operators, from 11 to 22. By default it is the oldest from 13 on that serves.
            float16: Store the weights in 16 bits, which halves the file. The arithmetic stays float32.
            input_names: A name for each input. An imported model keeps those of its file by default.
            output_names: Likewise for the outputs.
        """
        from tinynet.interop.common.graph_writer import export_options
        from tinynet.interop.onnx.exporter import export_onnx

        with self._predictor.between_steps():
            export_onnx(self, path, export_options(self, input_names, output_names, float16, any_size, opset))

    def export_ncnn(
        self,
        stem: PathLike,
        *,
        any_size: bool = True,
        float16: bool = False,
        input_names: str | Sequence[str] | None = None,
        output_names: str | Sequence[str] | None = None,
    ) -> None:
        """Write the model as `stem`.param and `stem`.bin for ncnn. The options are those of `export_onnx`.

        ncnn checks no sizes. So if the model takes several spatial sizes and its file could hold only for the one that
        it was built for, the export is refused unless `any_size` is False.
        """
        from tinynet.interop.common.graph_writer import export_options
        from tinynet.interop.ncnn.exporter import export_ncnn

        with self._predictor.between_steps():
            export_ncnn(self, stem, export_options(self, input_names, output_names, float16, any_size))

    def export_c(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        stream: int | None = None,
        int8_input: Int8Option = False,
        int8_output: Int8Option = False,
        self_test: Any = False,
    ) -> ExportReport:
        """Write the model as C99 that predicts one sample, with a header. Return the RAM and flash that it needs.

        Args:
            path: The source file, such as "model.c". The header goes beside it.
            name: The prefix of its identifiers. By default it follows from the file's name.
            stream: A number of steps, to write what `stream().push` does for chunks of that length.
            int8_input: A scale, to pass the input as int8, or True for the scale of the int8 layer that reads it.
                With several inputs, a list may give a choice for each.
            int8_output: Likewise for the outputs. True is for an output that holds int8 values already.
            self_test: True, or samples of which the first is used, to write a test program with known values too.
        """
        from tinynet.interop.c.exporter import export_c

        with self._predictor.between_steps():
            if stream is None:
                graph = self.trace([x.shape for x in self.inputs])
            else:
                graph = self.stream().trace([(*x.shape[:-1], check_int(stream, "stream")) for x in self.inputs])
            return export_c(self, graph, path, name, int8_input, int8_output, self_test, has_state=stream is not None)

    def explain(self, batch_size: int = 32, loss: LossLike | Sequence[LossLike] | None = None) -> str:
        """Return the lowered ops and the back end's plan as text. Nothing is run, and the model is unchanged.

        Args:
            batch_size: The number of samples to plan for.
            loss: Without it, `predict` is described. With a loss as `fit` takes it, a training step with Adam is.
        """
        from tinynet.training.explain import explain_prediction, explain_training

        batch_size = check_int(batch_size, "batch_size")
        with self._predictor.between_steps():
            return explain_prediction(self, batch_size) if loss is None else explain_training(self, batch_size, loss)

    def summary(self) -> str:
        """Return a table of the layers, their output shapes and their parameter counts."""
        from tinynet import inspection

        return inspection.summarize(self)

    def __repr__(self) -> str:
        from tinynet import inspection

        return inspection.one_line(self)

    def _repr_html_(self) -> str:
        from tinynet import inspection

        return inspection.summarize(self)._repr_html_()

    def to_graphviz(self) -> Any:
        """Return the layers and their connections as a `graphviz.Digraph`."""
        from tinynet import inspection

        return inspection.to_graphviz(self.network)

    def layer_outputs(self, x: Any) -> dict[str, Array]:
        """Return each layer's output for some samples in inference mode, by the layer's name."""
        from tinynet import inspection

        with self._predictor.between_steps():
            return inspection.layer_outputs(self, x)

    def layer_images(self, x: Any, *, zoom: int | None = None) -> dict[str, Image]:
        """Return `layer_outputs` as images, with a tile for each channel and a row for each sample."""
        from tinynet import inspection

        with self._predictor.between_steps():
            return inspection.layer_images(self, x, zoom)

    def gradient(self, x: Any, output: Any = None, *, layer: str | None = None) -> Any:
        """Return, for each sample, the gradient of the outputs by the input, in inference mode.

        Args:
            x: The samples. With several inputs, this and the result are tuples.
            output: What to differentiate: an index along the output's first axis, such as a class, or an index for each
                sample. With several outputs, it is the number of one. By default all values are summed.
            layer: The name of a layer, to take the gradient by its output in place of the input.
        """
        from tinynet import inspection

        with self._predictor.between_steps():
            return inspection.gradient(self, x, output, layer)

    def saliency(self, x: Any, output: Any = None, *, zoom: int | None = None) -> Image:
        """Draw images above maps of how strongly each pixel moves the score of `output`, by default the best class."""
        from tinynet import inspection

        with self._predictor.between_steps():
            return inspection.saliency(self, x, output, zoom)

    def grad_cam(self, x: Any, output: Any = None, *, layer: str | None = None, zoom: int | None = None) -> Image:
        """Draw images above Grad-CAM maps of where `layer`, by default the last with images, speaks for `output`."""
        from tinynet import inspection

        with self._predictor.between_steps():
            return inspection.grad_cam(self, x, output, layer, zoom)

    def profile(self, x: Any, batch_size: int | None = None, *, repeats: int = 5) -> inspection.Profile:
        """Return the time that each layer takes to predict `x` on this back end, as the best of `repeats` runs."""
        from tinynet import inspection

        return inspection.profile(self, x, batch_size, repeats)

    # A model as a layer

    def check_inputs(self, *inputs: Tensor) -> None:
        """Refuse the wrong number of inputs."""
        self.network.check_inputs(*inputs)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Apply the model's layers and ops to new symbolic inputs."""
        return self.network.forward(*inputs)

    def _check_change(self, name: str) -> None:
        if name == "layers":
            raise AttributeError("a model's layers are fixed; make a new model of them, and they keep their weights")

    def __getstate__(self) -> dict[str, Any]:
        from tinynet.model.training_pickles import training_record

        training, attributes = training_record(self._training), added_attributes(self)
        return model_record(self) | {"callees": callee_states(self), "training": training, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from tinynet.model.training_pickles import restore_training_state

        restore_model(self, state, Graph)
        self._on_demand["training"] = restore_training_state(state["training"])
        vars(self).update(state["attributes"])

    # What the lower packages use, through `tinynet.inference.interface.Model`

    @property
    def network(self) -> Network:
        """The model's topology."""
        return self._predictor.network

    @property
    def is_chain(self) -> bool:
        """Whether the model is a `Sequential`."""
        return isinstance(self, Sequential)

    @property
    def overrides_forward(self) -> bool:
        """Whether a subclass replaces `forward`, so that `network` may not be all that the model computes."""
        return type(self).forward is not Graph.forward

    @property
    def constructors(self) -> Constructors:
        """The means to build other models, such as a quantized copy."""
        return CONSTRUCTORS

    def trace(self, shapes: Sequence[Shape]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return new symbolic inputs with the given sample shapes, and the model's outputs for them."""
        inputs = tuple(map(Input, shapes))
        try:
            return inputs, as_tensors(self.forward(*inputs), "outputs")
        except ValueError as error:
            if tuple(shapes) == self.built_for:
                raise
            built, given = (", ".join(map(str, item)) for item in (self.built_for or (), shapes))
            gives_images = all(len(y.shape) > 1 for y in self.outputs)
            advice = "; predict(x, any_size=True) takes any size" if gives_images else ""
            problem = f"the model was built for samples of {built} and cannot take {given}: {error}"
            raise ValueError(problem + advice) from None

    def inference(self, shapes: tuple[Shape, ...]) -> Inference:
        """Return the cached inference graph for the given sample shapes."""
        return self._predictor.inference(self, shapes)

    def drop_stale_plans(self) -> None:
        """Drop all plans if a Python value that a user-defined layer reads has changed its formula."""
        self._training.drop_stale_plans(self)

    def forget_inferences(self) -> None:
        """Make the next prediction trace the model again."""
        self._predictor.clear()

    def samples(self, x: Any, what: str = "x") -> list[Array]:
        """Return the user's data as one array of samples for each input. `what` names the data in errors."""
        if type(x) is not np.ndarray and len(self.inputs) == 1:
            x = unlisted(x, self.inputs[0].shape)
        items, arrays = as_tuple(x, len(self.inputs), what), []
        if len(items) > 1:
            items = repeat_scalars(items, [tensor.shape for tensor in self.inputs], what)
        for item, tensor in zip(items, self.inputs, strict=True):
            if tensor in self._predictor.free_inputs:
                arrays.append(as_free_samples(item, tensor, what))
            else:
                arrays.append(as_samples(item, tensor.shape, what, any_size=True))
        if self.signature is not None:
            check_integers(arrays, self.signature, what)
        return arrays


class Sequential(Graph):
    """A model whose layers each feed the next. Their shapes are inferred and checked when it is made.

    Args:
        layers: The layers, in order.
        input_shape: The shape of one sample, channels first.
        backend: The back end's name, or a `Backend`.
        precision: "float32" (the default), or "mixed" to allow 16-bit operands in large products where that is faster.
        seed: Determines the initial weights, the shuffling and the dropout masks. By default it is random.
        name: The model's name in summaries and error messages.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        input_shape: int | Sequence[int],
        *,
        backend: str | Backend = "auto",
        precision: str | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        self._connect(checked_chain(layers), input_shape, backend=backend, precision=precision, seed=seed, name=name)

    def _connect(self, chain: tuple[Layer, ...], input_shape: int | Sequence[int], **options: Any) -> None:
        super().__init__(*trace_chain(chain, input_shape), **options)
        vars(self)["layers"] = chain  # Unlike a graph's list, this repeats a layer that is used twice.


def _rebuilt_sequential(layers: Iterable[Layer], input_shape: int | Sequence[int], **options: Any) -> Sequential:
    """Return a chain that was a model before, so that it needs no check of its wiring."""
    model = Sequential.__new__(Sequential)
    model._connect(tuple(layers), input_shape, **options)
    return model


CONSTRUCTORS = Constructors(Graph, _rebuilt_sequential)
