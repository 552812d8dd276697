"""Writing C text: literals, comments, index arithmetic and indented statements."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

from tinynet.ir.tensor import Array

Index: TypeAlias = Sequence[str]  # a C expression for the position along each axis

C_TYPES = {"float32": "float", "int8": "int8_t", "uint8": "uint8_t", "int32": "int32_t"}
INDENT = "    "
_VALUES_PER_LINE = {"float32": 7, "int8": 18, "int32": 10}
_LONGEST_COMMENT = 200
_DECLARATION = re.compile(r" *const \w+ \*?(\w+) = ")


def literal(value: float) -> str:
    """The shortest float literal that gives `value` as a float32."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isnan(single):
        return "NAN"
    return str(single).replace("inf", "INFINITY") if np.isinf(single) else f"{single!s}f"


def _literals(values: Array) -> list[str]:
    """The `literal` of each float32. Weights are many, so finite ones are converted without its checks."""
    if not np.isfinite(values).all():
        return list(map(literal, values.tolist()))
    return [text + "f" for text in map(str, values)]


def array_definition(name: str, values: Array, *, aligned: bool = False) -> str:
    """A constant array, in C order."""
    dtype, flat = values.dtype.name, values.ravel()
    items = _literals(flat) if dtype == "float32" else list(map(str, flat.tolist()))
    count = _VALUES_PER_LINE[dtype]
    rows = "".join(f"{INDENT}{', '.join(items[start : start + count])},\n" for start in range(0, len(items), count))
    return f"static const {C_TYPES[dtype]} {name}[{flat.size}]{' TINYNET_ALIGNED' * aligned} = {{\n{rows}}};"


def comment(text: str) -> str:
    """A one-line comment. Whatever could end it, or form a trigraph or a line continuation, becomes an underscore."""
    return f"/* {re.sub(r'[^A-Za-z0-9 .,:()+-]', '_', text[:_LONGEST_COMMENT])} */"


def mentions(text: str, name: str) -> bool:
    """Whether C text holds an identifier."""
    return re.search(rf"\b{name}\b", text) is not None


def affine(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    """The sum of expression·factor over `terms`, plus `offset`, without the parts that are zero."""
    parts = []
    for expression, factor in terms:
        if expression.lstrip("-").isdigit():
            offset += int(expression) * factor
        elif factor == 1:
            parts.append(f"+ {expression}")
        elif factor:
            scaled = grouped(expression) if factor == -1 else f"{grouped(expression)} * {abs(factor)}"
            parts.append(f"{'-' if factor < 0 else '+'} {scaled}")
    if offset:
        parts.append(f"{'-' if offset < 0 else '+'} {abs(offset)}")
    return " ".join(parts).removeprefix("+ ") or "0"


def plus(*expressions: str) -> str:
    """The sum of integer expressions."""
    return affine((expression, 1) for expression in expressions)


def grouped(expression: str) -> str:
    """An expression that is safe as an operand."""
    return f"({expression})" if " " in expression else expression


def divided(expression: str, divisor: int) -> str:
    """The quotient of an expression that is not negative."""
    return expression if divisor == 1 else f"{grouped(expression)} / {divisor}"


def lanes_at(element: str, *, const: bool = False) -> str:
    """In the body of `Code.accumulation`, the floats of one turn that start at this element of an array."""
    return f"*({'const ' * const}lanes *)&{element}"


class TileWidth(NamedTuple):
    """The floats along a tile's lanes. One file serves every processor, so the preprocessor takes one of the two."""

    wide: int  # for the 512 floats in AVX-512's registers, and for processors without vectors
    narrow: int  # a divisor of that, for the 128 floats in the registers of AVX2 and NEON

    def __str__(self) -> str:
        return str(self.wide) if self.wide == self.narrow else f"TINYNET_TILE({self.wide}, {self.narrow})"


def _either(width: int | TileWidth) -> TileWidth:
    return TileWidth(width, width) if isinstance(width, int) else width


class Code:
    """The statements of one function."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1

    def add(self, *lines: str) -> None:
        """Append statements."""
        self._lines += [INDENT * self._depth + line for line in lines]

    def let(self, c_type: str, name: str, expression: str) -> str:
        """Declare a local constant, and return what to call it. A plain name or number needs no declaration."""
        if re.fullmatch(r"\w+", expression):
            return expression
        self.add(f"const {c_type}{'' if c_type.endswith('*') else ' '}{name} = {expression};")
        return name

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        """Put what is added meanwhile in braces."""
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    @contextmanager
    def provided(self, conditions: Sequence[str]) -> Iterator[None]:
        """Run what is added meanwhile only if all the conditions hold."""
        with ExitStack() as stack:
            if conditions:
                stack.enter_context(self.block(f"if ({' && '.join(conditions)})"))
            yield

    @contextmanager
    def loop(
        self, name: str, stop: int | str | TileWidth, step: int | TileWidth = 1, *, vector: bool = False
    ) -> Iterator[str]:
        """A loop from 0, which yields its counter. With only one turn there is no loop, and the counter is "0".

        `vector` marks the loop that the compiler should vectorize. GCC would first unroll a short one, and then fail.
        """
        if str(stop).isdigit() and 0 < int(str(stop)) <= _either(step).narrow:
            yield "0"
            return
        if vector:
            self.add("TINYNET_VECTOR_LOOP")
        with self.block(f"for (int {name} = 0; {name} < {stop}; {name}{'++' if step == 1 else f' += {step}'})"):
            yield name

    @contextmanager
    def accumulation(self, name: str, stop: TileWidth) -> Iterator[str]:
        """A vector loop that adds to sums which should stay in registers for all turns of the loops around it.

        Its body reads and writes through `lanes_at`. For clang that is a vector of all `stop` floats, which must be a
        power of two, and for other compilers one float.
        """
        self.add(f"typedef float lanes TINYNET_LANES({stop});", "TINYNET_ONE_TURN;", "TINYNET_VECTOR_LOOP")
        with self.block(f"for (int {name} = 0; {name} < {stop}; {name} += (int)(sizeof(lanes) / sizeof(float)))"):
            yield name

    @contextmanager
    def loops(self, stem: str, sizes: Sequence[int | str]) -> Iterator[list[str]]:
        """Nested loops, of which the last is the innermost. Yields their counters."""
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(f"{stem}{axis}", size)) for axis, size in enumerate(sizes)]

    def run_length(self, name: str, total: int, first: str, most: int | TileWidth) -> str:
        """The length of the run from `first` on, where `total` items are cut into runs of `most`."""
        if first == "0":  # The loop has one turn.
            return str(total)
        if not total % _either(most).wide:
            return str(most)
        return self.let("int", name, f"{total} - {first} < {most} ? {total} - {first} : {most}")

    def text(self) -> str:
        """The statements, without the constants that nothing uses, of which compilers would warn."""
        kept: list[str] = []  # from the last line backwards
        for line in reversed(self._lines):
            if declaration := _DECLARATION.match(line):
                indent = line[: len(line) - len(line.lstrip())]
                scope = itertools.takewhile(re.compile(indent).match, reversed(kept))
                if not any(mentions(later, declaration[1]) for later in scope):
                    continue
            kept.append(line)
        return "\n".join(reversed(kept))
