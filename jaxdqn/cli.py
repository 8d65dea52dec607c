"""The command line: parse, call, print. Commands import what they need, so that `--help` is instant."""

import atexit
import gc
import os
import re
import sys
import tomllib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import click

import jaxdqn
from jaxdqn.errors import InputError, RunError
from jaxdqn.store.text import printable


def _value(text: str) -> Any:
    """Parses a TOML value, or else keeps the text. Also accepts `.5`, `True` and `[relu, 2]`, which are not TOML."""
    text = str(text).strip()
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
            return float(text)
        return _values(text[1:-1]) if text[:1] + text[-1:] in ("[]", "()") else text


def _values(text: str) -> list[Any]:
    """Parses a list of values, split at the commas that are outside brackets and quotes."""
    pieces, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text):
        depth += (token in "[{(") - (token in "]})")
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [_value(piece) for piece in pieces if piece.strip()]


def read_pairs(arguments: Iterable[str], parse: Any = _value) -> dict[str, Any]:
    pairs = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"expected KEY=VALUE, such as agent.lr=1e-3, not {argument!r}.")
        if key.strip() in pairs and parse is _values:
            raise InputError("is swept twice. List its values once, as KEY=V1,V2.", key.strip())
        try:
            pairs[key.strip()] = parse(text)
        except RecursionError:
            raise InputError("has lists or tables that are nested too deeply.", key.strip()) from None
    return pairs


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "-" if value is None else printable(value)


