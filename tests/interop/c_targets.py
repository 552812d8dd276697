"""The C export over the whole case table, on each target, and its web page in a browser.

These are too slow for the suite, so .ci/c_export runs them.
"""

import numpy as np
import pytest

import mnist_autoencoder
import tinynet as tn
import web_autoencoder
from tests.helpers import browser, c_programs
from tests.helpers.c_programs import STRICT_C99, run
from tests.helpers.cases import CASES

# A vector table of two entries, and a reset handler that turns on the floating-point unit.
CORTEX_START = """\
extern void _start(void);
static void reset(void) {
    *(volatile unsigned *)0xE000ED88u |= 0xFu << 20;
    __asm__ volatile("dsb; isb");
    _start();
}
__attribute__((section(".vectors"), used)) static const struct { unsigned stack; void (*reset)(void); } vectors = {
    0x20400000u, reset};
"""
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
WASI_RUNNER = """\
const wasi = new (require("node:wasi").WASI)({ version: "preview1", preopens: { ".": "." } });
WebAssembly.instantiate(require("node:fs").readFileSync("a.out"), { wasi_snapshot_preview1: wasi.wasiImport })
    .then(({ instance }) => { process.exitCode = wasi.start(instance); });
"""


@pytest.fixture(scope="module")
def predictions():
    return list(map(c_programs.prediction_job, CASES))


def check(jobs, folder, compiler, runner):
    c_programs.write_program(jobs, folder)
    run(*compiler, *STRICT_C99, "main.c", "-lm", cwd=folder)
    run(*runner, cwd=folder)
    c_programs.check_outputs(jobs, folder)


def test_predictions_and_gradients_under_the_sanitizers(predictions, tmp_path):
    jobs = predictions + [c_programs.gradient_job(case) for case in CASES if case.trains]
    check(jobs, tmp_path, ["gcc", *SANITIZERS], ["./a.out"])


def test_wide_tiles_under_the_sanitizers(predictions, tmp_path):
    """Code that sees no vector unit takes the tiles of AVX-512, which the processor may lack."""
    check(predictions, tmp_path, ["gcc", "-U__SSE2__", *SANITIZERS], ["./a.out"])


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_vectorized(compiler, predictions, tmp_path):
    check(predictions, tmp_path, [compiler, "-O3", "-march=native"], ["./a.out"])


def test_cortex_m4(predictions, tmp_path):
    (tmp_path / "start.c").write_text(CORTEX_START)
    linking = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "start.c"]
    board = ["-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting"]
    check(
        predictions,
        tmp_path,
        ["arm-none-eabi-gcc", *CORTEX_M4, "-Os", *linking],
        ["qemu-system-arm", *board, "-kernel", "a.out"],
    )


def test_webassembly(predictions, tmp_path):
    (tmp_path / "run.js").write_text(WASI_RUNNER)
    compiler = ["clang", "--target=wasm32-wasi", "--sysroot=/usr", "-O2", "-msimd128"]
    check(predictions, tmp_path, compiler, ["node", "--experimental-wasi-unstable-preview1", "run.js"])


def test_the_web_page_redraws_what_the_mouse_draws(tmp_path):
    mnist_autoencoder.main(["--samples", "4000", "--epochs", "2", "--out", str(tmp_path)])
    web_autoencoder.main(["--model", str(tmp_path / "model.safetensors"), "--out", str(tmp_path)])

    def channel(page, context, number):
        return (
            np.reshape(page.evaluate(f"[...{context}.getImageData(0, 0, 28, 28).data]")[number::4], (1, 1, 28, 28))
            / 255
        )

    with browser.opened(tmp_path / "index.html", tmp_path / "profile") as page:
        page.evaluate("ready")
        page.drag("drawing", (0.3, 0.3), (0.7, 0.3), (0.45, 0.85))  # a seven
        ink, shown = channel(page, "pen", 3), channel(page, "result", 0)
        page.drag("clear", (0.5, 0.5))
        assert not channel(page, "pen", 3).any()
    assert ink[0, 0, 8, 9:19].min() > 0.9
    assert ink[0, 0, :, :6].max() == 0
    assert shown.max() > 0.5
    np.testing.assert_allclose(shown, tn.load(tmp_path / "model.safetensors").predict(ink), atol=0.51 / 255)
