"""Run directories with chosen scores."""

from pathlib import Path

from jaxdqn.store import lock
from jaxdqn.store.directory import Directory
from jaxdqn.store.manifest import Manifest, Outcome, StoredPoint, StoredRun


def write_run(path, scores):
    """A run directory with the given final scores, by (environment, name), that grew linearly."""
    manifest = Manifest(keys=["env.id", "name"])
    for (env, name), returns in scores.items():
        point = {"env.id": env, "name": name}
        values = {
            "name": name,
            "steps": 2,
            "log": {"every_steps": 1},
            "env": {"id": env},
            "eval": {"keep": "last"},
            "agent": {"loss": {"kind": "planted:loss"}},
        }
        manifest.settings.append(StoredPoint(point=point, labels=point, values=values))
        for seed, score in enumerate(returns):
            manifest.runs.append(StoredRun(setting=len(manifest.settings) - 1, seed=seed))
            outcome = Outcome(status="diverged" if score is None else "finished", eval_return=score)
            manifest.record(len(manifest.runs) - 1, outcome)
    with lock.holding(Path(path)) as held:
        directory = Directory(Path(path), manifest, held, [0])
        directory.begin({}, ["episode_return"], dict.fromkeys(range(len(manifest.runs)), 0))
        for run, stored in enumerate(manifest.runs):
            for step in (1, 2):
                directory.append([{"run": run, "step": step, "episode_return": (stored.eval_return or 2) * step / 2}])
        directory.finish()
