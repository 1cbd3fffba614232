"""`python -m forge_rl.main --config RECIPE [OVERRIDE...]`, the same as `forge-rl train`."""

import sys

from forge_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
