import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from jaxsbi import compiling


def test_importing_starts_no_backend_and_tuned_programs_nest_in_any_trace():
    """In a new process, since the suite clears the compiler options."""
    code = """if True:
        import jaxsbi, jax
        jax.config.update("jax_num_cpu_devices", 3)
        assert jax.device_count("cpu") == 3
        square = jaxsbi.compiling.jit(lambda value: value * value)
        assert square(3.0) == jax.jit(lambda: square(3.0))() == jax.grad(square)(4.5) == 9
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("limit", ["MAX_PROGRAMS", "MAX_TOTAL_PROGRAMS"])
def test_old_programs_are_freed(monkeypatch, limit):
    def count_executables():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(compiling, limit, 4)
    monkeypatch.setattr(compiling, "OUTERMOST_PROGRAMS", compiling.ProgramPool())
    functions = [compiling.jit(jnp.sum), compiling.jit(jnp.max)]
    initial_count = count_executables()
    for size in range(1, 10):
        assert [function(np.ones(size)).item() for function in functions] == [size, 1]
    assert 0 < count_executables() - initial_count <= (8 if limit == "MAX_PROGRAMS" else 4)


@given(st.integers(1, 10**7))
def test_padding_adds_a_bounded_fraction(count):
    assert count <= compiling.round_up_size(count) <= count * (1.5 if count < 128 else 1.25)


def test_a_thousand_batch_sizes_fit_in_the_program_limit():
    assert len({compiling.round_up_size(count) for count in range(1, 1001)}) <= compiling.MAX_PROGRAMS
