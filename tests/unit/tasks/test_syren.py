import json

import jax
import numpy as np
import pytest
from helpers import DATA_DIRECTORY

from jaxsbi.tasks import syren

GOLDEN = json.loads((DATA_DIRECTORY / "syren_new.json").read_text())
K, ROWS = np.array(GOLDEN["k"]), GOLDEN["rows"]


def test_float64_matches_symbolic_pofk():
    with jax.enable_x64():
        for row in ROWS:
            cosmology = row["cosmology"]
            np.testing.assert_allclose(syren.linear_power(K, **cosmology), row["linear"], rtol=1e-9)
            np.testing.assert_allclose(syren.nonlinear_power(K, **cosmology), row["nonlinear"], rtol=1e-9)
            np.testing.assert_allclose(syren.sigma8(**cosmology), row["sigma8"], rtol=1e-9)


@pytest.mark.parametrize("name", ["linear", "nonlinear"])
def test_float32_matches_on_the_task_bins_under_jit_and_vmap(name):
    rows, bin_count = [row for row in ROWS if row["group"] != "extended"], GOLDEN["task_bins"]
    cosmologies = jax.tree.map(lambda *values: np.array(values), *(row["cosmology"] for row in rows))
    compute_power = getattr(syren, f"{name}_power")
    actual = jax.jit(jax.vmap(lambda cosmology: compute_power(K[:bin_count], **cosmology)))(cosmologies)
    np.testing.assert_allclose(actual, [row[name][:bin_count] for row in rows], rtol=1e-5)


def test_error_names_a_misspelled_keyword():
    with pytest.raises(TypeError, match="Omega"):
        syren.sigma8(As=2.1, Omega=0.3, Ob=0.05, h=0.7, ns=0.96)
