"""Describes the C extension to cffi; setup.py builds it."""

import os
import shlex
from pathlib import Path

from cffi import FFI

SOURCES = Path("native/cpu")
FLAGS = ["-std=gnu11", "-O2", "-g0", "-Wall", "-Wextra", "-pthread", "-fvisibility=hidden"]
FLAGS += ["-ffp-contract=off"]  # only mul_add fuses, so every inlined copy of a formula rounds alike
FLAGS += ["-Wframe-larger-than=16384"]  # kernels also run on the caller's stack, which may be small

ffi = FFI()
ffi.cdef((SOURCES / "plan.h").read_text(encoding="utf-8"))
ffi.set_source(
    "tinynet._cpu",
    '#include <stdint.h>\n#include "plan.h"',
    sources=sorted(map(str, SOURCES.rglob("*.c"))),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    include_dirs=[str(SOURCES)],
    extra_compile_args=FLAGS + shlex.split(os.environ.get("CFLAGS", "")),  # the builder's own flags come last, and win
    libraries=["m"],
    extra_link_args=["-pthread"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
)
