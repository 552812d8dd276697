# Installs the wheel in dist/, trains the README's model on the kernels that the argument names, and runs the tests.
set -eu
unset CI # These machines lack the oracles and Vulkan, whose tests would otherwise fail instead of skipping.
python -m pip install --only-binary :all: "$(echo dist/*.whl)[test]"
python .ci/readme_model.py "$1"
python -m pytest -n auto -m "not slow"
