"""`python -m mixcomm` is the `mixcomm` command."""

import sys

from mixcomm.cli import main

if __name__ == "__main__":
    sys.exit(main())
