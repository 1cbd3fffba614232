"""One module or package for each `forge-rl` command."""
