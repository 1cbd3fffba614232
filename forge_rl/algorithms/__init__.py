"""The maths of GRPO and its relatives, as plain functions."""
