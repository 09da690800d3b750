"""`python -m mvh` is the `mvh` command."""

import sys

from mvh.cli import main

if __name__ == "__main__":
    sys.exit(main())
