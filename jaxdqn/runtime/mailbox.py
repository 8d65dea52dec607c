"""Messages between processes, through the key-value store of JAX's coordinator.

A collective would go through NCCL on a GPU, which fails where each process sees only its own card.
"""

import json
from typing import Any

import jax
from jax._src import distributed

_FOREVER_MS = 2**31 - 1  # a process that dies is noticed by its heartbeat, and one that is stuck says so
_ALL = "all"


class Mailbox:
    """In each round, every process posts a message. The first process collects them, and posts the list."""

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
        """This process's message for the current round. It does not wait for the others."""
        self._store.key_value_set(self._key(jax.process_index()), json.dumps(message))

    def exchange(self, message: Any) -> list[Any]:
        """Every process's message, in the order of the processes."""
        self.post(message)
        if jax.process_index() == 0:
            messages = f"[{','.join(map(self._await, range(jax.process_count())))}]"
            self._store.key_value_delete(f"jaxdqn/{self._round - 1}")  # whoever posts in a round has read the last
            self._store.key_value_set(self._key(_ALL), messages)
        else:
            messages = self._await(_ALL)
        self._round += 1
        return json.loads(messages)
