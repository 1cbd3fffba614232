"""The maths of GRPO, as plain functions."""
