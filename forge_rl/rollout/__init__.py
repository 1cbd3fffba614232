"""Sampling completions: the `Generator` that the loop calls, and its engines."""
