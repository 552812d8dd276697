"""Detecting in about a microsecond whether any Python state that a function can reach has changed.

Tracing a loss again before every step, or reading the data again after every callback, would always be right, but slow.
`ReachableState` says when that work can be skipped. It is conservative: whatever it cannot watch counts as changed.
"""

import dis
import operator
import types
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from tinynet.ir.tensor import Array, Op, Tensor

_MAX_OBJECTS = 2000
_MAX_WATCHED_ITEMS = 256  # Comparing a longer list or dict costs about as much as tracing again.
_MAX_WATCHED_BYTES = 2**16  # The same goes for a larger array.

_STATELESS_PACKAGES = {"tinynet", "numpy", "math", "builtins", "operator", "_operator", "functools", "itertools", "abc"}
_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, slice, types.EllipsisType, Enum)
_TUPLE_FIELD = type(vars(namedtuple("Named", "field"))["field"])  # It only reads a tuple, whose items are followed.
_LEAVES = (*_IMMUTABLE, np.generic, np.dtype, np.ufunc, type(np.sum), Tensor, Op, _TUPLE_FIELD)

_CALLED_BY_TINYNET = {"forward", "terms", "weights", "classes", "activation"}  # Of a user's layer or loss.
_UNUSED_IN_FORMULAS = {"__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
_VARYING_NAMES = {"random", "predict", "evaluate", "history"}  # Exceptions: these names in those packages have state.
_DYNAMIC_NAMES = {"getattr", "attrgetter", "vars", "__dict__", "globals", "eval", "exec"}  # These reach any name.


def _is_stateless(module: object) -> bool:
    return str(module).partition(".")[0] in _STATELESS_PACKAGES


def _code_objects(code: types.CodeType) -> Iterable[types.CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


def _imported_modules(code: types.CodeType) -> list[str]:
    """Return the names in the code's import statements."""
    opcodes = code.co_code[::2]  # Each is followed by one byte of argument.
    if dis.opmap["IMPORT_NAME"] not in opcodes:  # Most code has none, and disassembling is slow.
        return []
    return [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "IMPORT_NAME"]


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The name is not bound yet.
        return None


class ReachableState:
    """A snapshot of what `roots` can read: closures, globals, containers' items and the attributes that they name."""

    def __init__(self, *roots: object) -> None:
        self._complete = True  # Whether everything that they can reach was found.
        self._watched = True  # Whether a change in anything that was found would be detected.
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._arrays: list[Array] = []
        self._found: dict[int, object] = {}
        self._names = set(_CALLED_BY_TINYNET)
        self._namespaces: list[tuple[Mapping[str, object], set[str]]] = []  # Each with the names already followed.
        self._pending = list(roots)
        self._explore()
        self._complete &= self._names.isdisjoint(_DYNAMIC_NAMES)
        self._watched &= self._complete and self._names.isdisjoint(_VARYING_NAMES)
        self._watched &= all(array.nbytes <= _MAX_WATCHED_BYTES for array in self._arrays)
        self._contents = [array.tobytes() for array in self._arrays] if self._watched else []

    def changed(self) -> bool:
        """Return False only if the functions would read the same values as when the snapshot was taken."""
        if not self._watched or not all(map(operator.is_, map(operator.call, self._readers), self._values)):
            return True
        return bool(self._arrays) and self._contents != [array.tobytes() for array in self._arrays]

    def includes(self, items: Sequence[object]) -> bool:
        """Return False only if the functions can reach none of these objects, nor any array's memory."""
        if not self._complete or any(id(item) in self._found for item in items):
            return True
        arrays = [item for item in items if isinstance(item, np.ndarray)]
        return any(np.may_share_memory(ours, theirs) for ours in self._arrays for theirs in arrays)

    def _explore(self) -> None:
        while self._pending:
            item = self._pending.pop()
            if not isinstance(item, _LEAVES) and id(item) not in self._found:
                self._found[id(item)] = item
                self._visit(item)
            if len(self._found) > _MAX_OBJECTS:
                self._complete = False
            if not self._complete:
                return
            if not self._pending:
                self._follow_names()

    def _follow_names(self) -> None:
        """Look up every name that any code uses in every namespace, since any function may be passed any object."""
        for namespace, followed in self._namespaces:
            for name in self._names - followed:
                if name in namespace:
                    self._watch(partial(namespace.get, name))
            followed |= self._names

    def _watch(self, read: Callable[[], object]) -> None:
        """Record the object that `read` returns now, for `changed` to compare by identity, and explore it."""
        self._readers.append(read)
        self._values.append(value := read())
        self._pending.append(value)

    def _visit(self, item: Any) -> None:
        if isinstance(item, np.ndarray):
            self._arrays.append(item)
        elif isinstance(item, types.FunctionType):
            self._visit_function(item)
        elif isinstance(item, types.MethodType):
            self._pending += [item.__func__, item.__self__]
        elif isinstance(item, types.BuiltinFunctionType):
            if not isinstance(item.__self__, types.ModuleType):
                self._pending.append(item.__self__)
            elif not _is_stateless(item.__module__):
                self._watched = False
        elif isinstance(item, partial):
            self._pending += [item.func, item.args, item.keywords]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, staticmethod | classmethod):
            self._pending.append(item.__func__)
        elif isinstance(item, types.ModuleType):
            if not _is_stateless(item.__name__):
                self._namespaces.append((vars(item), set()))
        elif isinstance(item, type):
            self._visit_class(item)
        else:
            self._visit_instance(item)

    def _visit_function(self, function: types.FunctionType) -> None:
        if _is_stateless(function.__globals__.get("__name__")):
            return
        codes = list(_code_objects(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self._names |= names
        for module in (module for code in codes for module in _imported_modules(code)):
            # A module that the function imports itself is not among its globals, so it would not be found.
            self._complete &= _is_stateless(module)
            self._names.update(module.split("."))  # The "random" of "numpy.random" is one of `_VARYING_NAMES`.
        for name in names:
            if name in function.__globals__:
                self._watch(partial(function.__globals__.get, name))
        for cell in function.__closure__ or ():
            self._watch(partial(_cell_value, cell))
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._namespaces.append((vars(function), set()))

    def _visit_class(self, cls: type) -> None:
        if _is_stateless(cls.__module__) or cls is types.SimpleNamespace:
            return
        self._namespaces.append((vars(cls), set()))
        self._pending += cls.__bases__
        for name, member in vars(cls).items():  # Operators call special methods without naming them.
            if name.startswith("__") and name not in _UNUSED_IN_FORMULAS and isinstance(member, types.FunctionType):
                self._pending.append(member)

    def _visit_instance(self, item: Any) -> None:
        self._pending.append(type(item))
        if isinstance(item, tuple | frozenset):
            self._pending += item
        elif isinstance(item, list | dict) and len(item) > _MAX_WATCHED_ITEMS:
            self._watched = False
            self._pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, list):
            self._watch(item.__len__)  # This comes first, so that a list that has shrunk is not indexed.
            for position in range(len(item)):
                self._watch(partial(list.__getitem__, item, position))
        elif isinstance(item, dict):
            self._watch(item.__len__)
            self._pending += item
            for key in item:
                self._watch(partial(dict.get, item, key))
        elif not hasattr(item, "__dict__") or hasattr(type(item), "__array__"):
            self._complete = False
        if hasattr(item, "__dict__"):
            self._watch(vars(item).__len__)  # A new attribute may shadow one of the class.
            self._namespaces.append((vars(item), set()))
