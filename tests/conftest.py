import gc
import os

import cachetools
import jax
import pytest
from hypothesis import settings

from jaxdqn.admission import admit
from jaxdqn.objects.dotted import flatten
from jaxdqn.objects.naming import is_reference
from jaxdqn.runtime.compiled import Compiled
from jaxdqn.runtime.devices import CPU_OPTIONS
from jaxdqn.runtime.program import Program
from jaxdqn.settings import to_table
from tests.helpers import OLDER_EMITTERS, ROOT

# The tests spend most of their time compiling, and each of these shortens that. Child processes inherit them.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0 {OLDER_EMITTERS}"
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


@pytest.fixture(autouse=True)
def _quick_compilation(request, monkeypatch):
    """A quick test trains for a moment, so its machine code is not worth optimising. The others compile as users do."""
    if not (request.node.get_closest_marker("slow") or request.node.get_closest_marker("compiles")):
        monkeypatch.setitem(CPU_OPTIONS, "xla_backend_optimization_level", 0)


_programs, _executables = cachetools.LRUCache(12), cachetools.LRUCache(24)


def _is_built_in(settings):
    """Whether the settings alone decide what is traced."""
    return not any(map(is_reference, flatten(to_table(settings)).values()))


@pytest.fixture(autouse=True)
def _shared_programs(request, monkeypatch):
    """Most tests train the same built-in settings, and tracing and loading them again would be most of their time.

    Nothing with code of a test's own is shared, so the fingerprints of code play no part in this.
    """
    if request.node.get_closest_marker("compiles"):
        return
    prepare = Compiled.prepare

    def patches():
        return jax.enable_x64.value, jax.lax.platform_dependent, jax.default_backend

    def program(settings):
        if not _is_built_in(settings):
            return Program(settings)
        key = repr(to_table(settings)), patches()
        _programs[key] = _programs.get(key) or Program(settings)
        return _programs[key]

    def reuse(compiled, *names):
        settings = compiled.program.settings
        if compiled.program.source.is_on_host or not _is_built_in(settings):
            return prepare(compiled, *names)
        layout = compiled.width, compiled.sharding, compiled.blocks, compiled.most_spans, repr(compiled.options)
        for name in names:
            length = (settings.steps, settings.horizon) if name == "evaluate" else None
            key = name, compiled.program.key, length, layout, patches()
            if key not in _executables:
                prepare(compiled, name)
            compiled._functions[name] = _executables[key] = _executables.get(key) or compiled._functions[name]

    monkeypatch.setattr(admit, "Program", program)
    monkeypatch.setattr(Compiled, "prepare", reuse)
