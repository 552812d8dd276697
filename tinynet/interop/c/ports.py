"""The arrays that the caller passes: their names and types, and the int8 form that they may take."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tinynet._util.checks import check_positive
from tinynet.interop.c.memory import Buffer
from tinynet.interop.c.prepare import dequantize, to_byte
from tinynet.interop.c.syntax import C_TYPES
from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Shape, Spec, Tensor, input_
from tinynet.ops.integer import dequantize_linear, quantize, quantize_linear
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.pointwise import broadcast_like
from tinynet.passes.program import Program

# False for float32, a scale for int8, or True for int8 with the model's own scale. A list has one for each tensor.
Int8Option: TypeAlias = bool | float | Sequence[bool | float]


class CPort(NamedTuple):
    """An input or an output. With a `scale` it is int8, and a value is its byte times the scale."""

    name: str
    shape: Shape
    size: int
    scale: float | None

    @property
    def dtype(self) -> str:
        """The type of its elements in NumPy."""
        return "float32" if self.scale is None else "int8"

    @property
    def c_type(self) -> str:
        """The type of its elements in C."""
        return C_TYPES[self.dtype]

    def buffer(self) -> Buffer:
        """The caller's array."""
        return Buffer(self.dtype, self.size, self.name)


def _holds_bytes(y: Tensor) -> bool:
    while y.op in (reshape, transpose):
        y = y.inputs[0]
    return y.op is quantize_linear and not y.attrs["unsigned"]


def _own_input_scale(x: Tensor, program: Program) -> float:
    """The scale with which the model quantizes an input, before it does anything else with it."""
    uses, scales, pending = program.uses(), set[Any](), [x]
    while pending:
        for consumer in uses.consumers(pending.pop()):
            if consumer.op in (reshape, transpose):
                pending.append(consumer)
            elif consumer.op is dequantize_linear and not consumer.attrs["unsigned"]:  # The model takes bytes already.
                scales.add(1.0)
            else:
                is_symmetric = consumer.op is quantize and not consumer.attrs["zero_point"]
                scales.add(consumer.attrs["scale"] if is_symmetric else None)
    if len(scales) != 1 or None in scales:
        raise ValueError(
            "int8_input=True needs an input that goes straight to int8 layers of one scale and no zero point; "
            "give the scale instead: abs(x).max() / 127 for typical samples x, or 1 if the model takes whole numbers"
        )
    return float(scales.pop())


def _own_output_scale(y: Tensor, program: Program) -> float:
    if not _holds_bytes(y):
        raise ValueError(
            "int8_output=True needs an output that was int8 in an imported file; give a scale instead, such as "
            "abs(net.predict(x)).max() / 127 for typical samples x"
        )
    return 1.0


def make_ports(role: str, tensors: Sequence[Tensor], program: Program, option: Int8Option) -> list[CPort]:
    """The ports of a lowered program's inputs or outputs, as `role` says."""
    own_scale = _own_input_scale if role == "input" else _own_output_scale
    choices = list(option) if isinstance(option, list | tuple) else [option] * len(tensors)
    if len(choices) != len(tensors):
        raise ValueError(f"int8_{role} takes one value, or one for each of {len(tensors)} {role}s, not {len(choices)}")
    ports = []
    for number, (tensor, choice) in enumerate(zip(tensors, choices, strict=True), 1):
        scale = None
        if choice is not False:
            scale = own_scale(tensor, program) if choice is True else check_positive(choice, f"int8_{role}")
        ports.append(CPort(f"{role}_{number}" if len(tensors) > 1 else role, tensor.shape, tensor.size, scale))
    return ports


def _as_bytes(y: Tensor, scale: float) -> Tensor:
    if scale == 1 and _holds_bytes(y):
        return to_byte(y)  # which keeps −128
    return quantize(broadcast_like(y, Spec(y.shape, True)), scale=scale)


def with_ports(program: Program, inputs: Sequence[CPort], outputs: Sequence[CPort]) -> Program:
    """The program with inputs and outputs of the ports' types."""
    given, decoded = [], {}
    for x, port in zip(program.inputs, inputs, strict=True):
        given.append(x if port.scale is None else Tensor(input_, (), x.attrs, x.shape, True, "int8"))
        decoded[x] = x if port.scale is None else dequantize(given[-1], scale=port.scale)
    results = zip(substitute(program.outputs, decoded), outputs, strict=True)
    return Program(tuple(given), tuple(y if port.scale is None else _as_bytes(y, port.scale) for y, port in results))
