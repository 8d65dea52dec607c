"""Runs one experiment on several processes, through `jax.distributed`. A single process exchanges no messages."""

import dataclasses
import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax._src import distributed, xla_bridge

from jaxdqn.errors import InputError, RunError
from jaxdqn.runtime import devices, launchers
from jaxdqn.runtime.fallbacks import Fallback, Recoverable
from jaxdqn.runtime.mailbox import Mailbox
from jaxdqn.runtime.watchdog import Watchdog

HEARTBEAT_SECONDS = 60
JOIN_SECONDS = 100

_RESUME = "Run the same command again to resume from the last checkpoint."
_mailbox = Mailbox()
_watchdog = Watchdog(farewell=lambda: _mailbox.post({"is_stuck": True}))


class _KnownToAll(Exception):
    """Marks an error that every process already knows of."""


class _HostFailed(_KnownToAll, RunError):
    pass


class _HostRefused(_KnownToAll, InputError):
    pass


class _HostFallsBack(_KnownToAll, Recoverable):
    pass


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to join the cluster. A field left as None is taken from the launcher (Slurm or Open MPI)."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


def _loopback(address: str) -> str | None:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return "127.0.0.1" if host == "localhost" else host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return None


def _keep_collectives_on(host: str) -> None:
    """Binds the CPU collectives to `host`. JAX would bind them to whatever the machine's name resolves to."""

    def client() -> Any:
        from jax._src.lib import _jax

        state: Any = distributed.global_state
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(state.client, hostname=host))

    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)


def join(launch: Launch) -> None:
    """Sets up the devices, joining other processes only if `launch` or a launcher's variables name some."""
    launcher = launchers.name()
    if jax.distributed.is_initialized() or (launch == Launch() and not launcher):
        return devices.configure()
    address = launch.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    count, index = launch.num_processes, launch.process_id
    if launcher == "ompi" and count is None and index is None:
        count, index = int(os.environ["OMPI_COMM_WORLD_SIZE"]), int(os.environ["OMPI_COMM_WORLD_RANK"])
    if launcher == "ompi" and address is None and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        raise InputError("Open MPI 5 does not say where its processes meet. Give --coordinator HOST:PORT.")
    if not launcher and (address is None or count is None or index is None or not 0 <= index < count):
        raise InputError(
            "without Slurm or Open MPI, give --coordinator, --num-processes N and --process-id (0 to N-1)."
        )
    if address and not address.rpartition(":")[2].isdigit():
        raise InputError(f"the coordinator must be HOST:PORT, not {address!r}.")
    if xla_bridge.backends_are_initialized():
        raise InputError(
            "JAX started before the hosts could join. Call jaxdqn.run before importing gymnax or making arrays."
        )
    local = _loopback(address or "")
    if local and address:
        address = address.replace("localhost", local)
        _keep_collectives_on(local)
    sharing = launchers.processes_here() if launcher == "ompi" else 1  # Slurm gives each task separate cores
    devices.configure((count or 1) if local else sharing)
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM itself
    jax.distributed.initialize(
        address,
        count,
        index,
        local_device_ids=launchers.own_cards(),
        cluster_detection_method=launcher or "deactivate",
        coordinator_bind_address=address if local else None,
        initialization_timeout=JOIN_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=HEARTBEAT_SECONDS,
    )


def is_leader() -> bool:
    return jax.process_index() == 0


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        with _watchdog.meeting():
            return _mailbox.exchange(message)
    except jax.errors.JaxRuntimeError as error:
        raise _HostFailed(f"lost contact with another host. {_RESUME}") from error


def _values(messages: list[dict[str, Any]]) -> list[Any]:
    """Returns each host's value, or raises the same exception on every host. Failures come before fallbacks."""
    for host, message in enumerate(messages):
        if "refusal" in message:
            raise _HostRefused(message["refusal"])
        if "failure" in message:
            raise _HostFailed(f"host {host} failed: {message['failure']}\n{_RESUME}")
        if "is_stuck" in message:
            raise _HostFailed(f"lost contact with host {host}, which was stuck. {_RESUME}")
    for message in messages:
        if "fallback" in message:
            raise _HostFallsBack(Fallback(*message["fallback"]))
    return [message["value"] for message in messages]


def gather(value: Any) -> list[Any]:
    """Returns every process's `value`, which must be JSON data. Every process must call this, unless it has failed."""
    return [value] if jax.process_count() == 1 else _values(_exchange({"value": value}))


def from_leader(value: Any) -> Any:
    return gather(value if is_leader() else None)[0]


@contextmanager
def together() -> Iterator[None]:
    """Passes an exception raised in this block to the other processes at their next `gather`, so that none hangs."""
    if jax.process_count() == 1:
        yield
        return
    with _watchdog.watching():
        try:
            yield
        except _KnownToAll:
            raise
        except Recoverable as error:
            _values(_exchange({"fallback": error.fallback}))  # raises the same fallback on every host
        except BaseException as error:
            failure = {"failure": f"{type(error).__name__}: {error}"}
            with suppress(_HostFailed):
                _exchange({"refusal": str(error)} if isinstance(error, InputError) else failure)
            raise
        gather(None)


def check_agreement(facts: dict[str, Any]) -> None:
    first, *others = gather(facts)
    for host, other in enumerate(others, 1):
        if keys := sorted(key for key in first.keys() | other.keys() if first.get(key) != other.get(key)):
            lines = "".join(f"\n  {key}: {first.get(key)!r} and {other.get(key)!r}" for key in keys)
            raise InputError(f"hosts 0 and {host} disagree:{lines}\nStart all with the same command and versions.")
