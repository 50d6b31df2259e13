"""What `fit` refuses before it trains."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from flax import nnx
from helpers import KEY

import jaxsbi
from jaxsbi import ConvSummary, Latent, SetSummary, Simulations, TailedUniform, fit, latent

RNG = np.random.default_rng(0)
THETA, UNIT = RNG.uniform(size=2000).astype(np.float32), dist.Uniform(0.0, 1.0)
DATA = Simulations(THETA, THETA)
PADDED = np.where(np.arange(5) < RNG.integers(1, 6, (2000, 1)), THETA[:, None], np.nan)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (Simulations((5 * THETA).astype(int), THETA), {}, ValueError, "Discrete"),
        (Simulations(np.round(5 * THETA), THETA), {}, ValueError, "Discrete"),
        (DATA, {"prior": dist.Poisson(1.0)}, ValueError, "Discrete"),
        (Simulations(np.ones(2000), THETA), {}, ValueError, "nothing to infer"),
        (Simulations(THETA * 0, THETA, UNIT), {}, ValueError, "needs a Delta"),
        (Simulations(THETA, THETA, UNIT), {"prior": dist.Delta(0.5)}, ValueError, "fixed in both"),
        (
            Simulations(np.where(THETA > 0.9, np.nan, THETA), THETA),
            {"names": ["m"]},
            ValueError,
            "m holds NaN",
        ),
        (Simulations(THETA[:5], THETA[:5]), {}, ValueError, "10 or more"),
        (Simulations(THETA, THETA * np.nan, UNIT), {}, ValueError, "All 2000 simulations failed"),
        (Simulations(THETA[:20], np.zeros((20, 5000))), {}, ValueError, "at most 4,096"),
        (Simulations(THETA, PADDED), {}, ValueError, "padding.*mask"),
        (Simulations(THETA**2, THETA, UNIT), {}, ValueError, "did not come from"),
        (Simulations(THETA + 0.01, THETA, UNIT), {}, ValueError, "did not come from"),
        (Simulations(np.c_[THETA, THETA], THETA, UNIT), {}, ValueError, "did not come from"),
        (Simulations(np.where(THETA > 0.7, 0.8, THETA), THETA, UNIT), {}, ValueError, "did not come from"),
        (
            Simulations(THETA, THETA, UNIT),
            {"prior": dist.Uniform(0.0, 2.0)},
            ValueError,
            "not cover the prior",
        ),
        (Simulations(THETA, THETA, TailedUniform(0, 1)), {}, ValueError, "not a prior"),
        (Simulations(np.float64(THETA) + 1e9, THETA, dist.Normal(1e9)), {}, ValueError, "cannot resolve"),
        (Simulations(np.float64(THETA) * 1e-42, THETA, UNIT), {}, ValueError, "cannot resolve"),
        (
            Simulations(10 ** (60 * THETA - 30), THETA, dist.LogUniform(1e-30, 1e30)),
            {},
            ValueError,
            "decades",
        ),
        (DATA, {"prior": dist.Normal(np.zeros(2))}, ValueError, "does not match"),
        (Simulations(THETA[:, None], THETA), {"names": ["a"], "prior": {"b": UNIT}}, ValueError, "lacks"),
        (DATA, {"names": ["a", "b"]}, ValueError, "2 entries"),
        (DATA, {"optimizer": optax.adam}, TypeError, "Optax"),
        (DATA, {"validation": 1.5}, ValueError, "validation"),
        (DATA, {"effort": "most"}, ValueError, "effort"),
        (DATA, {"effort": "high", "estimator": jaxsbi.MAF()}, ValueError, "effort"),
        (DATA, {"devices": 99}, ValueError, "this process sees"),
        (DATA, {"devices": "gpu"}, TypeError, r"jax.devices\(\)"),
        (DATA, {"prior": UNIT, "simulator": lambda key, theta: jnp.zeros(3)}, ValueError, "simulator gives"),
        ((THETA, THETA), {}, TypeError, "Simulations"),
    ],
)
def test_bad_input_is_named(data, options, error, message):
    with pytest.raises(error, match=message):
        fit(KEY, data, **options)


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(x)


@pytest.mark.parametrize(
    ("x", "summary", "error", "message"),
    [
        (np.ones((20, 3)), SetSummary, TypeError, "Flax module"),
        (np.ones((20, 3)), {"trials": SetSummary()}, ValueError, "summary names"),
        ({"a": np.ones((20, 3))}, SetSummary(mask="real"), ValueError, "no mask called 'real'"),
        ({"a": np.ones((20, 3)), "mask": np.ones((20, 4))}, SetSummary(), ValueError, "agree"),
        (np.ones((20, 3)), ConvSummary(), ValueError, "first 2 axes"),
        (np.r_[np.ones((18, 3)), [[1, 1, np.nan]] * 2], SetSummary(), ValueError, "padding"),
        (np.ones((20, 3)), Normalized(), ValueError, "BatchNorm"),
        (np.ones((20, 3)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)), ValueError, "only nnx.Param"),
    ],
)
def test_a_bad_summary_is_named(x, summary, error, message):
    with pytest.raises(error, match=message):
        fit(KEY, Simulations(np.linspace(0, 1, 20), x), summary=summary, adaptive_scaling=False)


@pytest.mark.parametrize(
    ("shape", "make_estimator", "error", "message"),
    [
        ((300,), lambda: jaxsbi.MAF(), ValueError, "at most 256 parameters"),
        ((300,), lambda: jaxsbi.MAF(width=0), ValueError, "width"),
        ((300,), lambda: jaxsbi.Ensemble(jaxsbi.MAF), TypeError, "estimator"),
        ((300,), lambda: Latent(code=(4, 4, 1)), ValueError, "spatial code"),
        ((16, 16), lambda: Latent(code=(7, 4, 1)), ValueError, "whole number"),
        ((16, 16), lambda: Latent(code=latent.LowPass(20, 4)), ValueError, "finer"),
        ((300,), lambda: Latent(code=100), ValueError, "100 values"),
        ((300,), lambda: Latent(code="pca"), TypeError, "code must be"),
        ((300,), lambda: Latent(code=0), ValueError, "at least 1"),
    ],
)
def test_a_bad_estimator_is_named(shape, make_estimator, error, message):
    with pytest.raises(error, match=message):
        fit(KEY, Simulations(RNG.normal(size=(40, *shape)), np.arange(40.0)), estimator=make_estimator())


def test_a_traced_latent_fit_must_be_given_its_code():
    with pytest.raises(ValueError, match=r"Latent\(code="):
        jax.eval_shape(
            lambda theta: fit(KEY, Simulations(theta, theta[:, 0])), np.ones((40, 300), np.float32)
        )


def test_high_dimensional_variation_that_float32_would_lose_is_refused():
    with pytest.raises(ValueError, match="cannot resolve"):
        fit(KEY, Simulations(1e9 + RNG.normal(size=(40, 300)), np.arange(40.0)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Simulations(THETA, PADDED * np.nan), "All 2000 simulations failed"),
        (Simulations(THETA, PADDED), "padding"),
        (Simulations(np.where(np.arange(20) == 3, np.nan, 1.0), np.zeros(20)), "rate holds NaN"),
        (Simulations(np.zeros(20), np.zeros((20, 300))), "one trial at a time"),
    ],
)
def test_bad_input_to_a_likelihood_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        jaxsbi.fit_likelihood(KEY, data, names=["rate"], stream=False)


def test_an_emulator_does_not_discard_padded_rows():
    with pytest.raises(ValueError, match="padding"):
        jaxsbi.fit_emulator(KEY, Simulations(THETA, PADDED))


def test_a_failed_round_loses_no_simulations():
    def copy_theta(key, theta):
        return theta

    with pytest.raises(TypeError, match="optimizer") as failure:
        jaxsbi.fit_rounds(KEY, dist.Normal(), copy_theta, 0.0, 100, optimizer="adam")
    assert len(failure.value.simulations) == 25
