"""`python -m benchmarks plan`: what XLA compiles for an H100, with no card. These are counts, never timings."""

import importlib.metadata
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
from jax.experimental import topologies

from benchmarks import hlo
from benchmarks.compare import workloads
from benchmarks.sides import Config, baseline_of, read_workload, scanned, workload_path
from jaxdqn.cli import read_pairs
from jaxdqn.errors import InputError, suggest
from jaxdqn.request.presets import presets
from jaxdqn.request.request import make_request
from jaxdqn.runtime.compiled import Compiled
from jaxdqn.runtime.devices import compiler_options
from jaxdqn.runtime.footprint import wave_bytes
from jaxdqn.runtime.program import Program
from jaxdqn.xla.gpu_support import check_compiler

_NEEDS_A_CARD = {"xla_gpu_enable_cub_radix_sort": False}  # it asks the card for the size of its scratch space
_COLUMNS = ("launches", "graphs", "waits", "mb_moved", "peak_mb", "estimate_mb")


class Plan(NamedTuple):
    loops: list[hlo.Loop]  # the outermost, in order
    peak: int  # bytes


def h100() -> Any:
    if not any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")):
        raise click.UsageError(
            'this needs XLA\'s GPU compiler, but no card. With Python 3.12: pip install -c constraints.txt -e ".[cuda]"'
        )
    try:
        check_compiler("gpu")
    except InputError as error:
        raise click.UsageError(str(error)) from None
    card = Path(__file__).with_name("h100.txtpb").read_text(encoding="utf-8")
    return topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1").devices[0]


def _compile(traced: Any, options: dict[str, Any], is_masked: bool = False) -> Plan:
    with tempfile.TemporaryDirectory() as dump:
        compiled = traced.lower().compile(options | _NEEDS_A_CARD | {"xla_dump_to": dump})
        thunks = next(Path(dump).glob("*after_thunk_passes.txt")).read_text(encoding="utf-8")
    sizes = compiled.memory_analysis()
    fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    peak = sizes.argument_size_in_bytes + fresh_outputs + sizes.temp_size_in_bytes
    return Plan(hlo.outer_loops(compiled.as_text(), thunks, is_masked), peak)


def _per_iteration(loop: hlo.Loop, iterations: int) -> dict[str, Any]:
    counts = {name: loop.counts[name] / iterations for name in hlo.COUNTED}
    kernels = [kernel._replace(times=kernel.times / iterations) for kernel in loop.kernels]
    return {"mb_moved": counts.pop("bytes") / 1e6, **counts, "kernels": kernels}


def of_jaxdqn(config: Any, changes: Config, runs: int) -> dict[str, Any]:
    program = Program(make_request(config, changes).base.resolve())
    if program.source.is_on_host:
        raise InputError("runs on the host, and a callback cannot be compiled without a card.", "env.id")
    compiled, options = Compiled(program, [h100()], runs), compiler_options("gpu")
    block = compiled.blocks.length
    advance = _compile(compiled.trace("advance"), options, is_masked=block > 1)
    evaluate, start = (_compile(compiled.trace(name), options) for name in ("evaluate", "start"))
    *warmup, learning = advance.loops
    playing = evaluate.loops[-1]
    waits = {
        "warmup_waits": max((loop.counts["waits"] for loop in warmup), default=0) / block,
        "evaluation_waits": playing.counts["waits"] / playing.inner_trips,
    }
    peak = max(advance.peak, start.peak, evaluate.peak)
    memory = {"peak_mb": peak / 1e6, "estimate_mb": wave_bytes(program, "gpu", runs) / 1e6}
    return _per_iteration(learning, block) | waits | memory


def of_baseline(name: str, changes: Config, runs: int) -> dict[str, Any]:
    """With XLA's default options, as its users get them."""
    config, on_card = read_workload(name, changes | {"seeds": runs}), jax.sharding.SingleDeviceSharding(h100())
    init, advance = scanned(*baseline_of(config, "gpu"), seeds=runs)
    carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), jax.eval_shape(init))
    plan = _compile(advance(100).trace(carry), {})
    return _per_iteration(plan.loops[-1], 1) | {"peak_mb": plan.peak / 1e6}


def _show(label: str, counts: dict[str, Any], kernels: bool) -> None:
    cells = "".join(f" {counts[name]:11,.2f}" if name in counts else " " * 12 for name in _COLUMNS)
    others = [f"{name} {x:.3g}" for name, x in counts.items() if name not in (*_COLUMNS, "kernels") and x]
    click.echo(f"{label:26}{cells}  {', '.join(others)}".rstrip())
    for kernel in counts["kernels"] if kernels else ():
        click.echo(f"{kernel.times:10.2f} × {kernel.size / 1e3:11,.1f} kB  {kernel.description}")


def _row(name: str, changes: Config, runs: int | None, kernels: bool) -> dict[str, Any]:
    workload, sizes, others = workloads(on_gpu=True).get(name, (None, {}, ()))
    changes = sizes | changes
    runs = runs or (read_workload(workload, changes)["seeds"] if workload else 1)
    sides = {"jaxdqn": of_jaxdqn(workload_path(workload) if workload else name, changes, runs)}
    _show(f"{name} × {runs}", sides["jaxdqn"], kernels)
    if workload and "baseline" in others:
        sides["baseline"] = of_baseline(workload, changes, runs)
        _show("  baseline", sides["baseline"], kernels)
        _show("  ratio", {k: sides["jaxdqn"][k] / sides["baseline"][k] for k in ("launches", "mb_moved")}, False)
    figures = {side: {k: round(x, 3) for k, x in counts.items() if k != "kernels"} for side, counts in sides.items()}
    return {f"{name} × {runs}": figures}


@click.command()
@click.argument("arguments", nargs=-1, metavar="[NAME]... [KEY=VALUE]...")
@click.option(
    "--runs", type=click.IntRange(1), multiple=True, help="By default a workload's own; 1 and 64 for a preset."
)
@click.option("--kernels", is_flag=True, help="List each launch, with the bytes that it moves.")
@click.option("--out", type=click.Path(path_type=Path), default="benchmarks/out", show_default=True)
def plan(arguments: tuple[str, ...], runs: tuple[int, ...], kernels: bool, out: Path) -> None:
    """Compile workloads, presets or config files for an H100, and count what one iteration does.

    By default every workload, beside the baseline. `presets` stands for all whose environment is on the device.
    The counts are added to OUT/plan.json.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # XLA describes only what it has just compiled
    rows = list(workloads(on_gpu=True))
    changes = read_pairs(x for x in arguments if "=" in x)
    on_device = [name for name in presets() if name != "atari"]
    every_preset = [str(presets()[name]) if name in rows else name for name in on_device]  # a workload's name wins
    names = [name for x in arguments if "=" not in x for name in (every_preset if x == "presets" else [x])] or rows
    for name in names:
        if name not in (*rows, *presets()) and not Path(name).is_file():
            raise click.UsageError(f"nothing on the device is called {name!r}. {suggest(name, [*rows, *on_device])}")

    h100()
    out.mkdir(parents=True, exist_ok=True)
    path = out / "plan.json"
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    click.echo(f"Counts for one iteration, compiled for an H100 with jax {jax.__version__}. They are not timings.")
    click.echo(" " * 26 + "".join(f"{name:>12}" for name in _COLUMNS))
    for name in names:
        for count in runs or ((None,) if name in rows else (1, 64)):
            try:
                results |= _row(name, changes, count, kernels)
            except InputError as error:
                raise click.UsageError(f"{name}: {error}") from None
            path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
