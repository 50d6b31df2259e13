"""The ways to state a prior."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, save_and_load
from scipy import stats

from jaxsbi import TailedUniform, latin_hypercube
from jaxsbi.proposals.conversion import as_numpyro
from jaxsbi.proposals.laws import as_law, get_fixed_mask

EXACT = [
    stats.norm(1, 2),
    stats.uniform(loc=1, scale=2),
    stats.truncnorm(-1, np.inf, 3, 2),
    stats.truncnorm(-1, 2, scale=2),
    stats.beta(2, b=3, loc=1, scale=2),
    stats.cauchy(1, 2),
    stats.expon(1, 2),
    stats.gamma(3, scale=2),
    stats.halfcauchy(0, 2),
    stats.halfnorm(),
    stats.laplace(1),
    stats.lognorm(0.5, scale=2),
    stats.loguniform(0.25, 4),
    stats.t(4, 1, 2),
]
TABULATED = [stats.triang(0.3, 1, 2), stats.skewnorm(4), stats.invgamma(3)]


def test_scipy_densities_and_bounds_carry_over():
    frozen = [*EXACT, *TABULATED, stats.Normal(mu=1, sigma=2)]
    levels = np.linspace(0.01, 0.99, 9)
    points = np.stack([(getattr(each, "ppf", None) or each.icdf)(levels) for each in frozen], 1)
    log_probs, bounds = jax.jit(lambda prior: (prior.log_prob(points), prior.bounds()))(
        as_law(frozen, "prior")
    )
    expected = sum(each.logpdf(column) for each, column in zip(frozen, points.T, strict=True))
    np.testing.assert_allclose(log_probs, expected, atol=2e-3)
    np.testing.assert_allclose(
        np.transpose(bounds)[: len(EXACT)], [each.support() for each in EXACT], rtol=1e-6
    )


def test_a_list_is_stratified_by_column_and_can_be_saved():
    prior = [TABULATED[0], dist.Normal(np.array([0.0, 5.0])), dist.Delta(2.0), stats.expon(1, 2)]
    theta = np.asarray(latin_hypercube(KEY, prior, 200))
    marginals = {0: TABULATED[0], 1: stats.norm(), 2: stats.norm(5), 4: stats.expon(1, 2)}
    for column, marginal in marginals.items():
        assert np.abs(200 * np.sort(marginal.cdf(theta[:, column])) - np.arange(200) - 0.5).max() < 0.51
    assert np.all(theta[:, 3] == 2)
    assert get_fixed_mask(as_law(prior, "prior")).tolist() == [False, False, False, True, False]
    converted = as_numpyro(prior, "prior")
    np.testing.assert_array_equal(save_and_load(converted).log_prob(theta), converted.log_prob(theta))


def test_multivariate_and_discrete_scipy_distributions():
    normal, point = stats.multivariate_normal([0, 1], [[2, 1], [1, 2]]), np.array([0.3, 0.7])
    for frozen in (normal, stats.dirichlet([2, 3])):
        assert jax.jit(as_numpyro(frozen, "prior").log_prob)(point) == pytest.approx(
            frozen.logpdf(point), 1e-5
        )
    assert jax.jit(as_numpyro(stats.binom(5, 0.2), "prior").log_prob)(2) == pytest.approx(
        stats.binom(5, 0.2).logpmf(2), 1e-5
    )


def test_a_dict_follows_the_order_of_a_tables_columns():
    prior = as_law({"a": stats.uniform(0, 1), "z": dist.Uniform(2.0, 3.0)}, "prior", ("z", "a"))
    np.testing.assert_array_equal(prior.bounds(), [[2, 0], [3, 1]])


def test_a_tailed_column_does_not_pass_for_a_prior():
    assert not as_law([dist.Normal(), TailedUniform(0, 1)], "proposal").can_be_prior


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        (stats.norm, TypeError, "frozen"),
        (stats.geom(0.5), TypeError, "geom"),
        ([dist.Normal(), 3.0], TypeError, r"prior\[1\] must be"),
        ([dist.Dirichlet(np.ones(2))], ValueError, "Make theta a dict"),
        ({"a": dist.Normal(), "c": dist.Normal()}, ValueError, r"lacks \['b'\] and has the extra \['c'\]"),
    ],
)
def test_a_bad_prior_is_named(prior, error, message):
    with pytest.raises(error, match=message):
        as_law(prior, "prior", ("a", "b"))
