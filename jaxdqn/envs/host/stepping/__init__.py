"""Stepping Gymnasium environments, here or in worker processes. Nothing in it imports JAX, so workers stay light."""
