"""`python -m mixcomm` is the `mixcomm` command."""

import sys

from mixcomm._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
