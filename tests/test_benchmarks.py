import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from benchmarks import choices, hlo
from benchmarks import gpu as on_gpu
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


def test_the_gpu_command_shares_out_its_time_and_stops_at_the_end_of_it(monkeypatch):
    """On a made-up clock, with parts that each take all that they are given."""
    given = []
    monkeypatch.setattr(on_gpu, "time", SimpleNamespace(monotonic=lambda: sum(given)))
    monkeypatch.setattr(on_gpu, "_run", lambda part, seconds, cache: given.append(seconds) or {})
    on_gpu.gpu(["--minutes", "1", "--out", "."], standalone_mode=False)
    found = json.loads(Path("gpu.json").read_text())
    assert given == [12, 12, 12, 12, 7] and sum("unfinished" in part for part in found.values()) == len(found) - 6


def test_a_part_that_hangs_is_ended_and_keeps_what_it_had_found(monkeypatch):
    Path("benchmarks").mkdir()
    Path("benchmarks/__init__.py").touch()
    Path("benchmarks/hang.py").write_text("import time\nprint('{\"found\": 1}', flush=True)\ntime.sleep(600)")
    monkeypatch.setattr(on_gpu.compare, "ROOT", Path.cwd())
    assert on_gpu._run(on_gpu.Part("hang", ""), 3, "") == {"found": 1, "unfinished": "after 3 s"}
