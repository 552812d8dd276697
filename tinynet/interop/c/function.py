"""One generated C function: its statements, and the buffers that become its parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tinynet.interop.c.memory import Buffer, Operand
from tinynet.interop.c.syntax import C_TYPES, Code, Index, literal, mentions
from tinynet.ir.tensor import Shape

# The names in C of the seed for random numbers, and of the counter of a recurrent loop.
SEED, TIME = "seed", "step"
_SCALAR_PARAMETERS = {SEED: "uint32_t", TIME: "int"}


class Function(Code):
    """A function that fills one buffer. `kind` becomes part of its name, and `description` its comment."""

    def __init__(self, kind: str, description: str) -> None:
        super().__init__()
        self.kind, self.description = kind, description
        self._parameters: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()

    def writes(self, buffer: Buffer, name: str) -> str:
        """Make a buffer a parameter that may be written, and return `name`."""
        self._parameters[buffer] = name
        self._written.add(buffer)
        return name

    def name_of(self, buffer: Buffer) -> str:
        """What a buffer is called here. Any but a constant becomes a parameter."""
        if buffer.values is not None:
            return str(buffer.name)
        return self._parameters.setdefault(buffer, f"x{len(self._parameters) - len(self._written)}")

    def element(self, operand: Operand, index: Index) -> str:
        """The stored element at `index`, which can be assigned to."""
        return f"{self.name_of(operand.buffer)}[{operand.position(index)}]"

    def load(self, operand: Operand, index: Index) -> str:
        """The value at `index`, as an expression that needs no parentheses."""
        values = operand.buffer.values
        if values is not None and values.size == 1 and values.dtype.name == "float32":
            return literal(values.item())
        return operand.decoded(self.element(operand, index))

    @contextmanager
    def elements(self, shape: Shape, order: Sequence[int], operands: Sequence[Operand] = ()) -> Iterator[list[str]]:
        """Loop over `shape` with the axes in `order`, and yield the index.

        Adjacent axes that are contiguous in all `operands` share a loop, whose counter stands for the inner one. Such
        an index is good for nothing but those operands.
        """
        all_strides = [operand.strides_in(len(shape)) for operand in operands]
        counts: dict[int, int] = {}  # the turns of each loop, by its innermost axis
        for axis in (axis for axis in order if shape[axis] > 1):
            outer = next(reversed(counts), None)
            if outer is not None and operands and all(s[outer] == s[axis] * shape[axis] for s in all_strides):
                counts[axis] = counts.pop(outer) * shape[axis]
            else:
                counts[axis] = shape[axis]
        with self.loops("i", list(counts.values())) as counters:
            by_axis = dict(zip(counts, counters, strict=True))
            yield [by_axis.get(axis, "0") for axis in range(len(shape))]

    def finish(self) -> tuple[list[Buffer], list[str], str]:
        """The buffers to pass, the numbers that follow them, and the definition from its parameter list on."""
        body = self.text()
        used = [buffer for buffer, name in self._parameters.items() if mentions(body, name)]
        used.sort(key=self._written.__contains__)
        parameters = [
            f"{'' if b in self._written else 'const '}{C_TYPES[b.dtype]} *TINYNET_RESTRICT {self._parameters[b]}"
            for b in used
        ]
        scalars = [name for name in _SCALAR_PARAMETERS if mentions(body, name)]
        parameters += [f"{_SCALAR_PARAMETERS[name]} {name}" for name in scalars]
        return used, scalars, f"({', '.join(parameters)}) {{\n{body}\n}}"
