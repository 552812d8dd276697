"""Build tinynet's sdist and, from it, wheels for every platform, on any one machine.

It needs the `release` extra, whose zig compiles for them all, and micromamba, which fetches their Python headers.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHON, PYTHON_TAG = "3.11", "cp311"  # the oldest that is supported; the wheels also serve every later one
MAX_WHEEL_BYTES = 5_000_000


class Platform(NamedTuple):
    """One platform, by its names in a wheel's tag, in zig and in conda-forge."""

    tag: str
    zig_target: str
    conda_platform: str


PLATFORMS = {
    "linux-x86_64": Platform("manylinux_2_17_x86_64", "x86_64-linux-gnu.2.17", "linux-64"),
    "linux-aarch64": Platform("manylinux_2_17_aarch64", "aarch64-linux-gnu.2.17", "linux-aarch64"),
    "musl-x86_64": Platform("musllinux_1_2_x86_64", "x86_64-linux-musl", "linux-64"),  # the stable ABI is the same
    "macos-arm64": Platform("macosx_11_0_arm64", "aarch64-macos.11.0", "osx-arm64"),
    "macos-x86_64": Platform("macosx_11_0_x86_64", "x86_64-macos.11.0", "osx-64"),
    "windows-x86_64": Platform("win_amd64", "x86_64-windows-gnu", "win-64"),
}


def build(source: Path, out: Path, *options: str, **variables: str) -> Path:
    """Build one distribution of the project in `source`, and move it into `out`."""
    with tempfile.TemporaryDirectory(dir=out) as folder:
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, *options, str(source)]
        done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            sys.exit(done.stdout.decode(errors="replace"))
        (built,) = Path(folder).iterdir()
        return built.replace(out / built.name)


def fetch_headers(platform: Platform, prefix: Path) -> Path:
    """Unpack the platform's Python into `prefix`, and return the folder of its headers."""
    options = ["--yes", "--quiet", "--no-deps", "--no-pyc", "--override-channels", "--channel", "conda-forge"]
    where = ["--prefix", str(prefix), "--platform", platform.conda_platform]
    subprocess.run(["micromamba", "create", *options, *where, f"python={PYTHON}"], check=True)
    (header,) = prefix.glob("include/**/Python.h")
    return header.parent


def build_wheel(sdist: Path, platform: Platform, out: Path) -> Path:
    """Build one wheel from a fresh copy of the sdist, so that nothing of another build gets into it."""
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(sdist) as archive:
            archive.extractall(scratch, filter="data")
        (source,) = Path(scratch).iterdir()
        return build(
            source,
            out,
            "--wheel",
            f"--config-setting=--build-option=--plat-name={platform.tag} --py-limited-api={PYTHON_TAG}",
            TINYNET_ZIG_TARGET=platform.zig_target,
            TINYNET_PYTHON_HEADERS=str(fetch_headers(platform, Path(scratch, "python"))),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Build tinynet's sdist and wheels.")
    parser.add_argument("--only", nargs="+", choices=PLATFORMS, default=list(PLATFORMS), help="default: all of them")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="default: dist/")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    sdist = build(ROOT, out, "--sdist")
    for name in arguments.only:
        wheel = build_wheel(sdist, PLATFORMS[name], out)
        size = wheel.stat().st_size
        print(f"{wheel.name}: {size:,} bytes", flush=True)
        if size >= MAX_WHEEL_BYTES:
            sys.exit(f"a wheel must stay under {MAX_WHEEL_BYTES:,} bytes")


if __name__ == "__main__":
    main()
