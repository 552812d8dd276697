"""Compiles the C extension, with the system's GCC or clang, or with zig.

zig builds the wheels of tools/build_wheels.py, which names a target and that target's Python in the environment. It
also serves on Windows, where Microsoft's compiler lacks the kernels' vector extensions and MinGW's GCC misaligns
vectors on the stack.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# A wheel serves this Python and later ones. Not earlier ones: from 3.15 on, the extension has a name that they miss.
TAG = f"cp3{sys.version_info.minor}"
COMPILING_COMMANDS = {"bdist_wheel", "editable_wheel", "build_ext"}
NO_COMPILER = (
    "error: building tinynet needs {needs}; install that, or install a wheel, which needs no compiler: "
    "tinynet-*-abi3-*.whl for manylinux, musllinux, macosx or win_amd64 (see docs/platforms.md)"
)

ZIG_TARGET = os.environ.get("TINYNET_ZIG_TARGET", "x86_64-windows-gnu" if sys.platform == "win32" else "")
HEADERS = Path(os.environ.get("TINYNET_PYTHON_HEADERS", sysconfig.get_path("include")))
ZIG = [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGET]


class ParallelBuild(build_ext):
    """Compiles the files side by side. Each instruction set takes a minute or more, and setuptools goes one by one."""

    def build_extension(self, extension: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_together(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_together
        super().build_extension(extension)


class ZigBuild(build_ext):
    """One call of zig compiles and links, so that none of the flags that built the running Python reach the target."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".pyd" if "windows" in ZIG_TARGET else ".abi3.so")

    def build_extension(self, extension: Extension) -> None:
        path = Path(self.get_ext_fullpath(extension.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-s", "-DNDEBUG", *extension.extra_compile_args]
        flags += [f"-I{folder}" for folder in (*extension.include_dirs, HEADERS)]
        flags += [f"-D{name}={value}" for name, value in extension.define_macros]
        if "windows" in ZIG_TARGET:
            import_library = Path(self.build_temp, "unused.lib")  # would otherwise be left in the package
            flags += [str(HEADERS.parent / "libs/python3.lib"), f"-Wl,--out-implib,{import_library}"]
        elif "macos" in ZIG_TARGET:
            flags += ["-undefined", "dynamic_lookup"]  # Python's functions come from the process that loads it
        if subprocess.run([*ZIG, *extension.sources, *flags, "-o", path]).returncode:
            raise CompileError(f"zig could not build the extension for {ZIG_TARGET}")


def require_compiler() -> None:
    """Stop with one line, before a build's log can bury it, unless the compiler runs and finds Python's headers."""
    if ZIG_TARGET:
        compiler, needs = ZIG, "the package ziglang and Python's C headers"
    else:
        name = os.environ.get("CC") or sysconfig.get_config_var("CC")
        compiler, needs = shlex.split(name), f"GCC or clang (it tried {name!r}) and Python's C headers"
    flags = shlex.split(os.environ.get("CFLAGS", ""))
    try:
        subprocess.run([*compiler, *flags, f"-I{HEADERS}", "-E", HEADERS / "Python.h"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(NO_COMPILER.format(needs=needs))


if COMPILING_COMMANDS.intersection(sys.argv):
    require_compiler()

setup(
    cffi_modules=["native/build_cpu.py:ffi"],
    cmdclass={"build_ext": ZigBuild if ZIG_TARGET else ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": TAG}},
)
