"""A change to the traced loop needs a new version number, or stored runs would take it for an edit of their own code.

`traces.json` has each version's fingerprints. `python -m tests.runtime.test_version` adds a new version's.
"""

import json
from pathlib import Path

import pytest

from jaxdqn.admission.code import code_of
from jaxdqn.identity import fingerprint
from jaxdqn.request.request import make_request
from jaxdqn.runtime.program import Program

TRACES = Path(__file__).with_name("traces.json")
CASES = {
    "cartpole": {},
    "cartpole-iqn": {"agent.bootstrap": "munchausen", "agent.explorer": "softmax", "agent.target": "polyak"},
    "minatar-rainbow": {"env.frame_stack": 2, "env.frame_skip": 2},
    "minatar-pqn": {},
    "runner-onepool": {"agent.head": "qr", "agent.loss": "auto"},
    "mountaincar": {"env.id": "gymnasium:MountainCar-v0", "agent.loss": "huber"},
}


def trace(preset):
    return code_of(Program(make_request(preset, CASES[preset]).base.resolve()))[0].program


def libraries():
    return {name: version for name, version in fingerprint.versions().items() if name != "jaxdqn"}


@pytest.mark.parametrize("preset", CASES)
def test_the_loop_is_the_one_recorded_for_this_version(preset):
    recorded = json.loads(TRACES.read_text())[fingerprint.versions()["jaxdqn"]]
    if recorded["libraries"] != libraries():
        pytest.skip("traces are recorded for Python 3.11 with constraints.txt")
    assert trace(preset) == recorded[preset], "the traced loop has changed: raise the version in pyproject.toml"


if __name__ == "__main__":
    traces, version = json.loads(TRACES.read_text()), fingerprint.versions()["jaxdqn"]
    assert version not in traces, f"{version} is already recorded. Raise the version, and reinstall."
    traces[version] = {"libraries": libraries()} | {preset: trace(preset) for preset in CASES}
    TRACES.write_text(json.dumps(traces, indent=1) + "\n")
