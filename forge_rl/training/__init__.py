"""The trainer: from scored groups to new weights."""
