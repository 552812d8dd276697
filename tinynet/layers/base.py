"""The base class of all layers and models."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_bool, check_shape
from tinynet.initializers import Fans, Initializer, get_initializer
from tinynet.ir.tensor import Shape, Tensor, observer, topological, tracing
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import as_tensors, in_mode, layer_output, plain, source_name, trace, trace_fingerprint
from tinynet.passes.resolve_modes import pin_mode

BUILT_IN: dict[str, type["Layer"]] = {}  # the layer classes that model files can name, by class name

_call_numbers = itertools.count()


class LayerError(ValueError):
    """An error whose message already names the layer."""


@dataclass(eq=False, repr=False)
class Layer:
    """The base class of layers. A subclass creates its variables in `build` and computes with `tn.ops` in `forward`.

    Gradients, every back end, saving and exporting then work without further code. Other layers may be kept as
    attributes and called in `forward`.

    Attributes:
        variables: The layer's own parameters and state, by name.
        built_for: The shapes of the inputs of its first call, or None before that.
        trainable: Set it to False to keep training from changing this layer and all layers inside it.

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    name: str | None = field(default=None, kw_only=True)

    _plain_fields: ClassVar[tuple[str, ...]] = ()  # the settings that are converted by `plain`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        # These are set here, so that a subclass need not call `super().__init__`.
        layer.variables = {}
        layer.built_for = None
        layer.trainable = True
        if (new_layers := tracing.get()) is not None:
            new_layers.append(layer)
        return layer

    def __post_init__(self) -> None:
        self.variables: dict[str, Variable]
        self.built_for: tuple[Shape, ...] | None
        self.trainable: bool
        if not isinstance(self.name, str | None):
            raise TypeError(f"a layer's name must be text, not {self.name!r}")
        vars(self).update({key: plain(value) for key, value in vars(self).items() if key in self._plain_fields})

    def build(self, *shapes: Any) -> None:
        """Create variables, given the shape of one sample of each input. Runs once, before the first `forward`."""

    def forward(self, *inputs: Any) -> Any:
        """Compute a tensor, or a tuple of them, from the input tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def check_inputs(self, *inputs: Any) -> None:
        """Raise a ValueError for inputs that the layer cannot take. Runs at every call, before `build`."""

    def add_parameter(
        self,
        name: str,
        shape: int | Sequence[int],
        init: str | Initializer = "default",
        *,
        fans: Fans | None = None,
        mask: ArrayLike | None = None,
    ) -> Variable:
        """Create a variable that training updates.

        Args:
            name: Its key in `variables`.
            shape: Its shape.
            init: A name such as "he", an object from `tn.initializers`, or a function `(rng, shape, fans)`.
            fans: What the initializer is given. By default `shape` is read as (outputs, inputs, *kernel).
            mask: Booleans that broadcast to `shape`. Entries where it is False are always zero.
        """
        if mask is not None:
            mask = real_array(mask, f"the mask of {name}").astype(bool)
            sizes = check_shape(shape, f"the shape of {name}")
            if np.broadcast_shapes(mask.shape, sizes) != sizes:
                raise ValueError(f"a mask of {mask.shape} does not fit {name}, which has shape {sizes}")
        return self._add_variable(name, shape, init, fans, learned=True, mask=mask)

    def add_state(self, name: str, shape: int | Sequence[int], init: str | Initializer = "zeros") -> Variable:
        """Create a variable that is saved with the layer but that no optimizer updates, such as a running mean.

        The arguments are those of `add_parameter`.
        """
        return self._add_variable(name, shape, init, None)

    def _add_variable(
        self, name: str, shape: int | Sequence[int], init: str | Initializer, fans: Fans | None, **options: Any
    ) -> Variable:
        sizes, initializer = check_shape(shape, f"the shape of {name}"), get_initializer(init)
        if name in self.variables:
            raise ValueError(f"there is a variable named {name!r} already; create each one once, in build")
        if fans is None:
            fan_in = math.prod(sizes[1:] or sizes)  # that of a vector is its length
            fan_out = math.prod(sizes[:1] + sizes[2:])
            fans = Fans(fan_in, fan_out, stored=fan_in)
        self.variables[name] = Variable(name, sizes, Draw(initializer, sizes, fans), **options)
        return self.variables[name]

    def __call__(self, *inputs: Tensor | Sequence[Tensor], training: bool | None = None) -> Any:
        """Apply the layer to symbolic tensors, building it at its first call.

        `training=True` or `False` fixes the mode of this call. Otherwise the layer is in training mode during a
        training step and in inference mode in `predict` and `evaluate`.
        """
        tensors = as_tensors(inputs[0] if len(inputs) == 1 else inputs, f"the inputs of {self.label}")
        if observe := observer.get():
            return observe(Layer.__call__, self, *tensors, training=training)
        try:
            with in_mode(training):
                result = self._apply(tensors)
        except LayerError:
            raise
        except ValueError as error:
            given = " and ".join(f"{x.shape} from {source_name(x)}" for x in tensors)
            raise LayerError(f"{self.label}, given {given}: {error}") from error
        except TypeError:
            self._check_input_count(tensors)
            raise
        outputs: Sequence[Tensor] = self._as_outputs(result)
        if training is not None:
            outputs = pin_mode(outputs, tensors, training=training)
        call = Call(self, tensors, training)
        if isinstance(result, Tensor):
            return layer_output(outputs[0], call=call, position=None)
        return tuple(layer_output(y, call=call, position=position) for position, y in enumerate(outputs))

    def _apply(self, inputs: tuple[Tensor, ...]) -> Any:
        """Check the inputs, build the layer if this is its first call, and trace `forward`."""
        token = tracing.set(None)  # `build` may create layers and read values, even if an outer `forward` is traced
        try:
            self.check_inputs(*inputs)
            if self.built_for is None:
                self.build_for(tuple(x.shape for x in inputs))
                if not self._is_built_in():  # a user's `forward` is checked once, after its first successful trace
                    vars(self)["_forward_unchecked"] = True
        finally:
            tracing.reset(token)
        result = self._trace(inputs)
        if "_forward_unchecked" in vars(self):
            outputs = self._as_outputs(result)
            self._check_repeatable(inputs, outputs)
            self._adopt_called_layers(inputs, outputs)
            del vars(self)["_forward_unchecked"]
        return result

    def _is_built_in(self) -> bool:
        """Whether all of the layer's code is tinynet's own, which rules out subclasses and users' activations."""
        return type(self) is BUILT_IN.get(type(self).__name__) and not self._has_activation_function()

    def _has_activation_function(self) -> bool:
        """Whether the activation is a user's function, as opposed to one that has a name."""
        activation = vars(self).get("activation")
        return callable(activation) and not isinstance(activation, Layer)

    def _as_outputs(self, result: Any) -> tuple[Tensor, ...]:
        return as_tensors(result, f"what {self.label}'s forward returns")

    def _check_repeatable(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Refuse a `forward` that gives another graph when it is traced again, as one that uses `np.random` does."""
        second_outputs = self._as_outputs(self._trace(inputs))
        if trace_fingerprint(inputs, outputs) != trace_fingerprint(inputs, second_outputs):
            raise ValueError(
                "its forward gave other ops or numbers when it was traced a second time. It runs once for a plan, not "
                "for each batch: draw random numbers with tn.ops.uniform or tn.ops.normal, and fixed ones in build"
            )

    def _adopt_called_layers(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Keep the layers with weights that `forward` calls but no attribute holds, such as those in a closure.

        Once they are in an attribute, `sublayers` finds them, and so `trainable` reaches them.
        """
        called = (node.attrs["call"].layer for node in topological(outputs, set(inputs)) if node.op is layer_output)
        held = set(self.sublayers())
        adopted = tuple(dict.fromkeys(layer for layer in called if layer.variables and layer not in held))
        vars(self)["_adopted_layers"] = adopted
        if not self.trainable:
            for layer in adopted:
                layer.trainable = False

    def _trace(self, inputs: Sequence[Tensor]) -> Any:
        return trace(self.forward, inputs, "its forward", "in __init__ or build")

    def _check_input_count(self, inputs: tuple[Tensor, ...]) -> None:
        signature = inspect.signature(self.forward)
        try:
            signature.bind(*inputs)
        except TypeError:
            wanted = ", ".join(signature.parameters)
            raise TypeError(f"{self.label} takes the inputs ({wanted}), but was given {len(inputs)}") from None

    def build_for(self, shapes: tuple[Shape, ...]) -> None:
        """Run `build` for inputs of these shapes. If it fails, the layer keeps none of the new variables."""
        variables_before, sublayers_before = dict(self.variables), set(self.sublayers())
        try:
            self.build(*shapes)
        except BaseException:
            self.variables = variables_before
            raise
        self.built_for = shapes
        if not self.trainable:
            for layer in set(self.sublayers()) - sublayers_before:
                layer.trainable = False

    def sublayers(self) -> list["Layer"]:
        """The layers that this one calls or holds at any depth: as attributes, or in their lists, tuples and dicts."""
        containers: list[Any] = [self]  # a breadth-first search, which appends to this list as it goes
        seen = {id(self)}
        for container in containers:
            contents = vars(container) if isinstance(container, Layer) else container
            for value in contents.values() if isinstance(contents, dict) else contents:
                if isinstance(value, Layer | list | tuple | dict) and id(value) not in seen:
                    seen.add(id(value))
                    containers.append(value)
        return [item for item in containers[1:] if isinstance(item, Layer)]

    @property
    def kind(self) -> str:
        """The first part of an automatic name: "conv" in "conv_1"."""
        return type(self).__name__.lower().removesuffix("1d").removesuffix("2d").removesuffix("3d")

    @property
    def label(self) -> str:
        """What messages call the layer: its name or, until it has one, its kind."""
        return self.name or self.kind

    def settings(self) -> dict[str, Any]:
        """The arguments, apart from `name`, with which a built-in layer's constructor makes a layer like it."""
        fields = sorted(dataclasses.fields(self), key=lambda f: bool(f.kw_only))
        return {f.name: self._setting(f.name) for f in fields if f.name != "name"}

    def _setting(self, name: str) -> Any:
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if isinstance(held, Variable) and not isinstance(value, Tensor | None):
            # As with `layer.weight = array`, set the values. Training would go on updating a replaced variable.
            held.value = value
            return
        if name == "trainable":
            check_bool(value, "trainable")
            for layer in self.sublayers():
                vars(layer)[name] = value
        elif name not in ("name", "variables") and vars(self).get("built_for") is not None and tracing.get() is None:
            self._check_change(name)
        super().__setattr__(name, value)

    def _check_change(self, name: str) -> None:
        """Refuse to change a built layer's attributes, because compiled plans would keep the old value."""
        if hasattr(inspect.getattr_static(type(self), name, None), "__set__"):  # a `Weights` or a property
            return
        built_in = type(self) in BUILT_IN.values()
        if hasattr(self, name):
            advice = "" if built_in else ", or keep a value that changes in a variable from add_state"
            raise AttributeError(f"{self.label} is built, so its {name} is fixed; make a new layer instead{advice}")
        if built_in:
            known = ", ".join(["name", "trainable", *self.variables])
            raise AttributeError(f"{self.label} has no {name}; what can be set is {known}")

    def __repr__(self) -> str:
        defaults = {f.name: f.default for f in dataclasses.fields(self)}
        arguments = self.settings() | {"name": self.name}
        shown = {key: value for key, value in arguments.items() if value != defaults.get(key)}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


@dataclass(eq=False, repr=False)
class Draw:
    """An initializer bound to one variable's shape and fans. Unlike a closure, it can be saved and pickled."""

    initializer: Initializer
    shape: Shape
    fans: Fans

    def __call__(self, rng: Any, /) -> ArrayLike:
        return self.initializer(rng, self.shape, self.fans)


@dataclass(eq=False)
class Call:
    """One application of a layer to some tensors."""

    layer: Layer
    inputs: tuple[Tensor, ...]
    training: bool | None  # the mode that the call fixes, or None to follow the program's
    number: int = field(default_factory=_call_numbers.__next__)  # orders the calls in time

    def make_latest(self) -> None:
        """Count this call as made after all others so far."""
        self.number = next(_call_numbers)
