import dataclasses
import functools
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend, gpath
from helpers import KEY

import jaxsbi
from jaxsbi.estimators import Box, Pace
from jaxsbi.inference import rounds
from jaxsbi.training import checkpoints, fingerprints
from jaxsbi.training.checkpoints import open_checkpoint
from jaxsbi.training.feed import Feed
from jaxsbi.training.fingerprints import compute_fingerprint, find_changes
from jaxsbi.training.loop import Run, train
from jaxsbi.training.settings import Training
from jaxsbi.training.steps import Rows, start

Z, X = np.random.default_rng(0).normal(size=(2, 100, 1)).astype(np.float32)
ROWS = Rows(Z, X, Box(np.full(1, -np.inf), np.full(1, np.inf), None), np.int32(10), np.int32(100))
ESTIMATOR = jaxsbi.Gaussian(width=4)
STEPS = 10_000


@functools.cache
def make_state(estimator, copies):
    state = jax.eval_shape(lambda rows: start(KEY, estimator, optax.sgd(1.0), rows), ROWS)
    return jax.tree.map(lambda leaf: np.zeros((copies, *leaf.shape), leaf.dtype), state)


def make_fingerprint(key=KEY, estimator=ESTIMATOR, rows=ROWS, copies=1, feed=None, renew=None, **settings):
    plan = Training(**{"steps": STEPS, "check_every": 10} | settings).plan(100, 1, Pace())
    return compute_fingerprint(key, estimator, rows, plan, make_state(estimator, copies), feed, renew)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"estimator": jaxsbi.Gaussian(width=5)}, "estimator, summary or effort"),
        ({"copies": 2}, "ensemble size (from 1 to 2)"),
        ({"steps": 500}, "steps (from 10000 to 500)"),
        ({"check_every": 20}, "check_every (from 10 to 20)"),
        ({"batch_size": 8}, "batch_size (from 25 to 8)"),
        ({"patience": 3}, "patience (from 20 to 3)"),
        ({"averaging": 0.9901}, "averaging (from 0.99 to 0.9901)"),
        ({"rows": ROWS.replace(num_held_out=np.int32(20))}, "validation"),
        ({"rows": ROWS.replace(x=X[::-1])}, "data"),
        ({"rows": ROWS.replace(support=Box(np.full(1, -3.0), np.full(1, np.inf), None))}, "data"),
        ({"optimizer": optax.sgd(1.0)}, "use of a custom optimizer"),
    ],
)
def test_a_changed_argument_is_named(change, expected):
    (actual,) = find_changes(make_fingerprint(), make_fingerprint(**change))
    assert actual.startswith(expected)


def test_rounding_and_the_style_of_the_key_are_no_changes():
    rounded = ROWS.replace(z=Z * (1 + 1e-5), x=X + 1e-5)
    assert not find_changes(make_fingerprint(), make_fingerprint(jax.random.PRNGKey(0), rows=rounded))


def test_one_changed_value_in_a_million_is_detected():
    x = np.random.default_rng(0).normal(size=10**6).astype(np.float32)
    sketch = fingerprints._sketch_arrays(x).tolist()
    x[654_321] += 1
    assert find_changes([{"data": sketch}], [{"data": fingerprints._sketch_arrays(x).tolist()}])


def test_streamed_rows_beyond_the_loaded_ones_are_compared():
    def make_feed(values):
        return Feed(len(values), 100, lambda index, size: values[index * size : (index + 1) * size])

    values = np.random.default_rng(0).normal(size=(1000, 1))
    saved = make_fingerprint(feed=make_feed(values))
    assert not find_changes(saved, make_fingerprint(feed=make_feed(values)))
    values[-5] += 1
    assert find_changes(saved, make_fingerprint(feed=make_feed(values))) == ["streamed data"]


def test_generated_rows_are_compared():
    saved, current = (make_fingerprint(renew=lambda _, z=z: ROWS.replace(z=z)) for z in (Z, 1.1 * Z))
    assert find_changes(saved, current) == ["proposal"]


def test_changed_code_of_a_summary_is_detected_behind_zero_weights():
    def make_estimator(activation):
        class Summary(nn.Module):
            @nn.compact
            def __call__(self, x):
                return activation(nn.Dense(2)(x))

        class Summarized(jaxsbi.Gaussian):
            def condition_on(self, x, support):
                return super().condition_on(self.summary(x), support)

            summary: nn.Module = dataclasses.field(default_factory=Summary)

        return Summarized(width=4)

    saved, current = (make_fingerprint(estimator=make_estimator(each)) for each in (nn.relu, nn.gelu))
    assert find_changes(saved, current) == ["output of the estimator or summary"]


PARAMS = {"bias": np.zeros((1, 2), np.float32), "kernel": np.zeros((1, 30, 20), np.float32)}
HYPERPARAMETERS = {
    "rate": 1e-3,
    "warmup": 1000.0,
    "boundary": 9000.0,
    "b1": 0.9,
    "b2": 0.999,
    "eps": 1e-8,
    "decay": 1e-5,
    "bias_decay": 0.0,
    "clip": 1.0,
}


