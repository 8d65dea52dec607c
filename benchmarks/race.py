"""The time that the `minatar` preset takes to pass the best published score on a game, in the original package."""

import json
import tempfile
import time
from typing import Any

from benchmarks import original
from benchmarks.compare import python

SCREENING_EPISODES = 20  # a policy plays the full number only if these pass, and those are other episodes


def _train_until_passed(game: str, seed: int) -> dict[str, Any]:
    import jaxdqn

    env_id, mark = f"{game}-MinAtar", original.BEST_PUBLISHED[game]
    found: dict[str, Any] = {"passed": False, "scoring_seconds": 0.0}

    def has_passed(rows: list[Any]) -> bool:
        for row in rows:
            if "eval_return" not in row:
                continue
            began, step = time.time(), row["step"]
            policy = jaxdqn.load_policy(out, at=step)
            score = original.play(policy, env_id, step, SCREENING_EPISODES)["original_return"]
            if score > mark or step >= row.settings["steps"]:
                score = original.play(policy, env_id, seed)["original_return"]
            found["scoring_seconds"] += time.time() - began
            found.update(step=step, original_return=score, passed=bool(score > mark), ended=time.time())
        return found["passed"]

    # These evaluations only keep the policies, and change nothing that is learned.
    keeping = {"eval.keep": "all", "eval.every_steps": "5%", "eval.episodes": 1, "eval.max_steps": 1}
    with tempfile.TemporaryDirectory() as out:
        overrides = keeping | {"env.id": env_id}
        jaxdqn.run("minatar", seeds=[seed], overrides=overrides, out=out, callbacks=[has_passed], quiet=True)
    return found


def report(game: str, seed: int) -> None:
    print(json.dumps(_train_until_passed(game, seed)))


def race_to_pass(game: str, seed: int) -> dict[str, Any]:
    """`seconds` run from the start of a process with an empty cache, and leave out the time spent scoring."""
    script = f"from benchmarks import race; race.report({game!r}, {seed})"
    with tempfile.TemporaryDirectory() as cache:
        began = time.time()
        found = json.loads(python("-c", script, JAX_COMPILATION_CACHE_DIR=cache))
    seconds = found.pop("ended") - began - found.pop("scoring_seconds")
    return {"config": "minatar", "env": f"{game}-MinAtar", "seed": seed, **found, "seconds": seconds}
