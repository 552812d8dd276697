"""Symbolic tensors, the ops on them, and the passes that turn them into programs."""

# Tensor's operators look their ops up by name, so these must be registered before any tensor is used.
from tinynet.graph import movement, pointwise, reductions

__all__ = ["movement", "pointwise", "reductions"]
