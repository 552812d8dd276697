"""The hook through which ops announce the constants that they are about to allocate."""

from collections.abc import Callable
from contextvars import ContextVar

# Called with the number of values. The reader of a model file sets it, so that a small file cannot demand a huge
# allocation.
on_constant_allocation: ContextVar[Callable[[int], None]] = ContextVar(
    "on_constant_allocation", default=lambda count: None
)
