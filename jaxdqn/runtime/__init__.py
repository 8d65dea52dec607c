"""Traces a run, places it on devices, compiles it and calls it."""
