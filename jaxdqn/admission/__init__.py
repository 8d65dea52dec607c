"""Chooses a request's run directory, and checks the request against it. Only `opening` writes, after every check."""
