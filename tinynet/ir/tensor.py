"""Symbolic tensors and the ops that make them.

A graph is a DAG of tensors, each of which is also the node that computes it. It is identified by its outputs.

A tensor's shape is that of one sample. `batched` says whether there is one value for each sample of the batch or one
for all of them, so a graph is the same for every batch size and no op can mix up the batch axis.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import EllipsisType
from typing import Any, Generic, NamedTuple, NoReturn, ParamSpec, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinynet._util.arrays import real_array
from tinynet._util.cache import Cache
from tinynet._util.checks import MAX_ELEMENTS, MAX_RANK, check_int, check_positive

P = ParamSpec("P")
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = int | slice | EllipsisType | None
Operand: TypeAlias = "Tensor | float | Array"
GradientRule: TypeAlias = "Callable[[Tensor, Tensor], Sequence[Tensor | None]]"

_REMEMBERED_TYPES = 128  # for each op; a model seldom has more sizes of one kind of layer

OPS: dict[str, Op[...]] = {}  # the registry: every op that a model file can name

# While a user's forward or loss is being traced, the layers that it has created so far. Otherwise None.
tracing: ContextVar[list[Any] | None] = ContextVar("tracing", default=None)
# While `size_reads` observes a forward, each call of an op or a layer goes through `observer(callee, *args, **kwargs)`.
observer: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)


class Spec(NamedTuple):
    """The type of a tensor, which is what a primitive op's shape rule returns."""

    shape: Shape
    batched: bool
    dtype: str = "float32"


class Op(Generic[P]):
    """An operation. Positional arguments are tensors, and keyword arguments are its attributes (`attrs`).

    A primitive's rule returns a `Spec`, and every back end implements it. A composite's rule builds the result from
    other ops; it stays one node so that it can have a better gradient, a kernel of its own or a name in an export.
    """

    def __init__(self, rule: Callable[P, Spec | Tensor], *, composite: bool, registered: bool = True) -> None:
        self.name = rule.__name__.rstrip("_")  # the rule of `sum` is called `sum_`, to leave the builtin alone
        self.rule: Callable[..., Spec | Tensor] = rule
        self.composite = composite
        # Checks the arguments and gives the result's type. A composite that is slow to build may set a quicker one.
        self.infer_type: Callable[..., Spec | Tensor] = rule
        self.gradient: GradientRule | None = None
        self.__doc__ = rule.__doc__
        self.__wrapped__ = rule  # so that help() and editors show its arguments
        self.__module__ = rule.__module__
        if registered:
            OPS[self.name] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        """A new node that applies this op. Numbers and arrays among `args` become constants."""
        if observe := observer.get():
            return observe(self, *args, **kwargs)  # type: ignore[no-any-return]
        inputs = tuple([arg if isinstance(arg, Tensor) else as_tensor(arg) for arg in args])
        defaults = self.rule.__kwdefaults__
        attrs = defaults | kwargs if defaults else kwargs
        result = self.infer_type(*inputs, **attrs)
        if len(result.shape) > MAX_RANK or math.prod(result.shape) > MAX_ELEMENTS:
            raise ValueError(
                f"{self.name} would give {result.shape}; a tensor holds at most {MAX_ELEMENTS:,} values a sample, "
                f"on at most {MAX_RANK} axes"
            )
        return Tensor(self, inputs, attrs, result.shape, result.batched, result.dtype)

    def differentiate(self, rule: GradientRule) -> GradientRule:
        """Register the gradient rule (vector-Jacobian product) `rule(y, dy)`, where `dy` is the gradient of node `y`.

        It returns a gradient, or None, for each of `y.inputs`. Autodiff sums or broadcasts each to its input's shape.
        """
        self.gradient = rule
        return rule

    def __reduce__(self) -> str:
        """Ops are singletons, so a copy is the op itself. `model/pickling.py` gives those in `OPS` a stable name."""
        return self.rule.__name__

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def primitive(rule: Callable[P, Spec]) -> Op[P]:
    """Declare an op that every back end implements. `rule` checks its arguments and returns the result's type."""
    return Op(rule, composite=False)