@jax.jit
def replay_adamw(values):
    """The hyperparameters are traced, so that all cases share one compilation."""

    def schedule(count):
        warmup = jnp.clip((count - 200) / values["warmup"], 0, 1)  # zero in all consecutive updates
        return values["rate"] * warmup * jnp.where(count < values["boundary"], 1, 0.1)

    optimizer = optax.chain(
        optax.clip_by_global_norm(values["clip"]),
        optax.scale_by_adam(values["b1"], values["b2"], values["eps"]),
        optax.add_decayed_weights(values["decay"], {"bias": False, "kernel": True}),
        optax.add_decayed_weights(values["bias_decay"], {"bias": True, "kernel": False}),
        optax.scale_by_learning_rate(schedule),
    )
    return fingerprints._replay_optimizer(optimizer, PARAMS, STEPS)


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 1.01e-3},
        {"warmup": 1100.0},
        {"boundary": 9200.0},
        {"b1": 0.91},
        {"b2": 0.9999},
        {"eps": 1e-7},
        {"decay": 2e-5},
        {"bias_decay": 1e-5},
        {"clip": 2.0},
    ],
    ids=str,
)
def test_every_hyperparameter_is_detected_under_a_schedule_that_starts_at_zero(change):
    saved, rounded, changed = (
        [{"optimizer": replay_adamw(HYPERPARAMETERS | each).tolist()}]
        for each in ({}, {"rate": 1.000001e-3}, change)
    )
    assert not find_changes(saved, rounded)
    assert find_changes(saved, changed) == ["optimizer"]


@pytest.mark.parametrize(
    "make_optimizer",
    [optax.lbfgs, lambda rate: optax.MultiSteps(optax.sgd(rate), 4).gradient_transformation()],
    ids=["line search", "accumulation"],
)
def test_optimizers_with_inner_loops_are_replayed(make_optimizer):
    replay = jax.jit(lambda rate: fingerprints._replay_optimizer(make_optimizer(rate), PARAMS, STEPS))
    assert find_changes(*([{"optimizer": replay(rate).tolist()}] for rate in (1e-3, 2e-3)))


def test_the_state_keeps_its_structure_dtypes_and_keys(tmp_path, monkeypatch, caplog):
    def make_carry(value):
        return {
            "key": jax.random.split(jax.random.key(value, impl="rbg")),
            "weights": (jnp.full((1, 2), value, jnp.bfloat16), jnp.zeros((1, 0)), optax.EmptyState()),
            "flag": jnp.full(1, bool(value)),
        }

    monkeypatch.chdir(tmp_path)
    directory, fingerprint = checkpoints.as_checkpoint_directory("relative"), [{"a": [np.nan, 1.0]}]
    with open_checkpoint(directory, 3600, fingerprint, make_carry(0)) as (count, _, save):
        assert count == 0
        save(1, make_carry(2), False)
        assert not list(directory.iterdir())
        save(2, make_carry(3), True)
    with open_checkpoint(directory, 3600, fingerprint, make_carry(0)) as (count, carry, _):
        assert count == 2
    assert not caplog.records
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), carry, make_carry(3))
    )


def test_a_checkpoint_without_a_fingerprint_is_refused(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(facts=ocp.args.JsonSave({"identity": ""})))
    with (
        pytest.raises(ValueError, match="not written by this release"),
        open_checkpoint(checkpoints.as_checkpoint_directory(tmp_path), 0, [], {}),
    ):
        pass


@pytest.fixture
def _forbid_cloud_clients(monkeypatch):
    def get_local_backend(path):
        return pytest.fail(f"I/O on {path}") if "://" in str(path) else backend.os_backend

    monkeypatch.setattr(gpath._GPath, "_backend", property(get_local_backend))


@pytest.mark.usefixtures("_forbid_cloud_clients")
@pytest.mark.parametrize("checkpoint", ["gs://bucket/run", "s3://bucket/run", "local", Path("local")])
def test_a_url_reaches_orbax_unchanged(checkpoint, monkeypatch):
    monkeypatch.setattr(ocp, "CheckpointManager", manager := mock.Mock(side_effect=KeyboardInterrupt))
    plan, run = Training().plan(100, 1, Pace()), Run.of(False, None, checkpoint, 60).at("member0")
    with pytest.raises(KeyboardInterrupt):
        train(KEY, ESTIMATOR, ROWS, plan, run=run)
    expected = checkpoint if "://" in str(checkpoint) else Path.cwd() / checkpoint
    assert str(manager.call_args.args[0]) == f"{expected}/member0"


@pytest.mark.usefixtures("_forbid_cloud_clients")
def test_each_round_gets_a_url_below_the_given_one(monkeypatch):
    monkeypatch.setattr(rounds, "fit", fit := mock.Mock(side_effect=KeyboardInterrupt))
    prior = dist.Normal(np.zeros(1), 1.0)
    run = mock.Mock(return_value=jaxsbi.Simulations(Z, X, prior))
    with pytest.raises(KeyboardInterrupt):
        jaxsbi.fit_rounds(KEY, prior, None, [0.0], 400, run=run, checkpoint="gs://bucket/run")
    assert (
        str(Run.of(False, None, fit.call_args.kwargs["checkpoint"], 60).checkpoint)
        == "gs://bucket/run/round1"
    )


@pytest.mark.parametrize("checkpoint", ["unknown://bucket", True])
def test_an_invalid_checkpoint_is_named(checkpoint):
    with pytest.raises(ValueError, match=f"checkpoint must be.*{checkpoint}"):
        Run.of(False, None, checkpoint, 60)
