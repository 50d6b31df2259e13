"""Saving and loading what needs no training."""

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from flax import nnx
from helpers import KEY, save_and_load

import jaxsbi
from jaxsbi import files, load, save
from jaxsbi.networks.nnx import NNXSnapshot, NNXSummary


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "file"


def test_simulations_keep_their_precision_types_and_columns():
    table = pd.DataFrame({"mass": [1e9 + 0.1, 2.0], "age": [3.0, np.nan]})
    data = jaxsbi.Simulations(
        table, {"n": np.array([2**60, 1]), "deep": {"t": jnp.ones((2, 3), jnp.bfloat16).T.T}}
    )
    loaded = save_and_load(data)
    assert loaded.columns == (("mass", "age"), None)
    assert loaded.x["n"].tolist() == [2**60, 1]
    np.testing.assert_array_equal(loaded.theta, table)
    np.testing.assert_array_equal(loaded.x["deep"]["t"], np.ones((2, 3)))


@pytest.mark.parametrize(
    "distribution",
    [
        dist.LogNormal(0.0, 2.0).expand([2]).to_event(1),
        dist.MultivariateNormal(np.zeros(2), np.array([[2.0, 1.0], [1.0, 2.0]])),
        dist.TruncatedNormal(0.0, 1.0, low=-1.0, high=2.0),
        dist.TransformedDistribution(
            dist.Normal(np.zeros(2)).to_event(1), dist.transforms.OrderedTransform()
        ),
        dist.MixtureSameFamily(dist.Categorical(jnp.array([0.2, 0.8])), dist.Normal(jnp.array([0.0, 3.0]))),
        jaxsbi.TailedUniform(0, 1, tail="linear", limits=(-0.05, None)),
        jaxsbi.tasks.cosmology().prior,
        dist.Wishart(4.0, np.array([[2.0, 1.0], [1.0, 2.0]])),
        dist.InverseWishart(4.0, np.array([[2.0, 1.0], [1.0, 2.0]])),
    ],
    ids=lambda distribution: type(distribution).__name__,
)
def test_numpyro_distributions_need_no_help(distribution):
    loaded, points = save_and_load(distribution), jax.jit(lambda: distribution.sample(KEY, (16,)))()
    assert type(loaded) is type(distribution)
    np.testing.assert_allclose(
        jax.jit(loaded.log_prob)(points), jax.jit(distribution.log_prob)(points), rtol=1e-5
    )


class Summary(nn.Module):
    width: int
    activation: object = jnp.sin


def apply_identity(values):
    return values


def test_a_users_module_and_function_come_from_the_user(path):
    networks = [Summary(7, apply_identity), nn.Dense(3), jaxsbi.MAF(activation=jax.nn.relu)]
    save(path, networks)
    with pytest.raises(ValueError, match=r"own=\[Summary\]"):
        load(path)
    assert load(path, own=[Summary, apply_identity]) == networks
    with pytest.raises(TypeError, match="lambda"):
        save(path, Summary(1, lambda values: values))
    assert load(path, own=[Summary, apply_identity]) == networks


def test_a_prior_that_is_code_must_be_the_same_one(path):
    def model(width):
        mean = numpyro.sample("b", dist.Normal(numpyro.sample("a", dist.Normal()), width))
        numpyro.sample("y", dist.Normal(mean), obs=0.0)

    save(path, [jaxsbi.from_numpyro(model, 1.0).prior, distrax.Laplace(0.0, 1.0)])
    again, other = (jaxsbi.from_numpyro(model, width).prior for width in (1.0, 1.1))
    assert load(path, own=[other, again, distrax.Laplace(0.0, 1.0)])[0] is again
    with pytest.raises(ValueError, match=r"Joint\(a, b\)"):
        load(path, own=[other])


def test_a_later_format_or_a_foreign_name_is_refused(path):
    files.write(path, {"format": 3, "content": None}, [])
    with pytest.raises(ValueError, match="format 3"):
        load(path)
    for name in ("builtins.print", "numpyro.kl_divergence"):
        files.write(path, {"format": 1, "content": {"class": name, "fields": {}}}, [])
        with pytest.raises(ValueError, match="lacks it"):
            load(path)


class Encoder(nnx.Module):
    def __init__(self, seed):
        self.linear = nnx.Linear(3, 2, rngs=nnx.Rngs(seed))

    def __call__(self, x):
        return self.linear(x)


def test_an_nnx_module_keeps_its_trained_parameters_and_takes_its_graph_from_the_user(path):
    network, x = NNXSummary(NNXSnapshot.from_module(Encoder(0))), np.ones(3)
    save(path, [network, network.init(KEY, x)])
    loaded, params = load(path, own=[Encoder(1)])
    np.testing.assert_allclose(loaded.apply(params, x), Encoder(0)(x), rtol=1e-5)
    assert set(params["params"]) == {"linear.kernel", "linear.bias"}
    with pytest.raises(ValueError, match=r"own=\[Encoder"):
        load(path)
