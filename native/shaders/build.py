"""Compile the shaders into the package, with glslang: python native/shaders/build.py [FOLDER]"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGED = HERE.parents[1] / "tinynet" / "backends" / "vulkan" / "shaders"


def build(folder: Path) -> None:
    for source in sorted(HERE.glob("*.comp")):
        target = folder.resolve() / f"{source.stem}.spv"
        subprocess.run(["glslangValidator", "--quiet", "--target-env", "vulkan1.1", "-o", target, source], check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else PACKAGED)
