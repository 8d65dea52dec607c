"""Helpers that make XLA fast and correct: loop and scatter rewrites, 32-bit precision, and a version check."""
