"""`python -m benchmarks.tasks`: traces the training loop on every task of the five suites, and reports on each."""

import collections
import importlib
import warnings
from collections.abc import Iterable

import click

from jaxdqn import InputError, Trainer
from jaxdqn.request.request import make_request
from jaxdqn.runtime.program import Program

LISTS = {
    "craftax": lambda _: importlib.import_module("jaxdqn.envs.suites.craftax").IDS,
    "pgx": lambda suite: suite.available_envs(),
    "jumanji": lambda suite: sorted(suite.registered_environments()),
    "navix": lambda suite: suite.registry(),
    "xminigrid": lambda suite: suite.registered_environments(),
}


def outcome(name: str) -> str:
    try:
        Program(make_request(Trainer(name, num_envs=2), {"agent.replay.capacity": 100}).base.resolve())
    except InputError as error:
        return f"refused: {error.message}"
    except Exception as error:  # whatever a suite raises is this script's finding
        return f"FAILED: {type(error).__name__}: {str(error).splitlines()[0][:200]}"
    return "traced"


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(LISTS)))
@click.option("--skip", multiple=True, help="Leave out the tasks with this in their name, such as one that downloads.")
def main(suites: Iterable[str], skip: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for suite in suites or LISTS:
        names = [name for name in LISTS[suite](importlib.import_module(suite)) if not any(x in name for x in skip)]
        outcomes = {name: outcome(f"{suite}:{name}") for name in names}
        counts = collections.Counter(text.partition(":")[0] for text in outcomes.values())
        click.echo(f"{suite}: {dict(counts)}")
        for name, text in outcomes.items():
            if text != "traced":
                click.echo(f"  {name}: {text}")


if __name__ == "__main__":
    main()
