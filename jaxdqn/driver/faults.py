"""Runs that a NaN or an infinity has stopped: what is stored of them, and what the user is told."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from jaxdqn.errors import RunError
from jaxdqn.store.manifest import Manifest

_MOST_LISTED = 8


class Fault(NamedTuple):
    """Why a run stopped. It is plain data, since hosts exchange it."""

    run: int
    status: Literal["diverged", "failed"]  # "failed" if the environment gave the value
    step: int
    cause: str
    is_in_evaluation: bool = False  # if so, the run's training state is sound


def listed(faults: Sequence[Fault]) -> str:
    """A line for each of the first few `faults`, and a count of the rest."""
    ordered = sorted(faults)
    lines = [f"Run {x.run} {x.status} at step {x.step}: {x.cause}." for x in ordered[:_MOST_LISTED]]
    if rest := ordered[_MOST_LISTED:]:
        lines.append(f"So did {len(rest)} more.")
    return "\n".join(lines)


def divergences(manifest: Manifest, runs: Sequence[int]) -> list[Fault]:
    """The faults of those `runs` that have diverged in earlier starts."""
    diverged = {run: manifest.runs[run] for run in runs if manifest.runs[run].status == "diverged"}
    return [Fault(run, "diverged", stored.step or 0, stored.cause) for run, stored in diverged.items()]


def error_for(failures: Sequence[Fault], path: Path) -> RunError:
    return RunError(
        f"{listed(failures)}\nThe last good policy and any checkpoint are kept in {path}. "
        "The same command tries again from there."
    )
