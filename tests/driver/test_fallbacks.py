"""A device's failures, injected where the executor calls XLA. The messages are in the forms that users report."""

import gc
import itertools
import os
import signal
import weakref
from types import SimpleNamespace

import jax
import pytest

import jaxdqn
from jaxdqn.driver import driver, saver
from jaxdqn.runtime import plan
from jaxdqn.runtime.executor import Executor
from jaxdqn.runtime.fallbacks import fallback_for
from jaxdqn.store.directory import Directory
from tests.helpers import contents, stop_at, tiny

GRAPH = "INTERNAL: Failed to update CUDA graph: CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE\nin module jaxdqn_advance"
MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes."
OFTEN = {"checkpoint.seconds": 0}


def has_graphs(executor):
    return executor.compiled.options.get("xla_gpu_enable_command_buffer") != ""


def inject(monkeypatch, message, when, method="advance", error=jax.errors.JaxRuntimeError):
    """Returns the executors that have failed, as weak references."""
    real, failed = getattr(Executor, method), []

    def faulty(executor, *arguments):
        if when(executor, *arguments):
            failed.append(weakref.ref(executor))
            raise error(message)
        return real(executor, *arguments)

    monkeypatch.setattr(Executor, method, faulty)
    return failed


class Dashboard(list):
    closed = 0

    def __call__(self, rows):
        self.extend(row["step"] for row in rows)

    def close(self):
        self.closed += 1


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_a_failed_graph_resumes_without_graphs_and_later_starts_keep_that(error, monkeypatch, capsys):
    tiny("whole")
    failed = inject(monkeypatch, GRAPH, lambda e, spans: has_graphs(e) and spans[0].start >= 200, error=error)
    seen = Dashboard()
    tiny(changes=OFTEN, callbacks=[seen, stop_at(1200)])
    said = capsys.readouterr().err
    assert GRAPH in said and "without CUDA graphs" in said
    assert seen == [200, 400, 600, 800, 800, 1000, 1200] and seen.closed == 1

    history = tiny().manifest.history
    assert ["without CUDA graphs" in "".join(start["notes"]) for start in history] == [False, True, False]
    assert len(failed) == 1 and contents("out") == contents("whole")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["start", "advance", "evaluate"])
def test_a_wave_is_halved_until_it_fits_and_later_starts_keep_its_width(method, monkeypatch, capsys):
    def is_too_wide(executor, *_):
        assert not any(earlier() for earlier in failed), "a failed wave still holds its memory"
        return len(executor._stacks) > 2

    tiny("whole", seeds=8)
    failed = inject(monkeypatch, MEMORY, is_too_wide, method)
    gc.disable()
    try:
        tiny(seeds=8, callbacks=[stop_at(800)])
    finally:
        gc.enable()
    assert len(failed) == 2 and "at most 1 of those runs" in capsys.readouterr().err
    assert list(tiny(seeds=8).manifest.fallbacks.widths.values()) == [1]
    assert len(failed) == 2 and contents("out") == contents("whole")


@pytest.mark.slow
def test_runs_under_vmap_fall_back_too(monkeypatch):
    monkeypatch.setattr(plan, "capacity", lambda program: plan.Capacity(devices=1, width=3))
    failed = inject(monkeypatch, MEMORY, lambda executor, *_: executor.compiled.width > 2, "start")
    result = tiny(seeds=3)
    assert len(failed) == 1 and result.summary.status.tolist() == ["finished"] * 3


@pytest.mark.parametrize(
    ("message", "attempts"), [(GRAPH, 2), (MEMORY, 1), ("INTERNAL: the cause\nof it\nis not on the last line", 1)]
)
def test_an_error_that_remains_is_shown_whole(message, attempts, monkeypatch):
    failed = inject(monkeypatch, message, lambda *_: True)
    with pytest.raises(jaxdqn.RunError) as caught:
        tiny()
    assert message in str(caught.value) and len(failed) == attempts
    assert ("Lower agent.replay.capacity" in str(caught.value)) == (message == MEMORY)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["as it fails", "as it cleans up"])
def test_a_job_that_was_told_to_stop_does_not_begin_again(when, monkeypatch, capsys):
    def terminate(*_):
        os.kill(os.getpid(), signal.SIGTERM)

    if when == "as it cleans up":
        monkeypatch.setattr(Directory, "finish", terminate)
    failed = inject(monkeypatch, GRAPH, lambda *_: when == "as it cleans up" or not terminate())
    with pytest.raises(SystemExit, match="143"):
        tiny()
    assert len(failed) == 1 and GRAPH in capsys.readouterr().err


@pytest.mark.slow
def test_narrower_waves_are_not_kept_if_they_never_helped(monkeypatch):
    with monkeypatch.context() as card_is_taken:
        failed = inject(card_is_taken, MEMORY, lambda *_: True, "start")
        with pytest.raises(jaxdqn.RunError, match="Out of memory"):
            tiny(seeds=4)
    assert len(failed) == 2 and not tiny(seeds=4).manifest.fallbacks.widths


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_failure_in_one_wave_keeps_the_final_checkpoint_of_the_wave_before(processes, monkeypatch):
    starts = itertools.count()
    monkeypatch.setattr(plan, "capacity", lambda program: plan.Capacity(devices=1, width=2, in_turn=True))
    for module in (driver, saver):
        monkeypatch.setattr(module, "jax", SimpleNamespace(process_count=lambda: processes, process_index=lambda: 0))
    failed = inject(monkeypatch, MEMORY, lambda *_: next(starts) == 1, "start")
    result = tiny(seeds=4)
    assert len(failed) == 1 and jaxdqn.load_checkpoint("out", 0).step == result.summary.step[0]


def test_a_users_own_error_passes_through(monkeypatch):
    inject(monkeypatch, "my command buffer is empty", lambda *_: True, error=ValueError)
    with pytest.raises(ValueError, match="^my command buffer"):
        tiny()


@pytest.mark.parametrize(
    ("message", "remedies"),
    [
        ("INTERNAL: CUDA error: Failed to end stream capture: CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", ["graphs"]),
        ("INTERNAL: Command buffer has to have a graph executable to be updated", ["graphs"]),
        ("RESOURCE_EXHAUSTED: Failed to instantiate CUDA graph: CUDA_ERROR_OUT_OF_MEMORY", ["graphs", "width"]),
        ("INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory", ["width"]),
        ("INTERNAL: cublas error: CUBLAS_STATUS_ALLOC_FAILED", ["width"]),
        ("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered", []),
    ],
)
def test_each_message_gets_the_remedies_that_could_mend_it(message, remedies):
    tried = [fallback_for(message, "key", width=8, has_graphs=has_graphs) for has_graphs in (True, False)]
    assert list(dict.fromkeys("width" if step.program else "graphs" for step in tried if step)) == remedies
