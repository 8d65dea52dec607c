"""`python -m benchmarks`: the same command on a CPU and on a GPU."""

import json
import time
from pathlib import Path

import click

from benchmarks import chart, compare, costs, solve
from jaxdqn.errors import suggest

_GPU_SECONDS = 6.5 * 60  # nothing new starts after this, so that the whole ends within eight minutes


@click.command()
@click.argument("names", nargs=-1)
@click.option("--repeats", type=click.IntRange(1, 10), default=5, show_default=True)
@click.option("--peers", metavar="PYTHON", help="A Python that has rejax and Stable-Baselines3.")
@click.option("--out", type=click.Path(path_type=Path), default="benchmarks/out", show_default=True)
def main(names: tuple[str, ...], repeats: int, peers: str | None, out: Path) -> None:
    """Measure the workloads, the curves and the time to solve CartPole, or only NAMES.

    NAMES may also be: capacity, variants, overhead, workers, memory, startup, scaling, replay, environments.
    Results are added to OUT/speed.json and drawn in OUT/speed.png.
    """
    began = time.monotonic()
    script = "from jaxdqn.runtime import devices as d; d.configure(); print(d.describe() + ', jax', d.jax.__version__)"
    hardware = compare.python("-c", script)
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
        if options.on_gpu and not names and time.monotonic() - began > _GPU_SECONDS:
            click.echo(f"{name}: skipped for time. Ask for it by name.")
            continue
        if name in rows:
            results[name] = compare.compare(name, options)
        else:
            results[name] = solve.solve(options) if name == "solve" else costs.measure(name, repeats)
        results = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
        click.echo(f"{name}: {json.dumps(results[name])}")
        path.write_text(json.dumps(results, indent=1) + "\n")
    chart.draw(results, out / "speed.png")


main()
