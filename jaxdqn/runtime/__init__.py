"""Traces a run's program, places runs on devices, and compiles and calls the program."""
