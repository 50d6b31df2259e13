"""Inputs that scientists bring, all in one table, so that one default fit serves them."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, assert_moments, assert_round_trip
from scipy import stats

from jaxsbi import Simulations, fit, join

ROW_COUNT = 4000
PRIOR = {
    "abundance": stats.loguniform(1e-20, 1),
    "amplitude": stats.uniform(-2, 4),
    "fixed": dist.Delta(0.05),
    "failure": stats.uniform(),
    "mass": dist.TransformedDistribution(dist.Uniform(), dist.transforms.AffineTransform(10.0, 5.0)),
}
X = {"tiny": -18.5e-42, "strain": 0.6 + 0.8j, "pair": [1e9 + 515, 500], "constant": 7}


def make_simulations():
    rng = np.random.default_rng(0)
    theta = pd.DataFrame(
        {
            "mass": rng.uniform(10, 15, ROW_COUNT),
            "fixed": 0.05,
            "abundance": 10 ** rng.uniform(-20, 0, ROW_COUNT),
            "amplitude": rng.uniform(-2, 2, ROW_COUNT),
            "failure": rng.uniform(size=ROW_COUNT),
        }
    )
    noise = rng.normal(size=(5, ROW_COUNT))
    x = {
        "tiny": 1e-42 * (np.log10(theta.abundance) + 0.3 * noise[0]),
        "strain": (0.6 + 0.8j) * theta.amplitude**2 + 0.1 * (noise[1] + 1j * noise[2]),
        "pair": np.c_[1e9 + 1e6 * noise[3] + theta.mass + noise[4], 1e6 * noise[3]],
        "constant": np.ma.masked_array(
            np.full(ROW_COUNT, 7), rng.uniform(size=ROW_COUNT) < theta.failure / 2
        ),
    }
    x["pair"][:5] = 1e15
    first = Simulations(theta[:1000], jax.tree.map(lambda leaf: leaf[:1000], x))
    return join(first, Simulations(theta[1000:][sorted(theta)], jax.tree.map(lambda leaf: leaf[1000:], x)))


@pytest.fixture(scope="module")
def posterior():
    data = make_simulations()
    fitted, info = fit(KEY, data, prior=PRIOR)
    assert info.num_failed == data.num_failed == np.isnan(data.x["constant"]).sum() > 900
    return fitted


@pytest.fixture(scope="module")
def samples(posterior):
    return dict(
        zip(
            posterior.names,
            np.asarray(posterior.sample(jax.random.PRNGKey(0), X, 4000), float).T,
            strict=True,
        )
    )


def test_a_table_names_the_parameters_and_a_fixed_one_is_exact(posterior, samples):
    assert "named mass, fixed, abundance, amplitude, failure" in repr(posterior)
    assert np.all(samples["fixed"] == np.float32(0.05))


def test_twenty_decades_are_resolved_from_data_in_tiny_units(samples):
    assert_moments(np.log10(samples["abundance"]), -18.5, 0.3)


def test_complex_data_gives_both_modes(samples):
    assert 0.4 < np.mean(np.abs(samples["amplitude"] - 1) < 0.3) < 0.6
    assert 0.4 < np.mean(np.abs(samples["amplitude"] + 1) < 0.3) < 0.6
    assert np.mean(np.abs(samples["amplitude"]) < 0.5) < 0.02


def test_a_difference_of_large_columns_with_outliers_informs_a_transformed_prior_at_its_bound(samples):
    assert samples["mass"].max() < 15
    assert_moments(samples["mass"], 15 - stats.halfnorm.mean(), stats.halfnorm.std())


def test_failed_runs_inform_the_parameter_that_causes_them(samples):
    """The density is 4/3·(1 − θ/2)."""
    assert_moments(samples["failure"], 4 / 9, (5 / 18 - 16 / 81) ** 0.5)


def test_rounding_in_a_constant_feature_changes_nothing(posterior, samples):
    moved = posterior.sample(KEY, X | {"constant": 7.000001}, 4000)
    np.testing.assert_allclose(moved, np.transpose(list(samples.values())), rtol=1e-4)


def test_the_density_is_in_the_users_units(posterior):
    theta = pd.DataFrame(
        {"abundance": 10**-18.5, "amplitude": 1, "failure": 0.5, "fixed": 0.05, "mass": [14.5, 15.01]}
    )
    abundance = stats.lognorm(0.3 * np.log(10), scale=10**-18.5).logpdf(10**-18.5)
    expected = abundance + np.log(stats.norm(0, 0.05).pdf(0) / 2) + stats.halfnorm.logpdf(0.5)
    np.testing.assert_allclose(posterior.log_prob(theta, X), [expected, -np.inf], atol=0.4)
    with pytest.raises(ValueError, match=r"lacks \['mass'\]"):
        posterior.log_prob(theta.rename(columns={"mass": "weight"}), X)


def test_it_can_be_saved(posterior):
    assert_round_trip(posterior)
