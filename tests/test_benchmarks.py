import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks import choices, hlo
from jaxdqn.runtime.devices import compiler_options
from tests.helpers import ROOT

HLO = """
%write (ring: f32[1000,4], row: f32[1,4], at: s32[]) -> f32[1000,4] {
  %ring = f32[1000,4]{1,0} parameter(0)
  %row = f32[1,4]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %written = f32[1000,4]{1,0} dynamic-update-slice(%ring, %row, %at, %at)
}
%skip (a: f32[8]) -> f32[8] {
  ROOT %a = f32[8]{0} parameter(0)
}
%take (b: f32[1000,4]) -> f32[1000,4] {
  %b = f32[1000,4]{1,0} parameter(0)
  %x = f32[1,4]{1,0} constant(0)
  %i = s32[] constant(0)
  %product = (f32[1,4]{1,0}, s8[4194304]{0}) custom-call(%x, %x), custom_call_target="matmul"
  ROOT %store = f32[1000,4]{1,0} fusion(%b, %x, %i), kind=kLoop, calls=%write
}
%step (c: f32[8]) -> f32[8] {
  ROOT %due = f32[8]{0} conditional(%c), branch_computations={%skip, %take}
}
%block (d: f32[8]) -> f32[8] {
  ROOT %inner = f32[8]{0} while(%d), body=%step, backend_config={"known_trip_count":{"n":"32"}}
}
ENTRY %main (e: f32[8]) -> f32[8] {
  ROOT %outer = f32[8]{0} while(%e), body=%block
}
"""

THUNKS = """
000: kWhile
  body:
    000: kWhile
      body:
        000: {}
"""


@pytest.mark.parametrize(
    ("step", "graphs", "waits"),
    [("kConditional", 0, 33), ("kCommandBuffer\n            000: kConditional", 32, 1)],
)
def test_a_plan_is_counted_by_hand(step, graphs, waits):
    (loop,) = hlo.outer_loops(HLO, THUNKS.format(step), is_masked=True)
    # The product reads two rows and writes one. The store reads a row and an index, and writes a row.
    assert (loop.counts["bytes"], loop.counts["graphs"], loop.counts["waits"]) == (32 * (48 + 36), graphs, waits)
    assert loop.counts["launches"] == 32 * 2 + graphs


@pytest.mark.parametrize("name", choices.ALTERNATIVES)
def test_each_alternative_names_something_that_exists(name):
    with choices.ALTERNATIVES[name]:
        assert jax.jit(lambda x: x + 1).lower(1).compile(compiler_options("gpu"))(1) == 2
    assert any(name in tried for tried in choices.TRIED_ON.values())


def gpu(*arguments):
    command = [sys.executable, "-m", "benchmarks", "gpu", *arguments, "--out", Path.cwd()]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads(Path("gpu.json").read_text())


@pytest.mark.slow
def test_the_gpu_command_runs_on_a_cpu():
    found = gpu("resume", "memory", "small", "choices-prioritized")
    assert all(found[name]["passed"] for name in ("resume", "memory"))
    assert found["small"]["updates"] == 100 and found["small"]["sides"].keys() == {"jaxdqn", "baseline"}
    assert found["choices-prioritized"]["sorted priorities"]["low"] > 0


@pytest.mark.slow
def test_the_gpu_command_keeps_to_its_time():
    found = gpu("--minutes", "0.1")
    assert len(found) > 15 and all("unfinished" in part for name, part in found.items() if name != "hardware")
