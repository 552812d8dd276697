"""`python -m tinynet`, which is the `tinynet` command."""

import sys

from tinynet.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
