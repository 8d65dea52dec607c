import gc
import os

import jax
import pytest
from hypothesis import settings

from jaxdqn.runtime import compiled, fingerprint
from tests.helpers import OLDER_EMITTERS, ROOT

# The tests spend most of their time compiling, and each of these takes about a third off. Child processes inherit them.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=1 {OLDER_EMITTERS}"
gc.set_threshold(100_000)  # tracing makes many objects, and JAX's caches make every full collection slow
jax.config.update("jax_num_cpu_devices", 2)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """One cache for all workers and their child processes, away from the user's own."""
    base = tmp_path_factory.getbasetemp()
    cache = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=cache,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
        PYTHONPATH=str(ROOT),
    )


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


_recent = {}


@pytest.fixture(autouse=True)
def _shared_executables(request, monkeypatch):
    """Most tests train one program, and lowering and loading it again would be half of their time."""
    start = compiled.start_compiling

    def reuse(traced, options):
        if traced.jaxpr.effects:  # callbacks hold objects that a trace does not show
            return start(traced, options)
        key = fingerprint.of_program(traced.jaxpr), repr((traced.in_tree, traced.jaxpr.in_avals, options))
        _recent[key] = _recent.pop(key, None) or start(traced, options)
        if len(_recent) > 18:
            del _recent[next(iter(_recent))]
        return _recent[key]

    if not request.node.get_closest_marker("compiles"):
        monkeypatch.setattr(compiled, "start_compiling", reuse)
