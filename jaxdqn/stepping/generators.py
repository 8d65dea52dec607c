"""Gives each environment its own copy of the global random generators, so that its seed decides all that it draws."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

_numpy: Any = np.random  # its stubs leave out the two functions that swap its generator
_turn = threading.RLock()


class Generators:
    """The state of `random`, `numpy.random` and, if it is in use, PyTorch's generator. Enter it within `borrowed`."""

    def __init__(self, seed: int | None = None) -> None:
        """With no seed, the state that they have now."""
        self._torch: Any = sys.modules.get("torch")
        if seed is None:
            self.__exit__()
            return
        self._numpy: Any = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()
        self._torch_state = self._torch and self._torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> Self:
        _numpy.set_bit_generator(self._numpy)
        random.setstate(self._python)
        if self._torch:
            self._torch.set_rng_state(self._torch_state)
        return self

    def __exit__(self, *_: Any) -> None:
        self._numpy, self._python = _numpy.get_bit_generator(), random.getstate()
        self._torch_state = self._torch and self._torch.get_rng_state()


@contextmanager
def borrowed() -> Iterator[None]:
    """The global generators, for one thread at a time. They are left as they were found."""
    with _turn:
        theirs = Generators()
        try:
            yield
        finally:
            theirs.__enter__()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with borrowed(), Generators(seed):
        yield