def _show(title: str, frame: Any) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    if frame.empty:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in frame.columns:
        table.add_column(
            printable(name), justify="right" if frame[name].dtype.kind in "iuf" else "left", overflow="fold"
        )
    for row in frame.astype(object).where(frame.notna(), None).itertuples(index=False):
        table.add_row(*map(_cell, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    console.print(title, table, "", sep="\n")


_SCORES = "Final greedy return: interquartile mean over seeds, with its 95% interval"


def _show_scores(scores: Any) -> None:
    _show(_SCORES, scores)
    if scores.diverged.any():
        click.echo("A diverged run counts as the lowest return seen, or a reference's low if that is lower.")


def _show_report(made: Any) -> None:
    from jaxdqn.analysis.typesetting import for_reading

    _show_scores(made.scores)
    scale = "by the reference" if "normalised" in made.scores else "from its worst run (0) to its best (1)"
    _show(f"Over the environments, each scaled {scale}", for_reading(made.aggregate))
    _show("The probability that a run of one setting beats a run of another", made.pairs)
    click.echo(printable(f"Curves are in {' and '.join(map(str, made.figures[:2]))}"))
    click.echo("The other figures and the tables are beside them.")


def _inches(text: str) -> Any:
    return [_value(side) for side in re.split("[x×,]", text)]


def _on_saved_policies(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the arguments and options that `eval`, `play` and `export` share."""
    which = "Which policy, of those that eval.keep saved."
    shared = (
        click.argument("directory", metavar="DIR"),
        click.argument("settings", nargs=-1, metavar="[KEY=VALUE]..."),
        click.option("--at", default="last", type=_value, metavar="last|best|STEP", help=which),
        click.option("--allow-code-change", is_flag=True, help="Use the weights although the network has been edited."),
    )
    for parameter in reversed(shared):
        command = parameter(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jaxdqn")
def program() -> None:
    """Fast, exactly reproducible DQN-family experiments."""


@program.command()
@click.argument("config")
@click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--seeds", type=int, metavar="N", help="Run seeds 0 to N-1.")
@click.option("--seed", type=int, multiple=True, metavar="K", help="Run this seed. Repeatable.")
@click.option("--sweep", multiple=True, metavar="KEY=V1,V2", help="Try each value. Repeat it for a grid.")
@click.option("--out", metavar="DIR", help="The run directory. By default, one under runs/.")
@click.option("--allow-code-change", is_flag=True, help="Go on although the code has been edited.")
@click.option("--tensorboard", metavar="DIR", help="Also write the metrics there for TensorBoard.")
@click.option("--report", "with_report", is_flag=True, help="Then do as `jaxdqn report` does.")
@click.option("--quiet", is_flag=True, help="Show no progress.")
@click.option("--coordinator", metavar="HOST:PORT", help="Where the hosts of a cluster meet.")
@click.option("--num-processes", type=int, metavar="N", help="The processes in the cluster.")
@click.option("--process-id", type=int, metavar="I", help="This process's number, from 0.")
def train(
    config: str,
    settings: tuple[str, ...],
    seeds: int | None,
    seed: tuple[int, ...],
    sweep: tuple[str, ...],
    tensorboard: str | None,
    with_report: bool,
    **options: Any,
) -> None:
    """Train a preset or a TOML file. The same command again resumes."""
    if seed and seeds is not None:
        raise InputError("give --seeds or --seed, not both.")
    result = jaxdqn.run(
        config,
        overrides=read_pairs(settings),
        sweep=read_pairs(sweep, _values) or None,
        seeds=seed or seeds,
        callbacks=[jaxdqn.TensorBoard(tensorboard)] if tensorboard else [],
        **options,
    )
    from jaxdqn.analysis import comparison, summaries
    from jaxdqn.runtime import cluster

    if cluster.is_leader():
        if len(result.runs) <= 32:
            _show("Runs", result.summary)
        if with_report:
            _show_report(jaxdqn.report(result))
        else:
            _show_scores(summaries.score_table(comparison.entries_of(comparison.groups_of([result]))))
        click.echo(printable(f"Results are in {result.path}"))


@program.command()
@click.argument("directories", nargs=-1, required=True, metavar="DIR...")
@click.option("--metric", default="episode_return", show_default=True, help="The column of metrics.csv to draw.")
@click.option("--out", metavar="STEM", help="Write STEM.png, STEM.pdf and the rest. By default, in the first DIR.")
@click.option("--label", "labels", nargs=2, multiple=True, metavar="OLD NEW", help="Rename a setting or environment.")
@click.option("--order", multiple=True, metavar="NAME", help="Show this one first. Repeat it for the next.")
@click.option("--size", type=_inches, metavar="W[xH]", help="Of each figure, in inches.")
@click.option("--smooth", default=1, metavar="N", help="Average the curves over N rows.")
@click.option("--reference", metavar="CSV", help="Each environment's returns that count as 0 and 1.")
@click.option("--peers", multiple=True, metavar="CSV", help="Other agents' results. Repeatable.")
def report(directories: tuple[str, ...], labels: tuple[tuple[str, str], ...], **options: Any) -> None:
    """Print tables, and draw learning curves, a performance profile and intervals."""
    _show_report(jaxdqn.report(*directories, labels=dict(labels), **options))


@program.command("eval")
@_on_saved_policies
@click.option("--run", "runs", type=int, multiple=True, help="Score this run. Repeatable. By default, all.")
@click.option("--episodes", type=int, help="How many each policy plays. By default, 100.")
@click.option("--epsilon", default=0.0, show_default=True, help="The chance of a random action.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
def evaluate(directory: str, settings: tuple[str, ...], **options: Any) -> None:
    """Score saved policies, without learning."""
    _show("Mean over episodes", jaxdqn.score(directory, overrides=read_pairs(settings), **options))


@program.command()
@_on_saved_policies
@click.option("--run", default=0, show_default=True)
@click.option("--out", metavar="FILE", help="The GIF to write. By default, in DIR.")
@click.option("--epsilon", default=0.0, show_default=True, help="The chance of a random action.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option("--max-steps", type=click.IntRange(1, 10_000), default=500, show_default=True)
@click.option("--fps", type=float, help="Frames a second. By default render_fps, or 10 for grids, or about 30.")
def play(directory: str, settings: tuple[str, ...], **options: Any) -> None:
    """Write a GIF of a saved policy playing."""
    path, total = jaxdqn.play(directory, overrides=read_pairs(settings), **options)
    click.echo(printable(f"Return {total:g}. The GIF is {path}"))


@program.command()
@_on_saved_policies
@click.option("--run", default=0, show_default=True)
@click.option("--out", metavar="FILE", help="The model to write. By default, in DIR.")
def export(directory: str, settings: tuple[str, ...], **options: Any) -> None:
    """Write a saved policy as ONNX, to run without JAX."""
    click.echo(printable(f"The model is {jaxdqn.export(directory, overrides=read_pairs(settings), **options)}"))


@program.command("list")
def list_choices() -> None:
    """List the presets and the environments."""
    from jaxdqn.envs.catalog import SOURCES
    from jaxdqn.envs.suites.gymnax import discrete_ids
    from jaxdqn.request.presets import describe, presets

    click.echo("Presets")
    for name, path in presets().items():
        click.echo(f"  {name:22}{describe(path)}")
    click.echo("\nEnvironments (env.id)")
    for name in [*discrete_ids(), *(f"{prefix}:ID" for prefix in SOURCES), "package.module:factory"]:
        click.echo(f"  {name}")


def main() -> None:
    # Importing and tracing create millions of long-lived objects, which the garbage collector takes seconds to scan.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: printable(f"jaxdqn: {message}\n")
    try:
        program(prog_name="jaxdqn", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except (InputError, RunError, OSError) as error:
        click.echo(printable(f"jaxdqn: {error}"), err=True)
        if isinstance(error, RunError):
            # A normal exit would wait on hosts that are gone, or on a computation that has failed.
            sys.stdout.flush()
            os._exit(1)
        sys.exit(2 if isinstance(error, InputError) else 1)
