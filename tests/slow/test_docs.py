"""Every example in the README and the docs runs at the shipped defaults, page by page."""

import re

import jax
import numpy as np
import pytest
from helpers import ROOT, record_compilations

from jaxsbi import Simulations
from jaxsbi.__main__ import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STUDY = ROOT / "docs" / "evaluation.md"


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page):
    names = {"__name__": "example"}
    exec("\n".join(extract_examples(page)), names)
    return names


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_examples(p) and p != STUDY], ids=lambda page: page.name
)
def test_examples_fit_a_posterior_or_give_finite_arrays(page):
    names = run_examples(page)
    arrays = [value for value in names.values() if isinstance(value, jax.Array) and value.dtype == np.float32]
    arrays += jax.tree.leaves([value.theta for value in names.values() if isinstance(value, Simulations)])
    assert arrays or names["info"].ok
    assert all(np.isfinite(array).all() for array in arrays)


@pytest.mark.computes
def test_the_study_compiles_once_and_never_calls_the_host():
    names = run_examples(STUDY)
    study, points, key = names["study"], names["points"], jax.random.key(1)
    assert names["scores"].shape == (2, 4)
    assert names["scores"].mean() < 0.58
    with record_compilations() as events:
        assert not np.array_equal(study(key, 0.2, points), names["scores"])
    assert not events
    assert not re.search("callback|infeed|outfeed|debug_print", str(study.trace(key, 0.2, points).jaxpr))


@pytest.mark.computes
def test_the_command_prints_the_posterior_beside_the_reference(capsys, tmp_path):
    main(["--plot", str(tmp_path / "corner.png")])
    assert (tmp_path / "corner.png").stat().st_size > 10_000
    output = capsys.readouterr().out
    assert [line.split()[0] for line in output.splitlines() if "±" in line] == ["Om", "h", "ns", "As"]
    assert float(output.split("C2ST ")[1].split()[0]) < 0.6
