"""What every layer is: settings, variables, and a `forward` made of ops."""

import dataclasses
import inspect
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
from tinynet.layers.tracing import Call, as_tensors, layer_output, plain, source_name, trace, trace_fingerprint
from tinynet.passes.resolve_modes import pin_mode

BUILT_IN: dict[str, type["Layer"]] = {}


class LayerError(ValueError):
    """An error whose message already names the layer."""


@dataclass(eq=False, repr=False)
class Layer:
    """Subclass this: create variables in `build` and compute with `tn.ops` in `forward`.

    Gradients, every back end, saving and exporting then come for free. Other layers may be kept as attributes and
    called in `forward`. Setting `trainable` to False keeps training from changing a layer and all those inside it.
    """

    name: str | None = field(default=None, kw_only=True)

    _plain_fields: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)  # set here, so that a subclass need not call __init__
        layer.variables = {}
        layer.built_for = None
        layer.trainable = True
        if (made := tracing.get()) is not None:
            made.append(layer)
        return layer

    def __post_init__(self) -> None:
        self.variables: dict[str, Variable]
        self.built_for: tuple[Shape, ...] | None  # the input shapes of its first call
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
        """Refuse unfit inputs before anything is built."""

    def add_parameter(
        self,
        name: str,
        shape: int | Sequence[int],
        init: str | Initializer = "default",
        *,
        fans: Fans | None = None,
        mask: ArrayLike | None = None,
    ) -> Variable:
        """A variable that training moves. Entries where `mask` is False are always zero."""
        if mask is not None:
            mask = real_array(mask, f"the mask of {name}").astype(bool)
            sizes = check_shape(shape, f"the shape of {name}")
            if np.broadcast_shapes(mask.shape, sizes) != sizes:
                raise ValueError(f"a mask of {mask.shape} does not fit {name}, which has shape {sizes}")
        return self._add(name, shape, init, fans, learned=True, mask=mask)

    def add_state(self, name: str, shape: int | Sequence[int], init: str | Initializer = "zeros") -> Variable:
        """A variable that is saved with the layer, but that no optimizer moves."""
        return self._add(name, shape, init, None)

    def _add(
        self, name: str, shape: int | Sequence[int], init: str | Initializer, fans: Fans | None, **options: Any
    ) -> Variable:
        sizes, initializer = check_shape(shape, f"the shape of {name}"), get_initializer(init)
        if name in self.variables:
            raise ValueError(f"there is a variable named {name!r} already; create each one once, in build")
        if fans is None:
            inputs = math.prod(sizes[1:] or sizes)
            fans = Fans(inputs, math.prod(sizes[:1] + sizes[2:]), inputs)
        self.variables[name] = Variable(name, sizes, Draw(initializer, sizes, fans), **options)
        return self.variables[name]

    def __call__(self, *inputs: Tensor | Sequence[Tensor], training: bool | None = None) -> Any:
        """Apply the layer to symbolic tensors. `training` fixes its mode, which otherwise follows the program's."""
        tensors = as_tensors(inputs[0] if len(inputs) == 1 else inputs, f"the inputs of {self.label}")
        if observe := observer.get():
            return observe(Layer.__call__, self, *tensors, training=training)
        try:
            result = self._apply(tensors)
        except LayerError:
            raise
        except ValueError as error:
            given = " and ".join(f"{x.shape} from {source_name(x)}" for x in tensors)
            raise LayerError(f"{self.label}, given {given}: {error}") from error
        except TypeError:
            self._check_count(tensors)
            raise
        outputs: Sequence[Tensor] = as_tensors(result, f"what {self.label}'s forward returns")
        if training is not None:
            outputs = pin_mode(outputs, tensors, training=check_bool(training, "training"))
        call = Call(self, tensors, training)
        if isinstance(result, Tensor):
            return layer_output(outputs[0], call=call, position=None)
        return tuple(layer_output(y, call=call, position=position) for position, y in enumerate(outputs))

    def _apply(self, inputs: tuple[Tensor, ...]) -> Any:
        token = tracing.set(None)
        try:
            self.check_inputs(*inputs)
            if self.built_for is None:
                self.build_for(tuple(x.shape for x in inputs))
                vars(self)["_unexamined"] = not self._is_built_in()
        finally:
            tracing.reset(token)
        result = self._trace(inputs)
        if vars(self).get("_unexamined"):
            self._examine(inputs, result)
        return result

    def _is_built_in(self) -> bool:
        return type(self) is BUILT_IN.get(type(self).__name__)

    def _examine(self, inputs: Sequence[Tensor], result: Any) -> None:
        """After a user's `forward` first ran: check that it repeats itself, and note the layers that it calls."""
        outputs, again = (as_tensors(y, f"what {self.label}'s forward returns") for y in (result, self._trace(inputs)))
        if trace_fingerprint(inputs, outputs) != trace_fingerprint(inputs, again):
            raise ValueError(
                "its forward gave other ops or numbers when it was traced a second time. It runs once for a plan, not "
                "for each batch: draw random numbers with tn.ops.uniform or tn.ops.normal, and fixed ones in build"
            )
        called = (node.attrs["call"].layer for node in topological(outputs, set(inputs)) if node.op is layer_output)
        held = set(self.sublayers())
        hidden = tuple(dict.fromkeys(layer for layer in called if layer.variables and layer not in held))
        vars(self).update(_unexamined=False, _hidden_layers=hidden)  # as an attribute, `sublayers` finds them
        for layer in () if self.trainable else hidden:
            layer.trainable = False

    def _trace(self, inputs: Sequence[Tensor]) -> Any:
        return trace(self.forward, inputs, "its forward", "in __init__ or build")

    def _check_count(self, inputs: tuple[Tensor, ...]) -> None:
        signature = inspect.signature(self.forward)
        try:
            signature.bind(*inputs)
        except TypeError:
            wanted = ", ".join(signature.parameters)
            raise TypeError(f"{self.label} takes the inputs ({wanted}), but was given {len(inputs)}") from None

    def build_for(self, shapes: tuple[Shape, ...]) -> None:
        before, inner = dict(self.variables), set(self.sublayers())
        try:
            self.build(*shapes)
        except BaseException:
            self.variables = before
            raise
        self.built_for = shapes
        for layer in () if self.trainable else set(self.sublayers()) - inner:
            layer.trainable = False

    def sublayers(self) -> list["Layer"]:
        """The layers that this one calls or holds at any depth: as attributes, or in their lists, tuples and dicts."""
        found: dict[Layer, None] = {}
        pending: list[Any] = [self]
        seen = {id(self)}
        for item in pending:
            if isinstance(item, Layer):
                found[item], item = None, vars(item)
            for value in item.values() if isinstance(item, dict) else item:
                if isinstance(value, Layer | list | tuple | dict) and id(value) not in seen:
                    seen.add(id(value))
                    pending.append(value)
        return list(found)[1:]

    @property
    def kind(self) -> str:
        """The stem of an automatic name."""
        return type(self).__name__.lower().removesuffix("1d").removesuffix("2d")

    @property
    def label(self) -> str:
        return self.name or self.kind

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for a built-in layer."""
        fields = sorted(dataclasses.fields(self), key=lambda f: bool(f.kw_only))
        return {f.name: self._setting(f.name) for f in fields if f.name != "name"}

    def _setting(self, name: str) -> Any:
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if isinstance(held, Variable) and not isinstance(value, Tensor | None):
            held.value = value  # like `layer.weight = array`; replacing the variable would cut it off from training
            return
        if name == "trainable":
            check_bool(value, "trainable")
            for layer in self.sublayers():
                vars(layer)[name] = value
        elif name not in ("name", "variables") and vars(self).get("built_for") is not None and tracing.get() is None:
            self._check_change(name)
        super().__setattr__(name, value)

    def _check_change(self, name: str) -> None:
        """Refuse an assignment to a built layer that its plans would not follow."""
        if hasattr(inspect.getattr_static(type(self), name, None), "__set__"):  # weights, or a property
            return
        built_in = self._is_built_in()
        if hasattr(self, name):
            advice = "" if built_in else ", or keep a value that changes in a variable from add_state"
            raise AttributeError(f"{self.label} is built, so its {name} is fixed; make a new layer instead{advice}")
        if built_in:
            known = ", ".join(["name", "trainable", *self.variables])
            raise AttributeError(f"{self.label} has no {name}; what can be set is {known}")

    def __repr__(self) -> str:
        defaults = {f.name: f.default for f in dataclasses.fields(self)}
        shown = {k: v for k, v in (self.settings() | {"name": self.name}).items() if v != defaults.get(k)}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


@dataclass(eq=False, repr=False)
class Draw:
    """Gives a variable its initial value."""

    initializer: Initializer
    shape: Shape
    fans: Fans

    def __call__(self, rng: Any, /) -> ArrayLike:
        return self.initializer(rng, self.shape, self.fans)
