"""Chooses the directory for a request, and reconciles the two. It may refuse, and it writes nothing."""
