"""Race the training of char-transformer. It takes the options of `python -m benchmarks train`."""

import sys

from benchmarks.__main__ import main
from benchmarks.transformer.spec import CHAR_TRANSFORMER
from benchmarks.workloads import WORKLOADS

if __name__ == "__main__":
    WORKLOADS[CHAR_TRANSFORMER.name] = CHAR_TRANSFORMER
    sys.exit(main(["train", "--workloads", CHAR_TRANSFORMER.name, *sys.argv[1:]]))
