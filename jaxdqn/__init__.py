"""Fast, exactly reproducible DQN-family experiments in JAX.

The names in `__init__.pyi` load on first use, so that importing jaxdqn is quick and starts no JAX backend.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
