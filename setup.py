import sys

from setuptools import setup

# A wheel serves this Python and later ones. Not earlier ones: from 3.15 on, the extension has a name that they miss.
TAG = f"cp3{sys.version_info.minor}"

setup(cffi_modules=["native/build_cpu.py:ffi"], options={"bdist_wheel": {"py_limited_api": TAG}})
