"""Publishing, saving and loading weights."""
