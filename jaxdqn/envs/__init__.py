"""Environments: batched `reset` and `step`, from a JAX suite, Gymnasium or the user.

Names load on first use, since worker processes import `host.stepping` and must not import JAX. Importing gymnax starts
the JAX backend, so nothing here imports gymnax until an environment is built.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
