"""`python -m benchmarks`: the same command on a CPU and on a GPU."""

import importlib
import json
import sys
from pathlib import Path

import click

from benchmarks import chart, compare, costs, solve
from jaxdqn.errors import suggest


@click.command()
@click.argument("names", nargs=-1)
@click.option("--repeats", type=click.IntRange(1, 10), default=5, show_default=True)
@click.option("--peers", metavar="PYTHON", help="A Python that has rejax and Stable-Baselines3.")
@click.option("--out", type=click.Path(path_type=Path), default="benchmarks/out", show_default=True)
def main(names: tuple[str, ...], repeats: int, peers: str | None, out: Path) -> None:
    """Measure the workloads, the curves and the time to solve CartPole, or only NAMES.

    NAMES may also be: capacity, variants, overhead, saving, workers, minatar, memory, startup, scaling, replay,
    environments. `plan` and `gpu` are commands of their own, each with its --help.
    Results are added to OUT/speed.json and drawn in OUT/speed.png.
    """
    hardware = compare.hardware()
    options = compare.Options("CPU" not in hardware, repeats, peers)
    rows = compare.workloads(options.on_gpu)
    known = [*rows, "solve", *(section.__name__ for section in costs.SECTIONS)]
    for name in set(names) - set(known):
        raise click.UsageError(f"nothing is called {name!r}. {suggest(name, known)}")

    out.mkdir(parents=True, exist_ok=True)
    path = out / "speed.json"
    results = json.loads(path.read_text()) if path.exists() else {"hardware": hardware}
    if results["hardware"] != hardware:
        raise click.UsageError(f"{path} was measured on {results['hardware']}. Use another --out.")
    for name in names or [*rows, "solve", "curves"]:
        if name in rows:
            results[name] = compare.compare(name, options)
        else:
            results[name] = solve.solve(options) if name == "solve" else costs.measure(name, repeats)
        results = compare.rounded(results)
        click.echo(f"{name}: {json.dumps(results[name])}")
        path.write_text(json.dumps(results, indent=1) + "\n")
    chart.draw(results, out / "speed.png")


if sys.argv[1:2] in (["plan"], ["gpu"]):
    command = sys.argv.pop(1)
    getattr(importlib.import_module(f"benchmarks.{command}"), command)(prog_name=f"python -m benchmarks {command}")
else:
    main()
