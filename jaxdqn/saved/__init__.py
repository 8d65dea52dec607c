"""Loads what a run directory holds: results, policies, checkpoints and replay."""
