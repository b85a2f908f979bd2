"""`python -m codecjar` is the `codecjar` command."""

import sys

from codecjar.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
