"""Scoring a policy on prompts that it is not trained on: during a run, and by `forge-rl eval`."""
