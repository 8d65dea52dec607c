"""Chooses the directory for a request, and reconciles the two. Only `opening` writes, after the last refusal."""
