"""The text of the header and of the source file."""

from collections.abc import Sequence
from typing import NamedTuple

from tinynet.interop.c.function import SEED
from tinynet.interop.c.ports import CPort
from tinynet.interop.c.syntax import INDENT, comment, literal, mentions
from tinynet.interop.c.translate import Translation

_PREAMBLE = """\
#include <math.h>

#ifndef TINYNET_STEP /* Several models may be included in one file. */
typedef char tinynet_needs_an_int_of_32_bits[sizeof(int) >= 4 ? 1 : -1];
#ifdef __cplusplus
#define TINYNET_RESTRICT __restrict
#else
#define TINYNET_RESTRICT restrict
#endif
#ifdef __GNUC__ /* Inlined steps would add up their stack frames. */
#define TINYNET_STEP static __attribute__((noinline)) void
#else
#define TINYNET_STEP static void
#endif
#if defined(__GNUC__) && (defined(__SSE2__) || defined(__ARM_NEON))
#define TINYNET_ALIGNED __attribute__((aligned(64)))
#else
#define TINYNET_ALIGNED
#endif
#if defined(__GNUC__) && (defined(__SSE2__) || defined(__ARM_NEON)) && __GNUC__ >= 8
#define TINYNET_VECTOR_LOOP _Pragma("GCC unroll 4") /* GCC would unroll a short loop instead of vectorizing it. */
#else
#define TINYNET_VECTOR_LOOP
#endif
#if defined(__GNUC__) && !defined(__clang__) /* GCC would merge turns of the loop, and spill the sums from registers. */
#define TINYNET_ONE_TURN __asm__ __volatile__("" :)
#else
#define TINYNET_ONE_TURN
#endif
#if (defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)) && !defined(__AVX512F__)
#define TINYNET_TILE(wide, narrow) narrow /* The sums of a wide tile would not fit in the registers. */
#else
#define TINYNET_TILE(wide, narrow) wide
#endif
#if defined(__clang__) && (defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__))
/* clang keeps sums in registers only if they are vectors from the start. */
#define TINYNET_LANES(count) __attribute__((vector_size(4 * (count)), aligned(4), may_alias))
#else
#define TINYNET_LANES(count)
#endif
#endif"""


class Module(NamedTuple):
    """A translated model. `name` is the prefix of its identifiers, and `label` is the model's own name."""

    name: str
    label: str
    header_name: str
    inputs: Sequence[CPort]
    outputs: Sequence[CPort]
    state: Sequence[CPort]  # one for a stream, and otherwise none
    translation: Translation

    @property
    def ports(self) -> list[CPort]:
        """The caller's arrays, in the order of the parameters."""
        return [*self.inputs, *self.outputs, *self.state]

    @property
    def signature(self) -> str:
        """The declaration of the entry point."""
        parameters = [f"const {port.c_type} *{port.name}" for port in self.inputs]
        parameters += [f"{port.c_type} *{port.name}" for port in (*self.outputs, *self.state)]
        parameters += ["void *workspace", *[f"uint32_t {SEED}"] * self.translation.is_random]
        return f"void {self.name}_predict({', '.join(parameters)})"

    def _port_macros(self, port: CPort) -> str:
        macros = {"RANK": len(port.shape), "SHAPE": f"{{{', '.join(map(str, port.shape or (1,)))}}}", "SIZE": port.size}
        if port.scale is not None:
            macros["SCALE"] = f"{literal(port.scale)} /* A value is its byte times this. */"
        return "\n".join(f"#define {f'{self.name}_{port.name}'.upper()}_{key} {value}" for key, value in macros.items())

    def header(self) -> str:
        """The text of the header."""
        macro = self.name.upper()
        ports = "\n\n".join(map(self._port_macros, self.ports))
        notes = ""
        if self.state:
            notes += "\n * The state carries a sequence from call to call. Fill it with zeros to start one."
        if self.translation.is_random:
            notes += "\n * The model draws random numbers, which follow from the seed."
        return f"""\
{comment(f"{self.label}, exported by tinynet.")}
#ifndef {macro}_TINYNET_H
#define {macro}_TINYNET_H

#include <stdint.h>

/* Each array holds one sample in row-major order, with the shape that it has in Python. */
{ports}

#define {macro}_WORKSPACE_BYTES {self.translation.workspace_bytes} /* RAM, besides the arrays above and the stack */
#define {macro}_CONSTANT_BYTES {self.translation.constant_bytes} /* flash, besides the code */

#ifdef __cplusplus
extern "C" {{
#endif

/* Compute the outputs for one sample. No two arrays may overlap.
 * The workspace has {macro}_WORKSPACE_BYTES bytes, aligned for float; an alignment of 64 is fastest. It keeps nothing
 * between calls, and calls that run at the same time each need their own.{notes}
 */
{self.signature};

#ifdef __cplusplus
}}
#endif

#endif
"""

    def source(self) -> str:
        """The text of the source file."""
        calls = self.translation.calls
        text = "\n".join(calls)
        uses_memory = mentions(text, "memory")
        statements = [
            "unsigned char *const memory = (unsigned char *)workspace;" if uses_memory else "(void)workspace;"
        ]
        statements += [f"(void){port.name};" for port in self.inputs if not mentions(text, port.name)]
        body = "".join(f"{INDENT}{statement}\n" for statement in statements + calls)
        code = "\n\n".join([_PREAMBLE, *self.translation.definitions, f"{self.signature} {{\n{body}}}\n"])
        title = comment(f"{self.label}, exported by tinynet. The header says how to call it.")
        return f'{title}\n#include "{self.header_name}"\n\n{code.replace("$", f"{self.name}_")}'
