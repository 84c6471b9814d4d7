"""`python -m tilax`."""

import sys

from tilax.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
