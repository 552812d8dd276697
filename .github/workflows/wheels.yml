# Builds each wheel on its own system, installs it there, and runs the tests on it.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-x86_64, runner: ubuntu-24.04, kernels: avx }
          - { platform: linux-aarch64, runner: ubuntu-24.04-arm, kernels: neon }
          - { platform: musl-x86_64, runner: ubuntu-24.04, kernels: avx, image: "python:3.11-alpine" }
          - { platform: macos-arm64, runner: macos-15, kernels: neon }
          - { platform: macos-x86_64, runner: macos-15-intel, kernels: avx }
          - { platform: windows-x86_64, runner: windows-2025, kernels: avx }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install from source, with the tools that build wheels
        run: python -m pip install ".[release]"
      - name: Build the wheel
        run: python tools/build_wheels.py --only ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: tinynet-${{ matrix.platform }}
          path: dist/*.whl
      - name: Leave the wheel as the only copy of the package
        run: python -m pip uninstall --yes tinynet && rm -r tinynet/__init__.py tinynet.egg-info
      - name: Test the wheel
        if: ${{ !matrix.image }}
        run: sh .github/test_wheel.sh ${{ matrix.kernels }}
      - name: Test the wheel in a container
        if: ${{ matrix.image }}
        run: docker run --rm --volume "$PWD:/project" --workdir /project ${{ matrix.image }} sh .github/test_wheel.sh ${{ matrix.kernels }}
