import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, assert_round_trip
from hypothesis import given
from hypothesis import strategies as st

import jaxsbi
from jaxsbi import ConvSummary, MLPSummary, SeriesSummary, SetSummary, Simulations, fit, simulate

TASK = jaxsbi.tasks.normal_trials(20)


TRIALS = np.random.default_rng(0).normal(0.5, 1, (20, 2))


ONE = jaxsbi.AutoregressiveMixture()


OFFSET = 1e9


@pytest.fixture(scope="module")
def of_trials():
    """Trained on float64 trials with a large offset, and NaN as padding."""
    data = simulate(KEY, TASK.prior, TASK.simulator, 10_000)
    trials = np.where(
        np.asarray(data.x["mask"])[..., None], np.asarray(data.x["trials"], float) + OFFSET, np.nan
    )
    data = Simulations(data.theta, data.x | {"trials": trials}, TASK.prior)
    posterior, info = fit(KEY, data, summary=SetSummary(), estimator=ONE, steps=1500)
    assert info.num_failed == data.num_failed == 0
    return posterior


def make_observation(trials, mask=None):
    return {"trials": trials + OFFSET, "mask": np.ones(len(trials)) if mask is None else mask}


@pytest.mark.parametrize("count", [1, 5, 20])
def test_a_set_summary_finds_the_conjugate_posterior(of_trials, count):
    samples = of_trials.sample(KEY, make_observation(TRIALS[:count]), 4000)
    assert_moments(samples, TRIALS[:count].sum(0) / (count + 1), (count + 1) ** -0.5)


@given(st.integers(0, 1000), st.integers(5, 40), st.sampled_from([0.0, 1e20, np.nan]))
def test_order_and_padding_change_nothing(of_trials, seed, length, padding):
    indices, trials = np.random.default_rng(seed).permutation(length)[:5], np.full((length, 2), padding)
    trials[indices] = TRIALS[:5]
    shuffled = of_trials.log_prob([0.3, 0.4], make_observation(trials, np.isin(np.arange(length), indices)))
    assert shuffled == pytest.approx(
        float(of_trials.log_prob([0.3, 0.4], make_observation(TRIALS[:5]))), abs=1e-3
    )


def test_more_trials_than_in_training_are_never_dropped(of_trials):
    many = make_observation(np.zeros((21, 2)))
    with pytest.raises(ValueError, match="room for 20"):
        of_trials.sample(KEY, many, 5)
    assert np.isnan(jax.jit(lambda x: of_trials.sample(KEY, x, 5))(many)).all()


def test_outlying_trials_are_unfamiliar(of_trials):
    outlying, ordinary = TRIALS.copy(), make_observation(TRIALS)
    outlying[3] = 500
    x = jax.tree.map(
        lambda *each: np.stack(each),
        ordinary,
        make_observation(outlying),
        make_observation(TRIALS, np.zeros(20)),
    )
    assert of_trials.check(KEY, x).unfamiliar.tolist() == [False, True, True]


def test_a_series_summary_finds_an_autoregression():
    task = jaxsbi.tasks.autoregression(50)
    data = simulate(KEY, task.prior, task.simulator, 30_000)
    posterior, _ = fit(KEY, data, summary=SeriesSummary(), steps=2000)
    assert_round_trip(posterior)
    x = task.simulator(KEY, jnp.array([0.5, -0.3]))
    exact = task.reference(KEY, x, 4000)
    samples = posterior.sample(KEY, x, 4000)
    np.testing.assert_allclose(samples.mean(0), exact.mean(0), atol=0.4 * exact.std(0).min())
    np.testing.assert_allclose(samples.std(0), exact.std(0), rtol=0.2)


class Largest(nn.Module):
    """A user's own summary. It counts its calls."""

    calls: tuple = ()

    @nn.compact
    def __call__(self, x):
        for count in self.calls:
            jax.debug.callback(count, x["values"].sum())
        return nn.Dense(2)(x["values"].max(0))


def test_each_entry_of_a_dict_has_its_own_network():
    """Neither parameter shows in a mean or an std: one is the row of a bright spot, and one a maximum."""

    def simulator(key, theta):
        spot = jnp.exp(-((jnp.arange(10)[:, None] - 4.5 - 2 * theta[0]) ** 2 + (jnp.arange(9) - 4) ** 2) / 2)
        values = theta[1] + 0.05 * jax.random.normal(key) - jnp.append(0, jax.random.exponential(key, (9,)))
        return {
            "image": spot + 0.05 * jax.random.normal(key, (10, 9)),
            "own": {"values": values[:, None]},
            "age": 1.0,
        }

    calls, listening = [], []
    summary = {"image": ConvSummary(width=8), "own": Largest((lambda _: calls.extend(listening),))}
    data = simulate(KEY, dist.Uniform(-np.ones(2), 1.0), simulator, 1000)
    posterior, _ = fit(
        KEY, data, summary=summary, estimator=jaxsbi.FlowMatching(depth=1), steps=400, batch_size=32
    )
    x = simulator(KEY, jnp.array([0.4, -0.2]))
    listening.append(1)
    samples = np.asarray(posterior.sample(KEY, x, 5000))
    assert np.abs(samples - [0.4, -0.2]).mean(0).max() < 0.15
    assert len(calls) == 1  # for several chunks of samples, rounds of rejection and solver steps


def test_an_mlp_summary_reads_a_long_vector():
    generator = np.random.default_rng(0)
    theta = generator.normal(size=2000).astype(np.float32)
    x = (np.arange(4200) > 2000) * theta[:, None] + generator.standard_normal((2000, 4200), np.float32)
    posterior, _ = fit(
        KEY, Simulations(theta[1:], x[1:]), summary=MLPSummary(width=8), estimator=ONE, steps=300
    )
    assert np.abs(posterior.sample(KEY, x[0], 1000) - theta[0]).mean() < 0.3
