"""The machine and the process: hardware, signals, environment variables, extras, profiles, seeds, text."""
