"""What a linear op does to its sums while they are still in registers."""

import math
from typing import Any, NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet.backends.cpu.plan_builder import BufferRef, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.ops.integer import INT8_MAX


class Epilogue(NamedTuple):
    """An op on integers has two more inputs, a bias and a scale for each output, which come before the bounds."""

    form: int = lib.FORM_SCALED
    low: float = -math.inf
    high: float = math.inf
    packs: int = 0  # channels in each word, if the result is quantized
    inverse: float = 1.0  # of its step

    def fields(self) -> dict[str, Any]:
        low, high = self.low, self.high
        if self.packs:
            with np.errstate(over="ignore"):
                low, high = (
                    (np.array([low, high], np.float32) * np.float32(self.inverse)).clip(-INT8_MAX, INT8_MAX).tolist()
                )
        clamps = (low, high) != (-math.inf, math.inf)
        return {"clamps": clamps, "low": low, "high": high, "packs": self.packs, "inverse": self.inverse}


def per_output(builder: PlanBuilder, vectors: list[BufferRef], group_stride: int) -> dict[str, Any]:
    """A product's fields for its bias and scale, if any."""
    refs = {name: builder.ref(vector) for name, vector in zip(("bias", "scale"), vectors, strict=False)}
    return refs | {"bias_group": group_stride}


def epilogue_of(linear: Tensor) -> Epilogue:
    found: Epilogue = linear.attrs.get("epilogue", Epilogue())
    return found


def with_epilogue(linear: Tensor, **changes: Any) -> Tensor:
    return Tensor(
        linear.op, linear.inputs, linear.attrs | {"epilogue": epilogue_of(linear)._replace(**changes)}, *linear.spec
    )
