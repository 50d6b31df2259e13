"""The validation split, batches, and the default optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY

from jaxsbi.training import History, Rows
from jaxsbi.training.evidence import evidence_soap
from jaxsbi.training.model import summarise_histories
from jaxsbi.training.scaling import draw_priorities


def test_runs_at_one_theta_are_held_out_together():
    distinct = np.random.default_rng(0).normal(size=(2000, 2))
    repeated = np.tile(distinct[:100], (20, 1))
    priorities, has_repeats = jax.device_get(jax.jit(draw_priorities)(KEY, repeated))
    assert has_repeats
    assert len(np.unique(repeated[np.argsort(priorities)[:200]], axis=0)) == 10
    assert not jax.jit(draw_priorities)(KEY, distinct)[1]


@pytest.mark.parametrize("has_repeats", [False, True])
def test_batches_visit_every_row_and_spread_over_repeats(has_repeats):
    rows = Rows(None, None, None, 200, 2000, has_repeats)
    batches = np.asarray(jax.jit(jax.vmap(lambda step: rows.select_batch(step, 256)))(np.arange(8)))
    assert set(batches.ravel()) == set(range(1800))
    assert len(set(batches[0] // 20)) == (90 if has_repeats else 13)


def test_untrained_weights_do_not_hide_divergence():
    losses = np.full((1, 3), np.nan)
    assert not summarise_histories([History(None, np.ones(1), np.zeros(1, int), losses, losses)], None)[1].ok


@pytest.mark.computes
def test_the_optimizer_finds_each_outputs_prior_precision():
    """In a linear regression with unit noise, whose three outputs have weights of different sizes."""
    rng, row_count, steps = np.random.default_rng(0), 2000, 2000
    truth = rng.normal(size=(100, 3)) * [0.3, 0.05, 0.0]
    x = rng.normal(size=(row_count, 100))
    x, y = jnp.asarray(x), jnp.asarray(x @ truth + rng.normal(size=(row_count, 3)))
    optimizer = evidence_soap(optax.cosine_decay_schedule(0.01, steps), steps, row_count, 100)

    def take_step(carry, batch):
        gradients = jax.grad(lambda p: ((x[batch] @ p["last"] - y[batch]) ** 2).sum(1).mean() / 2)(carry[0])
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = {"last": jnp.zeros((100, 3))}
    batches = np.arange(steps * 100).reshape(steps, 100) % row_count
    (params, state), _ = jax.device_get(jax.lax.scan(take_step, (params, optimizer.init(params)), batches))
    ratios = state.layers["last"].penalty[0, :2] * (truth[:, :2] ** 2).mean(0)
    assert np.all((ratios > 0.7) & (ratios < 3))
    assert np.std(params["last"][:, 2]) < 0.2 * np.std(np.linalg.lstsq(x, y)[0][:, 2])
