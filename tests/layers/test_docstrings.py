"""`help()` explains each argument of every public layer, initializer, loss and optimizer."""

import inspect
import re

import pytest

import tinynet as tn

PUBLIC = [getattr(tn, name) for name in tn.__all__]
CLASSES = [
    *(cls for cls in PUBLIC if inspect.isclass(cls) and issubclass(cls, tn.Layer | tn.Loss | tn.Optimizer)),
    *(getattr(tn.initializers, name) for name in tn.initializers.__all__),
]


def documented_arguments(cls):
    """The names with an entry under "Args:" in the class's own docstring."""
    _, _, section = inspect.cleandoc(vars(cls)["__doc__"]).partition("\nArgs:\n")
    return set(re.findall(r"^    (\w+): \S", section.split("\n\n")[0], re.MULTILINE))


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_each_constructor_argument_is_documented_and_no_other(cls):
    constructor = cls if issubclass(cls, tuple) else cls.__init__  # `Layer.__new__` takes anything
    arguments = set() if constructor is object.__init__ else set(inspect.signature(constructor).parameters) - {"self"}
    assert documented_arguments(cls) == arguments
