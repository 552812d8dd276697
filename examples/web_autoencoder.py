"""Put the model that mnist_autoencoder.py saved into a web page, where it redraws the digits that you draw."""

import argparse
import base64
import subprocess
from pathlib import Path

import common
import tinynet as tn

# The arrays live in WebAssembly's memory, and the page asks for their addresses.
GLUE = """\
#include "model.h"

static float input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE], workspace[MODEL_WORKSPACE_BYTES / sizeof(float)];

__attribute__((export_name("input"))) float *input_address(void) { return input; }
__attribute__((export_name("output"))) float *output_address(void) { return output; }
__attribute__((export_name("predict"))) void predict(void) { model_predict(input, output, workspace); }
"""
DIGIT = (1, 28, 28)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, default=Path("out/autoencoder/model.safetensors"), help="default: %(default)s")
    add("--out", type=Path, default=Path("out/web"), help="folder for the page (default: %(default)s)")
    add("--sysroot", default="/usr", help="where clang finds wasi-libc (default: %(default)s, as on Debian)")
    args = parser.parse_args(argv)
    net = tn.load(args.model)
    if [x.shape for x in (*net.inputs, *net.outputs)] != [DIGIT, DIGIT]:
        raise ValueError(f"the page needs a model from {DIGIT} to {DIGIT}, as mnist_autoencoder.py saves")

    args.out.mkdir(parents=True, exist_ok=True)
    print(net.export_c(args.out / "model.c"))
    (args.out / "glue.c").write_text(GLUE, encoding="utf-8")
    target = ["--target=wasm32-wasi", f"--sysroot={args.sysroot}", "-mexec-model=reactor", "-msimd128"]
    command = ["clang", *target, "-O2", "-s", "model.c", "glue.c", "-o", "model.wasm"]
    if subprocess.run(command, cwd=args.out, check=False).returncode:
        raise RuntimeError("clang could not build WebAssembly; docs/c.md lists the packages that it needs")

    # With the module inside it, the page also works as a local file, from which a browser may fetch nothing.
    module = base64.b64encode((args.out / "model.wasm").read_bytes()).decode()
    page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8").replace("MODULE_IN_BASE64", module)
    (args.out / "index.html").write_text(page, encoding="utf-8")
    print(f"open {args.out / 'index.html'} ({len(page) / 1000:.0f} kB) in a browser")


if __name__ == "__main__":
    common.run(main)
