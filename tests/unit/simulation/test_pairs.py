import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY
from scipy import stats

from jaxsbi import Simulations, join, simulate


def test_tables_and_lists_are_accepted():
    data = Simulations(pd.DataFrame({"a": [1.0, 2.0], "b": [3, 4]}), [[1], [2j]])
    assert (data.theta.shape, data.x.shape, data.x.dtype) == ((2, 2), (2, 1), complex)


def test_arrays_in_memory_are_copied_and_memory_maps_are_not(tmp_path):
    buffer, table = np.zeros((10, 1), np.float32), pd.DataFrame({"a": np.ones(10)})
    data = Simulations(table, {"direct": buffer, "view": np.broadcast_to(buffer, (10, 2))})
    buffer[:], table.loc[0, "a"] = 7, 7
    assert not any(leaf.any() for leaf in (data.theta - 1, *data.x.values()))
    np.save(tmp_path / "x.npy", buffer)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert np.shares_memory(Simulations(table, mapped).x, mapped)


def test_masked_values_mark_failed_runs():
    x = np.ma.masked_equal([[1, 2], [-999, 2], [3, 4]], -999)
    assert Simulations(np.zeros(3), x).failed.tolist() == [False, True, False]


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put])
def test_padding_under_a_mask_is_not_a_failure(convert):
    trials, mask = np.array([[1, np.nan], [np.nan, np.nan], [1, 2]]), np.array([[1, 0], [1, 0], [1, 1]])
    x = jax.tree.map(convert, {"subject": {"trials": trials[..., None], "mask": mask}, "age": np.ones(3)})
    assert Simulations(np.zeros(3), x).failed.tolist() == [False, True, False]


def test_a_discrete_site_can_be_simulated():
    proposal = {"drift": dist.Normal(), "condition": dist.Bernoulli(0.25), "count": stats.poisson(3)}
    data = simulate(KEY, proposal, lambda key, theta: theta["drift"] * theta["condition"], 2000)
    assert set(np.unique(data.theta["condition"])) == {0, 1}
    np.testing.assert_allclose(
        [np.mean(data.theta["condition"]), np.mean(data.theta["count"])], [0.25, 3], 0.1
    )


def test_joined_batches_carry_the_pooled_proposal():
    first = Simulations(np.zeros(300), np.zeros(300), dist.Uniform(0, 1))
    data = join(first, Simulations(np.ones(100), np.ones(100), stats.uniform(0, 4)))
    assert len(data) == 400
    densities = np.exp(data.proposal.log_prob([0.5, 2, 5]))
    np.testing.assert_allclose(densities, [0.75 + 0.25 / 4, 0.25 / 4, 0], rtol=1e-5)
    with pytest.raises(ValueError, match="no proposal"):
        join(data, Simulations(data.theta, data.x))


@pytest.mark.parametrize(
    "proposal",
    [
        dist.Uniform(np.zeros(2), np.array([4.0, 2.0])),
        [stats.uniform(0, 4), stats.uniform(0, 2)],
        {"a": stats.uniform(0, 2), "b": stats.uniform(0, 4)},
    ],
    ids=["vector", "list", "dict"],
)
def test_a_proposal_follows_its_columns_when_a_table_is_reordered(proposal):
    table = pd.DataFrame({"a": [0.5], "b": [0.25]})
    data = join(
        Simulations(table, [0], dist.Uniform(np.zeros(2))), Simulations(table[["b", "a"]], [0], proposal)
    )
    np.testing.assert_array_equal(data.theta, [[0.5, 0.25]] * 2)
    log_probs = jax.jit(data.proposal.log_prob)(np.array([[1.0, 3.0], [3.0, 1.0]]))
    np.testing.assert_allclose(np.exp(log_probs), [1 / 16, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("theta", "x", "error", "message"),
    [
        (np.zeros(3), np.zeros(4), ValueError, "lengths differ"),
        ([], [], ValueError, "empty"),
        (["a"], [1], TypeError, "must hold numbers"),
        ([1j], [1], TypeError, "theta must be real"),
    ],
)
def test_bad_input_is_named(theta, x, error, message):
    with pytest.raises(error, match=message):
        Simulations(theta, x)
