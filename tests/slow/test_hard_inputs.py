"""The hard inputs on every other estimator. They are all in one problem, so that each trains once."""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, assert_round_trip
from scipy import stats

import jaxsbi

N = 40_000


OFFSET, UNIT = np.array([2e-9, 2e30]), np.array([1e-10, 1e29])


PROPOSAL = {
    "edge": jaxsbi.TailedUniform(0, 1, scale=0.2),
    "failing": dist.Uniform(0.0, 1.0),
    "moved": dist.Normal(0.0, 2.0),
    "units": dist.Normal(OFFSET.astype(np.float32), UNIT.astype(np.float32)),
}


PRIOR = PROPOSAL | {"edge": dist.Uniform(0.0, 1.0), "moved": dist.Normal(1.0, 0.5)}


X = {"constant": 7.0, "edge": 0.0, "moved": 0.0, "units": OFFSET + 0.5 * UNIT}


ESTIMATORS = [
    jaxsbi.MADE(depth=1),
    jaxsbi.MAF(layers=3, width=32),
    jaxsbi.SplineFlow(layers=2, width=32),
    jaxsbi.CouplingFlow(layers=2, width=32),
    jaxsbi.FlowMatching(width=32, depth=2, steps=8),
    jaxsbi.Diffusion(width=32, depth=2, steps=8),
]


@functools.cache
def make_simulations():
    rng, theta = np.random.default_rng(0), jax.device_get(jaxsbi.latin_hypercube(KEY, PROPOSAL, N))
    x = {
        "constant": np.where(rng.uniform(size=N) < theta["failing"], np.nan, 7),
        "edge": theta["edge"] + 0.1 * rng.normal(size=N),
        "moved": theta["moved"] + rng.normal(size=N),
        "units": theta["units"] + 0.1 * UNIT * rng.normal(size=(N, 2)),
    }
    x["edge"][rng.choice(N, 20)] = 1e8
    return jaxsbi.Simulations(theta, jax.tree.map(np.float32, x), PROPOSAL)


def stack_trees(*observations):
    return jax.tree.map(lambda *each: np.stack(each), *observations)


@pytest.fixture(scope="module", params=ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def posterior(request):
    fitted, info = jaxsbi.fit(KEY, make_simulations(), prior=PRIOR, estimator=request.param, steps=1200)
    assert info.num_failed == np.isnan(make_simulations().x["constant"]).sum()
    return fitted


def test_edges_failures_outliers_units_and_the_prior_at_observations_that_keep_their_indices(posterior):
    samples = jax.device_get(
        posterior.sample(KEY, stack_trees(X, X | {"units": OFFSET - UNIT, "constant": 7.000001}), 1500)
    )
    assert 0 <= samples["edge"].min() <= samples["edge"].max() <= 1
    for i, mean in enumerate((0.495, -0.99)):
        assert_moments(samples["edge"][i], 0.080, 0.060)
        assert_moments(samples["failing"][i], 1 / 3, 18**-0.5)
        assert_moments(samples["moved"][i], 0.8, 0.447)
        assert_moments((samples["units"][i] - OFFSET) / UNIT, mean, 0.0995)


def test_far_and_non_finite_observations_end_in_errors(posterior):
    with pytest.raises((RuntimeError, UserWarning), match="outside the simulations"):
        posterior.sample(KEY, stack_trees(X | {"edge": 40.0}, X), 1500)
    with pytest.raises(ValueError, match=r"x\['moved'\] is inf"):
        posterior.sample(KEY, X | {"moved": np.inf}, 1500)


def test_densities_are_in_the_users_units_and_zero_outside_the_prior(posterior):
    theta = {"edge": 0.05, "failing": 0.3, "moved": 0.8, "units": OFFSET + 0.495 * UNIT}
    inside, outside = posterior.log_prob(stack_trees(theta, theta | {"edge": -0.01}), X, normalize=False)
    # Unnormalised, it is the posterior under the proposal, times the ratio of the priors.
    exact = stats.norm.logpdf([0.05, 0.8, 0, 0], 0, [0.1, 0.894, *(0.0995 * UNIT)]).sum() + np.log(1.4 * 1.5)
    assert inside == pytest.approx(
        exact + stats.norm(1, 0.5).logpdf(0.8) - stats.norm(0, 2).logpdf(0.8), abs=0.5
    )
    assert outside == -np.inf


def test_many_observations_take_little_memory(posterior):
    x = jax.tree.map(lambda leaf: np.zeros((50_000, *np.shape(leaf)), np.float32), X)
    program = jax.jit(lambda x: posterior.sample(KEY, x, 1)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e8


def test_it_can_be_saved(posterior):
    assert_round_trip(posterior)
