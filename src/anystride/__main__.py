"""`python -m anystride`."""

import sys

from anystride.cli import main

if __name__ == "__main__":
    sys.exit(main())
