"""Check that each wheel holds one extension, for the system and processor in its name, and needs no newer glibc."""

import subprocess
import sys
import zipfile

# By the end of the wheel's name: the extension's file, and how `file` describes it.
EXPECTED = {
    "manylinux_2_17_x86_64.whl": ("_cpu.abi3.so", "ELF 64-bit LSB shared object, x86-64"),
    "manylinux_2_17_aarch64.whl": ("_cpu.abi3.so", "ELF 64-bit LSB shared object, ARM aarch64"),
    "musllinux_1_2_x86_64.whl": ("_cpu.abi3.so", "ELF 64-bit LSB shared object, x86-64"),
    "macosx_11_0_arm64.whl": ("_cpu.abi3.so", "Mach-O 64-bit arm64"),
    "macosx_11_0_x86_64.whl": ("_cpu.abi3.so", "Mach-O 64-bit x86_64"),
    "win_amd64.whl": ("_cpu.pyd", "PE32+ executable (DLL)"),
}


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout.decode()


for wheel in sys.argv[1:]:
    platform = wheel.rpartition("-cp311-abi3-")[2]
    extension, kind = EXPECTED[platform]
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if name.startswith("tinynet/_cpu.")}
        assert names == {"tinynet/_cpu.pyi", f"tinynet/{extension}"}, names
        library = archive.read(f"tinynet/{extension}")
    assert kind in (description := output("file", "-", input=library)), description
    assert (b"GLIBC_" in library) == platform.startswith("manylinux")
    if platform.startswith("manylinux"):
        verdict = " ".join(output("auditwheel", "show", wheel).split())
        assert f'consistent with the following platform tag: "{platform.removesuffix(".whl")}"' in verdict, verdict
    print(f"{platform} is sound")