def composite(rule: Callable[P, Tensor]) -> Op[P]:
    """Declare an op that `rule` defines in terms of other ops."""
    return Op(rule, composite=True)


def remembers_types(op: Op[P]) -> Op[P]:
    """Have a composite built only once for each set of input types and attributes, as long as just its type is needed.

    Loading, saving and planning each trace a model again. The op's checks must not depend on anything else, such as
    the values of constants.
    """
    known: Cache[Spec] = Cache(_REMEMBERED_TYPES)

    def infer_type(*inputs: Tensor, **attrs: Any) -> Spec:
        def build() -> Spec:
            result = op.rule(*inputs, **attrs)
            return Spec(result.shape, result.batched, result.dtype)

        # Unlike `==`, the text tells 1 from 1.0 and True, which a check may refuse.
        return known.get((repr(attrs), *[(x.shape, x.batched, x.dtype) for x in inputs]), build)

    op.infer_type = infer_type
    return op


def private_op(rule: Callable[P, Spec]) -> Op[P]:
    """Declare a primitive that only one back end or pass makes. It is not in `OPS`, so no model file can name it."""
    return Op(rule, composite=False, registered=False)


def _operator(name: str, *, swap: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    """A Python operator that applies an op, which is looked up late because the ops import this module."""

    def apply(self: Tensor, other: Operand) -> Tensor:
        return OPS[name](other, self) if swap else OPS[name](self, other)

    return apply


class Tensor:
    """A value that a program will compute. It holds no numbers; it records the op and the inputs that give them."""

    __slots__ = ("attrs", "batched", "dtype", "inputs", "op", "shape")
    __array_ufunc__ = None  # makes NumPy leave `array * tensor` to `__rmul__`
    __pandas_priority__ = 5000  # likewise for pandas, which defers to any priority above its highest, 4000

    def __init__(
        self, op: Op[...], inputs: tuple[Tensor, ...], attrs: dict[str, Any], shape: Shape, batched: bool, dtype: str
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.shape = shape
        self.batched = batched
        self.dtype = dtype

    @property
    def size(self) -> int:
        """The number of elements in one sample."""
        return math.prod(self.shape)

    @property
    def spec(self) -> Spec:
        """The tensor's type."""
        return Spec(self.shape, self.batched, self.dtype)

    def with_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """The same op on other inputs. The shape rule runs again only if their types differ."""
        unchanged = True
        for new, old in zip(inputs, self.inputs, strict=True):
            if new is not old:
                unchanged = False
                if new.shape != old.shape or new.batched != old.batched or new.dtype != old.dtype:
                    return self.op(*inputs, **self.attrs)
        if unchanged:
            return self
        return Tensor(self.op, tuple(inputs), self.attrs, self.shape, self.batched, self.dtype)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swap=True)
    __gt__, __lt__ = _operator("greater"), _operator("greater", swap=True)

    def __ge__(self, other: Tensor | float) -> Tensor:
        return 1.0 - (self < other)

    def __le__(self, other: Tensor | float) -> Tensor:
        return 1.0 - (self > other)

    def __neg__(self) -> Tensor:
        return self * -1.0

    def __abs__(self) -> Tensor:
        return OPS["abs"](self)

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, Tensor) or np.ndim(exponent):
            return OPS["tensor_power"](self, exponent)
        return OPS["power"](self, exponent=exponent)

    def __rpow__(self, base: float | Array) -> Tensor:  # type: ignore[misc]  # NumPy defers to it
        if np.ndim(base):
            return OPS["tensor_power"](base, self)
        return OPS["exp"](self * math.log(check_positive(base, "the base of a power")))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        """Index the axes of one sample: `x[:4]` is the first four channels, and `x[None]` has a new first axis."""
        items: list[object] = []
        new_axes: list[int] = []
        given = index if isinstance(index, tuple) else (index,)
        for item in given:
            if item is ... and sum(other is ... for other in given) == 1:
                items += [(None, None, None)] * (len(self.shape) - sum(other is not None for other in given) + 1)
            elif item is None:
                new_axes.append(len(new_axes) + sum(isinstance(earlier, tuple) for earlier in items))
            elif isinstance(item, Tensor):
                raise TypeError("a tensor cannot be an index in brackets; use tn.ops.take(x, indices, axis=...)")
            elif isinstance(item, slice):
                items.append(tuple(n if n is None else operator.index(n) for n in (item.start, item.stop, item.step)))
            else:
                items.append(check_int(item, "an index that is not a slice", -(2**63)))
        y = OPS["index"](self, items=tuple(items))
        return OPS["expand_dims"](y, axes=tuple(new_axes)) if new_axes else y

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """One sample's values in another shape, given as sizes or as one tuple. One size may be -1."""
        return OPS["reshape"](
            self, shape=tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Iterable) else shape
        )

    def __iter__(self) -> Iterator[Tensor]:
        raise TypeError(f"{self!r} is one tensor, not several; index it to take a part")

    def __eq__(self, other: object) -> bool:
        """Compare identity, as passes need. In a user's formula `==` would mean the values, so there it is an error."""
        if isinstance(other, Tensor):
            if tracing.get() is not None:
                self.__bool__()
        elif isinstance(other, int | float | np.ndarray | np.number):
            self.__bool__()
        return self is other

    __hash__ = object.__hash__

    def __bool__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a traced tensor has no value yet, so Python and NumPy cannot branch on it or convert it; "
            "use tn.ops.where(condition, a, b), tn.ops.equal and the other tn.ops"
        )

    __float__ = __int__ = __index__ = __array__ = __bool__

    def __repr__(self) -> str:
        return f"<Tensor {self.op.name} {self.shape}{' per sample' if self.batched else ''}>"


