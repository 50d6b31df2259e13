"""Batching, tracing, NumPyro and refinement, on an exact estimator."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from analytic import fit_analytic, make_posterior
from helpers import KEY, assert_moments, record_compilations
from scipy import stats

import jaxsbi
from jaxsbi import Simulations, TailedUniform, boundary
from jaxsbi.inference.inputs import fit_theta_preconditioner
from jaxsbi.layout import Layout

EDGE = np.array([1.0, 0.2], np.float32)


def get_exact_posterior(x):
    return stats.truncnorm((-1 - x) / 0.1, (1 - x) / 0.1, x, 0.1)


@pytest.fixture(scope="module")
def square():
    """A uniform prior on [-1, 1]², a tailed proposal, and noise of std 0.1."""
    return make_posterior(TailedUniform(-1, 1), (2,), prior=dist.Uniform(-np.ones(2), 1.0))


def test_samples_and_density_at_an_edge(square):
    samples = square.sample(KEY, EDGE, 4000)
    assert_moments(samples, get_exact_posterior(EDGE).mean(), get_exact_posterior(EDGE).std())
    assert len(np.unique(samples, axis=0)) == 4000
    assert (
        abs(np.mean(square.log_prob(samples, EDGE) - get_exact_posterior(EDGE).logpdf(samples).sum(1))) < 0.05
    )


def test_gradients_in_x_are_right_at_an_edge(square):
    """For Gaussian noise, ∂E[θ]/∂x is Var[θ]/σ², and the score in x is (θ − E[θ])/σ²."""
    slopes = jax.jit(jax.jacfwd(lambda x: square.sample(KEY, x, 4000).mean(0)))(EDGE)
    np.testing.assert_allclose(slopes, np.diag(get_exact_posterior(EDGE).var() / 0.01), atol=0.12)
    samples = square.sample(KEY, EDGE, 4000)
    scores = jax.jit(jax.jacfwd(lambda x: square.log_prob(samples, x)))(EDGE)
    np.testing.assert_allclose(scores.mean(0), 0, atol=0.6)  # 8 without the normaliser's gradient
    assert np.std(scores - (samples - get_exact_posterior(EDGE).mean()) / 0.01) < 2


def test_gradients_outside_the_prior_are_finite(square):
    assert np.isfinite(jax.grad(square.log_prob)(jnp.array([1.5, 1e20]), EDGE)).all()


def test_batches_pair_theta_with_its_observation(square):
    x = np.array([[0.0, 0.0], [0.5, 0.5], [1.0, -1.0]], np.float32)
    samples = square.sample(KEY, x, 3)
    singly = np.stack([square.log_prob(each, one) for each, one in zip(samples, x, strict=True)])
    np.testing.assert_allclose(square.log_prob(samples, x), singly, atol=1e-3)
    np.testing.assert_allclose(square.log_prob(samples[:, 0], x), singly[:, 0], atol=1e-3)
    np.testing.assert_allclose(jax.vmap(square.log_prob)(samples, x), singly, atol=1e-3)
    distribution = square.distribution(x)
    assert (distribution.batch_shape, distribution.event_shape, distribution.sample(KEY, (5,)).shape) == (
        (3,),
        (2,),
        (5, 3, 2),
    )
    np.testing.assert_allclose(distribution.log_prob(samples.swapaxes(0, 1)), singly.T, atol=1e-3)


def test_check_reports_the_mass_in_the_prior(square):
    check = square.check(KEY, [[0, 0], [1, 0], [1, 1]])
    np.testing.assert_allclose(check.mass_in_prior, [1, 0.53, 0.28], atol=0.07)
    assert np.all(check.ess > 1000)


def test_many_observations_take_little_memory(square):
    program = jax.jit(lambda x: square.sample(KEY, x, 1)).lower(np.zeros((50_000, 2), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e8


def test_wrong_shapes(square):
    with pytest.raises(ValueError, match=r"\(2,\); got \(3,\)"):
        square.sample(KEY, [0, 0, 0], 5)
    with pytest.raises(ValueError, match="batch shape"):
        square.log_prob(np.zeros((4, 2)), np.zeros((3, 2)))
    with pytest.raises(TypeError, match="random key"):
        square.sample(EDGE, KEY, 5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_observation(square, bad):
    with pytest.raises(ValueError, match=r"x\[1\] is (nan|inf)"):
        square.sample(KEY, [0.3, bad], 10)
    traced = jax.jit(lambda x: (square.sample(KEY, x, 10), square.log_prob(jnp.zeros(2), x)))
    assert all(np.isnan(result).all() for result in traced(np.array([0.3, bad])))


def test_only_a_solver_has_steps(square):
    with pytest.raises(ValueError, match="no solver"):
        square.with_steps(4)


def test_observations_keep_their_order_and_similar_batch_sizes_share_a_program(square):
    x = np.linspace([-0.6, 0.6], [0.6, -0.6], 24)
    whole = np.asarray(square.sample(KEY, x, 2))
    log_probs = square.log_prob(whole, x)
    assert np.abs(whole - x[:, None]).max() < 0.45
    with record_compilations() as events:
        for count in range(17, 24):
            np.testing.assert_array_equal(square.sample(KEY, x[:count], 2), whole[:count])
            np.testing.assert_array_equal(
                square.log_prob(whole[:count], x[:count]), np.asarray(log_probs)[:count]
            )
    assert not events


def test_scalars_and_columns_of_one_give_the_same_densities():
    flat, column = (make_posterior(dist.Exponential(), shape) for shape in ((), (1,)))
    points = np.linspace(0.8, 1.2, 5)
    assert (flat.sample(KEY, 1.0, 7).shape, column.sample(KEY, [1.0], 7).shape) == ((7,), (7, 1))
    values = [
        flat.log_prob(points, 1.0),
        column.log_prob(points[:, None], [1.0]),
        column.log_prob(points, 1.0),
    ]
    assert [value.shape for value in values] == [(5,)] * 3
    np.testing.assert_allclose(values[1:], [values[0]] * 2, atol=1e-3)


def test_an_out_of_distribution_observation_gives_a_warning():
    posterior = make_posterior(dist.Normal())
    with pytest.warns(UserWarning, match="outside the simulations"):
        posterior.sample(KEY, 40.0, 7)


@pytest.mark.parametrize("prior", [None, {"a": stats.norm(), "fixed": dist.Delta(0.1), "b": dist.Normal()}])
def test_a_fixed_parameter_is_returned_exactly_and_has_no_density(prior):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 3)), columns=["b", "fixed", "a"])
    table["fixed"] = 0.1
    posterior, _ = fit_analytic(Simulations(table, table[["b", "a"]]), dist.Normal(), prior=prior)
    samples = np.asarray(posterior.sample(KEY, pd.Series({"a": -1, "b": 0.5}), 4000))
    assert np.all(samples[:, 1] == np.float32(0.1))
    assert_moments(samples[:, ::2], [0.495, -0.99], 0.0995)
    log_probs = posterior.log_prob([[0.495, 0.1, -0.99], [0.495, 0.2, -0.99]], [0.5, -1])
    np.testing.assert_allclose(log_probs, [2 * stats.norm(0, 0.0995).logpdf(0), -np.inf], atol=0.01)
    constrain = dist.biject_to(posterior.distribution([0.5, -1]).support)
    np.testing.assert_allclose(jax.jit(constrain.__call__)(np.array([2.0, 3.0])), [2, 0.1, 3], rtol=1e-6)


def test_float64_parameters_in_extreme_units_keep_their_precision():
    standard = np.random.default_rng(0).normal(size=(2000, 2))
    offset, unit = np.array([1e9, 0]), np.array([1, 1e-42])
    data = Simulations(offset + unit * standard, offset + unit * standard)
    preconditioner = fit_theta_preconditioner(data.theta, Layout.of("theta", data.theta))
    posterior, _ = fit_analytic(data, dist.Normal(0.0, 1e3))
    x, std = offset + unit / 2, 0.1 * preconditioner.scale
    assert_moments((posterior.sample(KEY, x, 4000) - x) / std, 0, 1)
    expected = stats.norm(0, std).logpdf(0).sum()
    assert float(posterior.log_prob(x, x)) == pytest.approx(expected, abs=0.01)
    assert float(posterior.distribution(x).log_prob(x)) == pytest.approx(expected, abs=0.01)


X = np.array([1.0, 0.2])


def make_likelihood(std):
    return lambda theta, x: dist.Normal(theta, std).log_prob(x).sum()


def test_refinement_reaches_a_likelihood_that_training_never_saw_and_gives_its_evidence(square):
    samples, info = jaxsbi.refine(KEY, square, X, 1000, likelihood=make_likelihood(jnp.asarray(0.06)))
    exact = stats.truncnorm((-1 - X) / 0.06, (1 - X) / 0.06, X, 0.06)
    assert_moments(samples, exact.mean(), exact.std())
    assert info.ok
    assert info.log_evidence == pytest.approx(np.log(0.5 / 4), abs=4 * float(info.log_evidence_error))
    assert info.ess == pytest.approx(1 / np.exp(2 * info.log_weights).sum(), rel=1e-3)
    with pytest.warns(UserWarning, match="unreliable"):
        info = jaxsbi.refine(KEY, square, X, 1000, likelihood=make_likelihood(jnp.asarray(1.0)))[1]
    assert info.pareto_k > 0.7


def test_refinement_refuses_bad_input(square):
    with pytest.raises(ValueError, match="one observation"):
        jaxsbi.refine(KEY, square, [X, X], 10, likelihood=make_likelihood(0.1))
    with pytest.raises(ValueError, match="scalar"):
        jaxsbi.refine(KEY, square, X, 10, likelihood=lambda theta, x: theta - x)


@pytest.mark.computes
def test_evaluation_passes_a_right_posterior_and_fails_a_wrong_one(square):
    right, wrong = (jaxsbi.tasks.gaussian_linear_uniform(2, variance) for variance in (0.01, 0.04))
    points = boundary.shells(KEY, *right.box, [0.5, 1], 4)
    scores = boundary.evaluate(KEY, square, right.simulator, right.reference, points, 1000)
    assert scores.shape == (2, 4)
    assert scores.mean(1).max() < 0.55
    assert boundary.evaluate(KEY, square, right.simulator, wrong.reference, points, 1000).min() > 0.62
    with record_compilations() as events:
        boundary.evaluate(KEY, square, right.simulator, right.reference, points, 1000)
    assert not events


def test_a_failed_reference_is_reported(square):
    def reference(key, x, n):
        return jnp.sqrt(x) + jax.random.normal(key, (n, 2))

    metric = jaxsbi.diagnostics.logistic_error_rate
    with pytest.warns(UserWarning, match="1 scores are NaN"):
        scores = boundary.evaluate(
            KEY, square, lambda key, t: t, reference, [[0, 0], [-1, 0]], 100, metric=metric
        )
    assert np.isnan(scores).tolist() == [False, True]
