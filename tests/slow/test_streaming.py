"""Data that is never loaded whole, online simulations, and fits that resume."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, record_compilations

import jaxsbi
from jaxsbi import Simulations, fit
from jaxsbi.training import loop

SMALL = jaxsbi.AutoregressiveMixture(width=16, depth=1, head_depth=1)


@pytest.mark.computes
def test_a_read_only_memory_map_is_never_loaded_whole(tmp_path, monkeypatch):
    """200,000 rows of 1,000 floats, sorted by θ, whose noise gives the base model's posterior."""
    rng, shape = np.random.default_rng(0), (200_000, 1000)
    theta = np.sort(rng.normal(size=shape[0])).astype(np.float32)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, shape)
    for rows in np.split(np.arange(shape[0]), 50):
        x[rows, :4] = theta[rows, None] + 0.2 * rng.normal(size=(len(rows), 4))
    x[::1000, 500] = np.nan
    del x
    advance, on_device = loop._advance, []

    def watched(*arguments, **settings):
        on_device.append(sum(array.nbytes for array in jax.live_arrays()))
        return advance(*arguments, **settings)

    monkeypatch.setattr(loop, "_advance", watched)
    data = Simulations(theta, np.load(tmp_path / "x.npy", mmap_mode="r"), dist.Normal())
    tracemalloc.start()
    posterior, info = fit(KEY, data, estimator=SMALL, steps=200, check_every=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "x.npy").unlink()
    assert max(peak, *on_device) < data.x.nbytes / 3
    assert info.num_failed == 200
    assert_moments(posterior.sample(KEY, np.repeat([0.5, 0], [4, 996]), 2000), 0.495, 0.0995)


def simulate_square(key, theta):
    return jnp.where(theta > 1.8, jnp.nan, theta**2 + 0.1 * jax.random.normal(key))


@pytest.mark.filterwarnings("ignore:.*simulations failed")
def test_fresh_simulations_learn_what_a_few_cannot_even_under_jit():
    pilot = jaxsbi.simulate(KEY, dist.Uniform(-2.0, 2.0), simulate_square, 200)
    posterior, info = jax.jit(
        lambda key: fit(key, pilot, simulator=simulate_square, estimator=SMALL, steps=1500, check_every=500)
    )(KEY)
    samples = posterior.sample(KEY, 1.0, 4000)
    assert info.ok
    assert np.mean(samples > 0) == pytest.approx(0.5, abs=0.1)
    np.testing.assert_allclose(
        np.quantile(np.abs(samples), [0.16, 0.5, 0.84]), [0.946, 0.997, 1.046], atol=0.015
    )


def test_a_streamed_latent_fit_resumes_from_every_stage_to_the_same_result(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(400, 3))
    data, advance, calls = Simulations(theta, theta + rng.normal(size=theta.shape)), loop._advance, []
    estimator = jaxsbi.Latent(
        jaxsbi.Gaussian(width=4), code=jaxsbi.latent.InfoVAE(1, width=4), residual=jaxsbi.Gaussian(width=4)
    )

    def fitted(data=data, key=KEY, **options):
        return fit(
            key,
            data,
            estimator=estimator,
            stream=True,
            steps=12,
            check_every=4,
            checkpoint_every=0,
            **options,
        )

    def failing(*arguments, **settings):
        calls.append(None)
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt
        return advance(*arguments, **settings)

    expected = fitted()
    monkeypatch.setattr(loop, "_advance", failing)
    for _ in range(4):  # nine validations, two at a time
        with pytest.raises(KeyboardInterrupt):
            fitted(checkpoint=tmp_path)
    with record_compilations() as events:
        resumed = fitted(checkpoint=tmp_path)
    assert not events
    assert len(calls) == 9 + 4
    jax.tree.map(np.testing.assert_array_equal, resumed, expected)
    for change in (
        {"key": jax.random.key(1)},
        {"data": Simulations(theta, data.x[::-1])},
        {"averaging": 0.9},
    ):
        with pytest.raises(ValueError, match="another fit"):
            fitted(checkpoint=tmp_path, **change)
