"""`python -m benchmarks gpu`: all that we would like to know of a card, in eight minutes and one file."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks import compare
from jaxdqn.errors import suggest

_CHOICES = ("small", "sweep", "pixel-64", "prioritized", "nature", "pqn")
_LAST = "navix"  # an optional suite, which is slow to compile
_FIRST = ("small", "sweep", "wide", "pixel", "pqn")
_LONGEST = 0.2  # the share of the whole time that one part may take, unless it was asked for by name
_GRACE = 5  # seconds kept back for ending a part and writing the file


class Part(NamedTuple):
    module: str
    argument: str


def parts() -> dict[str, Part]:
    """The most telling first, since a slow host may not get through them all."""
    checks = {name: Part("checks", name) for name in ("learning", "resume", "memory")}
    rows = {name: Part("compare", name) for name in compare.workloads(on_gpu=True)}
    choices = {f"choices-{row}": Part("choices", row) for row in _CHOICES}
    last = {f"choices-{_LAST}": Part("choices", _LAST)} if importlib.util.find_spec(_LAST) else {}
    return checks | {name: rows[name] for name in _FIRST} | choices | rows | last


def _last_answer(output: str) -> dict[str, Any]:
    return next((json.loads(line) for line in reversed(output.splitlines()) if line.startswith("{")), {})


def _run(part: Part, seconds: float, cache: str) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang costs only this part."""
    command = [sys.executable, "-m", f"benchmarks.{part.module}", part.argument]
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=compare.ROOT, env=variables, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except BaseException as error:
            os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return _last_answer(process.communicate()[0]) | {"unfinished": f"after {seconds:.0f} s"}
    return _last_answer(output) | ({"error": errors[-2000:]} if process.returncode else {})


@click.command()
@click.argument("names", nargs=-1)
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=8.0, show_default=True)
@click.option("--out", type=click.Path(path_type=Path), default="benchmarks/out", show_default=True)
def gpu(names: tuple[str, ...], minutes: float, out: Path) -> None:
    """Check learning, exact resume and a full wave's memory, then time the workloads and our choices, or only NAMES.

    It writes OUT/gpu.json. On a CPU it runs at small sizes, and says nothing of any card.
    """
    deadline, known = time.monotonic() + 60 * minutes - _GRACE, parts()
    for name in set(names) - set(known):
        raise click.UsageError(f"nothing is called {name!r}. {suggest(name, list(known))}")
    results: dict[str, Any] = {"hardware": compare.hardware()}
    click.echo(results["hardware"])
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        for name in names or known:
            left = deadline - time.monotonic()
            seconds = left if names else min(left, 60 * minutes * _LONGEST)
            results[name] = _run(known[name], seconds, cache) if seconds > 0 else {"unfinished": "no time was left"}
            click.echo(f"{name}: {json.dumps(compare.rounded(results[name]))}")
            (out / "gpu.json").write_text(json.dumps(compare.rounded(results), indent=1) + "\n", encoding="utf-8")

    found = {name: results[name] for name in names or known}
    if unfinished := [name for name, result in found.items() if "unfinished" in result]:
        click.echo(f"Not finished in time. For these, run: python -m benchmarks gpu {' '.join(unfinished)} --out more")
    click.echo(f"Please send back {out / 'gpu.json'}.")
    if failed := [name for name, result in found.items() if "error" in result or not result.get("passed", True)]:
        raise click.ClickException(f"failed: {', '.join(failed)}.")
