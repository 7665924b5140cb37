"""`python -m towers.train`, the same as `towers train`."""

import sys

from towers.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
