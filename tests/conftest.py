"""Compiler settings for the suite, whose time is mostly compilation. No default of a method is patched."""

import contextlib
import gc
import os

import jax
import pytest
from hypothesis import settings

from jaxsbi import compiling
from jaxsbi.inference.distil import _Imagining
from jaxsbi.training import loop

os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1",
)
jax.config.update("jax_traceback_in_locations_limit", 0)
compiling.CPU_OPTIONS.clear()  # they would override `_set_optimizations`
gc.set_threshold(100_000, 20, 20)
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _share_compilation_cache(tmp_path_factory):
    """The temporary directories of xdist's workers have one parent."""
    directory = jax.config.jax_compilation_cache_dir or tmp_path_factory.getbasetemp().parent / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="module", autouse=True)
def _free_executables():
    """Each compiled kernel maps memory, and Linux limits the maps of a process."""
    yield
    jax.clear_caches()
    compiling.OUTERMOST_PROGRAMS.counts.clear()


@contextlib.contextmanager
def _set_optimizations(is_enabled):
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not is_enabled)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture(scope="session", autouse=True)
def _optimize_only_training():
    """Unoptimized programs compile in a third of the time, but run too slowly for a training loop."""
    with _set_optimizations(False), pytest.MonkeyPatch.context() as patch:
        for owner, name in ((loop, "_advance"), (_Imagining, "__call__")):
            patch.setattr(owner, name, _set_optimizations(True)(getattr(owner, name)))
        yield


@pytest.fixture(autouse=True)
def _optimize_marked_tests(request):
    with _set_optimizations(request.node.get_closest_marker("computes") is not None):
        yield


@pytest.fixture(autouse=True)
def _forbid_training_in_unit_tests(request, monkeypatch):
    if request.path.is_relative_to(request.config.rootpath / "tests" / "unit"):
        monkeypatch.setattr(loop, "_advance", lambda *_, **__: pytest.fail("A unit test must not train."))
