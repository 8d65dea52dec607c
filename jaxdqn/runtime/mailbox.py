"""Messages between processes, through the key-value store of JAX's coordinator.

A collective would go through NCCL on a GPU, which fails when each process sees only its own GPU.
"""

import json
from typing import Any

import jax
from jax._src import distributed

_FOREVER_MS = 2**31 - 1  # no timeout: heartbeats reveal a dead process, and a stuck one reports itself
_ALL = "all"


class Mailbox:
    """In each exchange, every process posts a message. Process 0 collects the messages and posts the list."""

    def __init__(self) -> None:
        self._round = 0

    @property
    def _store(self) -> Any:
        return distributed.global_state.client

    def _key(self, sender: int | str) -> str:
        return f"jaxdqn/{self._round}/{sender}"

    def _await(self, sender: int | str) -> str:
        return self._store.blocking_key_value_get(self._key(sender), _FOREVER_MS)

    def post(self, message: Any) -> None:
        """Posts this process's message for the current exchange, without waiting for the other processes."""
        self._store.key_value_set(self._key(jax.process_index()), json.dumps(message))

    def exchange(self, message: Any) -> list[Any]:
        """Posts `message` and returns every process's message, in process order."""
        self.post(message)
        if jax.process_index() == 0:
            messages = f"[{','.join(map(self._await, range(jax.process_count())))}]"
            self._store.key_value_delete(f"jaxdqn/{self._round - 1}")  # every process has read that exchange
            self._store.key_value_set(self._key(_ALL), messages)
        else:
            messages = self._await(_ALL)
        self._round += 1
        return json.loads(messages)
