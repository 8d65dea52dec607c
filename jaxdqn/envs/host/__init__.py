"""Gymnasium environments, which run on the host."""
