import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, add_noise, record_compilations
from scipy import stats

from jaxsbi import simulate

NORMAL = dist.Normal(np.zeros(2), 1.0)


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_chunks_do_not_change_the_result(implementation):
    key = jax.random.key(0, impl=implementation)
    whole, chunked = (
        simulate(key, NORMAL, add_noise, 1001, chunk_size=size, stratify=False) for size in (None, 64)
    )
    np.testing.assert_allclose(whole.x, chunked.x, atol=1e-6)
    assert stats.kstest(np.ravel(whole.x - whole.theta), stats.norm(0, 0.1).cdf).pvalue > 0.001


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_threefry_keys_reach_the_simulator_unchanged(key):
    data = simulate(key, dist.Uniform(), lambda key, theta: jax.random.key_data(key), 3, stratify=False)
    np.testing.assert_array_equal(data.x, jax.random.key_data(jax.random.split(jax.random.split(key)[1], 3)))


def test_memory_is_bounded_by_the_chunk():
    def sort_noise(key, theta):
        return jnp.sort(theta[0] + jax.random.normal(key, (100_000,)))[:2]

    compiled = jax.jit(lambda key: simulate(key, NORMAL, sort_noise, 20_000).x).lower(KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e8  # all at once would take 8 GB


def test_a_second_call_compiles_nothing_yet_sees_new_values():
    scale = np.array([1.0, 2.0])

    def simulator(key, theta):
        return theta * scale

    simulate(KEY, NORMAL, simulator, 50)
    scale = np.array([3.0, 4.0])
    with record_compilations() as compilations:
        data = simulate(KEY, NORMAL, simulator, 50)
    assert not compilations
    np.testing.assert_allclose(data.x, np.asarray(data.theta) * scale, rtol=1e-6)


def test_a_changed_constant_of_an_inner_jit_is_used():
    class Simulator:
        def __call__(self, key, theta):
            return jax.jit(lambda value: value * self.scale)(theta)

    simulator = Simulator()
    for simulator.scale in np.array([[1.0, 2.0], [3.0, 4.0]]):
        data = simulate(KEY, NORMAL, simulator, 50, stratify=False)
        np.testing.assert_allclose(data.x, np.asarray(data.theta) * simulator.scale, rtol=1e-6)


def test_dicts_under_vmap():
    def simulator(key, theta):
        return {"sum": theta["a"] + theta["b"].sum()}

    data = jax.vmap(lambda key: simulate(key, {"a": dist.Normal(), "b": NORMAL}, simulator, 30))(
        jax.random.split(KEY)
    )
    np.testing.assert_allclose(data.x["sum"], data.theta["a"] + data.theta["b"].sum(-1), atol=1e-5)
    assert not np.allclose(*data.x["sum"])


def test_failures_are_counted():
    with pytest.warns(UserWarning, match="50 of 100 simulations failed"):
        data = simulate(KEY, dist.Normal(), lambda key, theta: jnp.log(theta), 100)
    assert data.num_failed == 50


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, NORMAL, add_noise, 5), TypeError, "random key"),
        ((KEY, add_noise, NORMAL, 5), TypeError, "distribution"),
        ((KEY, NORMAL, add_noise, 0), ValueError, "at least 1"),
        ((KEY, NORMAL, lambda key, theta: np.asarray(theta), 5), TypeError, "traceable"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        simulate(*arguments)