@primitive
def input_(*, shape: Shape, dtype: str = "float32") -> Spec:
    """Samples that are fed to a program. Only `passes.index_inputs` makes them int32."""
    return Spec(shape, True, dtype)


@primitive
def constant(*, value: Array) -> Spec:
    """A fixed array. Back ends round it to their own precision."""
    return Spec(value.shape, False)


def as_tensor(value: object) -> Tensor:
    """A tensor as it is, or a number or an array as a constant that is the same for every sample."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, bool):
        raise TypeError(f"expected a tensor or a number, not {value}; to compare two tensors, use tn.ops.equal, not ==")
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        raise TypeError("an op takes tensors as separate arguments, not in a list: write tn.ops.concat(*parts)")
    array = np.array(value if isinstance(value, float) else real_array(value, "an operand that is not a tensor"))
    if not array.size:
        raise TypeError(f"expected a tensor, a number or an array of numbers, not {value!r}")
    return Tensor(constant, (), {"value": array.astype(np.float64, copy=False)}, array.shape, False, "float32")


def is_filled(tensor: Tensor, value: float) -> bool:
    """Whether a tensor is a constant with that value everywhere."""
    return tensor.op is constant and bool((tensor.attrs["value"] == value).all())


def scalar(tensor: Tensor) -> float | None:
    """The value of a constant that has one element, or None for any other tensor."""
    if tensor.op is constant and tensor.attrs["value"].size == 1:
        return float(tensor.attrs["value"].item())
    return None


def topological(
    outputs: Iterable[Tensor],
    stop: Container[Tensor] = (),
    inputs_of: Callable[[Tensor], Sequence[Tensor]] | None = None,
) -> list[Tensor]:
    """Every tensor that `outputs` need, in depth-first post-order, so that each comes after its inputs.

    The walk neither lists nor passes the tensors in `stop`. `inputs_of` replaces the edges that it follows. It keeps
    its own stack, because an unrolled loop is deeper than Python's recursion limit.
    """
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    path: list[tuple[Tensor, Iterator[Tensor]]] = []  # each unfinished node, with its siblings that are still to visit
    pending = iter(outputs)
    while True:
        for node in pending:
            if node not in seen and node not in stop:
                seen.add(node)
                if sources := inputs_of(node) if inputs_of else node.inputs:
                    path.append((node, pending))
                    pending = iter(sources)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, pending = path.pop()
            order.append(node)
