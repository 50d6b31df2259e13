"""The contract of every estimator, with random weights. A new estimator adds a row to ESTIMATORS."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY
from jax.flatten_util import ravel_pytree
from scipy.interpolate import RectBivariateSpline

import jaxsbi
from jaxsbi import training
from jaxsbi.estimators import Box
from jaxsbi.estimators.flows import SPLINE_RANGE

FLOWS = [jaxsbi.MAF(), jaxsbi.SplineFlow(), jaxsbi.CouplingFlow()]


DENOISERS = [jaxsbi.FlowMatching(width=32, depth=2), jaxsbi.Diffusion(width=32, depth=2)]


ESTIMATORS = [*FLOWS, *DENOISERS, jaxsbi.Gaussian(), jaxsbi.MADE(), jaxsbi.AutoregressiveMixture()]


X = np.array([0.3, -1.0], np.float32)


def parametrize_estimators(estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda estimator: type(estimator).__name__)


def make_box(dim, low=-1e5, high=1e5, shear=0.0):
    return Box(jnp.full(dim, low), jnp.full(dim, high), shear * jnp.tri(dim, k=-1))


def compute_log_prob(model, z, x, support):
    return model.log_prob(z, model.condition_on(x, support), support)


@functools.partial(jax.jit, static_argnums=(0, 1))
def make_random_weights(estimator, dim):
    """Far from the start, where every flow is the identity."""

    def loss(model, key, z):
        return model.loss(key, z, model.condition_on(X, make_box(dim)), make_box(dim))

    flat, unravel = ravel_pytree(estimator.init(KEY, KEY, jnp.zeros(dim), method=loss))
    return unravel(0.5 * flat + 0.06 * jax.random.normal(KEY, flat.shape))


@parametrize_estimators(ESTIMATORS)
@pytest.mark.computes
def test_the_density_is_normalised_and_the_samples_follow_it(estimator):
    weights, axis = make_random_weights(estimator, 2), np.linspace(-9, 9, 901) + 0.01
    grid, model = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1), estimator.bind(weights)

    @jax.jit
    def on_grid(grid, support):
        return jax.lax.map(jax.vmap(lambda z: compute_log_prob(model, z, X, support)), grid)

    def log_density(support):
        if estimator not in DENOISERS:
            return on_grid(grid, support)
        # Each point costs an ODE, and the density is smooth.
        return RectBivariateSpline(axis[::15], axis[::15], on_grid(grid[::15, ::15], support))(axis, axis)

    draw = jax.jit(
        lambda support, target: model.sample_within(
            KEY, model.condition_on(X, support), support, target, 20_000
        )
    )
    bounded = make_box(2, -0.5, 1.5, shear=0.37)
    whole, cut = (np.exp(log_density(support)) * 0.02**2 for support in (make_box(2), bounded))
    assert whole.sum() == pytest.approx(1, abs=0.005)
    for masses, support, target in [
        (whole, make_box(2), make_box(2)),
        (cut, bounded, bounded),
        (cut, bounded, make_box(2, 0.0, 1.5, shear=0.37)),
    ]:
        mass = masses * np.asarray(target.contains(grid))
        samples, log_weights = jax.device_get(draw(support, target))
        assert mass.sum() < 1.005
        for i in (0, 1):
            counts = np.histogram(samples[:, i], np.append(axis - 0.01, 9.02), weights=np.exp(log_weights))[0]
            np.testing.assert_allclose(np.cumsum(counts) / 20_000, np.cumsum(mass.sum(1 - i)), atol=0.015)


@parametrize_estimators(ESTIMATORS)
def test_even_one_parameter_depends_on_x(estimator):
    weights = make_random_weights(estimator, 1)
    slope = jax.jit(
        jax.grad(lambda x: compute_log_prob(estimator.bind(weights), jnp.ones(1), x, make_box(1)))
    )(X)
    assert np.all(np.abs(slope) > 1e-5)


@parametrize_estimators(FLOWS)
def test_flows_invert_and_match_autodiff(estimator):
    model, z = estimator.bind(make_random_weights(estimator, 5)), jax.random.normal(KEY, (5,))
    noise, log_determinant = jax.jit(lambda z: model.to_noise(z, X))(z)
    jacobian = jax.jit(jax.jacobian(lambda z: model.to_noise(z, X)[0]))(z)
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(jacobian)[1], atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda noise: model.from_noise(noise, X))(noise), z, atol=1e-4)


@parametrize_estimators(ESTIMATORS)
def test_values_and_gradients_are_finite_in_the_tails(estimator):
    """With zero weights a flow starts as the identity, so points meet the splines' ends exactly."""
    values = np.array([0.3, SPLINE_RANGE, 8, 50, 1e4], np.float32)
    points = np.concatenate([np.outer(values, way) for way in ([1, 1], [-1, 0.01], [0.01, -1])])

    def total(weights, z):
        value = compute_log_prob(estimator.bind(weights), z, X, make_box(2))
        return value + (
            estimator.apply(weights, z, X, method="from_noise").sum() if estimator in FLOWS else 0
        )

    gradients = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1)), (None, 0)))
    for weights in (
        make_random_weights(estimator, 2),
        jax.tree.map(np.zeros_like, make_random_weights(estimator, 2)),
    ):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients(weights, points)))


@parametrize_estimators(ESTIMATORS)
def test_training_and_sampling_lower_for_tpus_and_flows_keep_full_precision(estimator):
    def job(key):
        rows, optimizer = (
            training.Rows(jnp.zeros((4, 2)), jnp.tile(X, (4, 1)), make_box(2), 0, 4),
            optax.sgd(0.1),
        )
        state = training.step(
            key, training.start(key, estimator, optimizer, rows), estimator, optimizer, rows, jnp.arange(4)
        )[0]
        model = estimator.bind(state.params)
        return model.sample_within(key, model.condition_on(X, make_box(2)), make_box(2), make_box(2), 3)[0]

    exported = jax.export.export(jax.jit(job), platforms=["tpu"])(KEY)
    assert exported.out_avals[0].shape == (3, 2)
    products = re.findall(r"stablehlo.dot_general.*", exported.mlir_module())
    assert products
    assert estimator not in FLOWS or all("precision = [HIGHEST, HIGHEST]" in product for product in products)
