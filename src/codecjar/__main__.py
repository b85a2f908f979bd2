"""`python -m codecjar` is the `codecjar` command."""

import sys

from codecjar.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
