"""Gives each environment its own copy of the shared random generators, so that its seed decides all that it draws."""

import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

_numpy: Any = np.random  # NumPy's type stubs omit `get_bit_generator` and `set_bit_generator`
_python: Any = random
_lock = threading.RLock()


class _Entropy(threading.local):
    """The per-thread source of seeds for unseeded generators, such as `default_rng(None)`. The default is the OS."""

    source: random.Random = random.SystemRandom()


_entropy, _seed_python = _Entropy(), random.Random.seed


def _bits(count: int) -> int:
    return _entropy.source.getrandbits(count)


def _seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    _seed_python(self, _bits(128) if a is None else a, version)


_STAND_INS = _bits, _seed, _seed.__get__(_python._inst)


def _state_of(generator: Any) -> Any:
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def _fresh_state(generator: Any, seed: int) -> Any:
    return _state_of(random.Random(seed) if isinstance(generator, random.Random) else type(generator)(seed))


class Generators:
    """A saved state of `random`, `numpy.random`, PyTorch's generator if it is imported, and the generators in `own`.

    `own` holds the user's `random.Random`s and NumPy bit generators. Use this context manager only inside `borrowed`.
    """

    def __init__(self, seed: int | None = None, own: Sequence[Any] = ()) -> None:
        """Derives the states from `seed`, or captures the current states if it is None."""
        self._torch: Any = sys.modules.get("torch")
        self._own = own
        if seed is None:
            self._entropy = _entropy.source
            self.__exit__()
            return
        self._entropy = random.Random(f"entropy {seed}")
        self._numpy: Any = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()
        self._torch_state = self._torch and self._torch.Generator().manual_seed(seed).get_state()
        self._own_states = [_fresh_state(generator, self._entropy.getrandbits(128)) for generator in own]

    def __enter__(self) -> Self:
        _entropy.source = self._entropy
        _numpy.set_bit_generator(self._numpy)
        random.setstate(self._python)
        if self._torch:
            self._torch.set_rng_state(self._torch_state)
        for generator, state in zip(self._own, self._own_states, strict=True):
            if isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.state = state
        return self

    def __exit__(self, *_: Any) -> None:
        self._numpy, self._python = _numpy.get_bit_generator(), random.getstate()
        self._torch_state = self._torch and self._torch.get_rng_state()
        self._own_states = list(map(_state_of, self._own))


@contextmanager
def borrowed(own: Sequence[Any] = ()) -> Iterator[None]:
    """Locks the shared generators for this thread, and restores their states on exit."""
    with _lock:
        theirs, seeding = Generators(own=own), (_numpy.bit_generator.randbits, _python.Random.seed, _python.seed)
        _numpy.bit_generator.randbits, _python.Random.seed, _python.seed = _STAND_INS
        try:
            yield
        finally:
            _numpy.bit_generator.randbits, _python.Random.seed, _python.seed = seeding
            theirs.__enter__()


@contextmanager
def seeded(seed: int, own: Sequence[Any] = ()) -> Iterator[None]:
    with borrowed(own), Generators(seed, own):
        yield
