"""Shows that the tests notice faults in the learning code: `python -m tests.mutations`.

Each fault is planted in a copy of the checkout. The tests of the traced loop's fingerprint, which notice any change at
all, are not among those run.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TESTS = ["agents/test_update.py", "test_explorers.py", "test_losses.py", "training/test_trainer.py", "replay"]


class Mutation(NamedTuple):
    file: str
    right: str
    wrong: str


MUTATIONS = {
    "importance weights ignored": Mutation("agents/lessons.py", "self.batch.weight * losses", "losses"),
    "online weights as the target": Mutation("agents/base.py", "else state.target_weights", "else before"),
    "priorities never updated": Mutation("agents/dqn.py", "count)._replace(memory=memory)", "count)"),
    "double Q chooses by the target": Mutation("bootstraps.py", "_greedy(nets.frozen(", "_greedy(nets.target("),
    "time limit as death": Mutation("replay/ring.py", "flags & _TERMINATED != 0", "flags & 3 != 0"),
    "n-step discount one short": Mutation("replay/ring.py", "take(powers, taken + 1)", "take(powers, taken)"),
    "trace crosses a time limit": Mutation("agents/pqn.py", "jnp.where(truncated, value,", "jnp.where(False, value,"),
    "schedule ignored": Mutation("agents/base.py", 'self.gauges(spec, tick)["lr"]', "self.lr"),
    "target synced one update late": Mutation("targets.py", "USUAL_PERIOD) == 0", "USUAL_PERIOD) == 1"),
    "quantile weights mirrored": Mutation("losses.py", "(gaps < 0)", "(gaps > 0)"),
    "reset observation as successor": Mutation(
        "training/loop.py", "step.truncated, step.final_obs", "step.truncated, step.obs"
    ),
    "one coin for all environments": Mutation("explorers.py", "coin < epsilon", "coin[0] < epsilon"),
}


def first_failure(mutation):
    with tempfile.TemporaryDirectory() as copy:
        for name in ("jaxdqn", "configs", "tests"):
            shutil.copytree(ROOT / name, Path(copy, name))
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = Path(copy, "jaxdqn", mutation.file)
        assert source.read_text().count(mutation.right) == 1, f"{mutation.file} no longer has {mutation.right!r} once"
        source.write_text(source.read_text().replace(mutation.right, mutation.wrong))
        command = [sys.executable, "-m", "pytest", "-qx", "-n0", "--tb=no", *(f"tests/{name}" for name in TESTS)]
        output = subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout
    return next((line.split()[1] for line in output.splitlines() if line.startswith("FAILED")), None)


if __name__ == "__main__":
    missed = 0
    for name, mutation in MUTATIONS.items():
        failure = first_failure(mutation)
        missed += failure is None
        print(f"{name}: {failure or 'NOT NOTICED'}", flush=True)
    sys.exit(missed)
