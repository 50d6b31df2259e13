"""NumPyro models as priors and simulators."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, record_compilations
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import stats

import jaxsbi
from jaxsbi.inference.coordinates import Coordinates, Region
from jaxsbi.layout import Layout


def nested_model(y=None):
    """A range that depends on a parameter whose name sorts after it, a simplex, and a plate."""
    top = numpyro.sample("top", dist.Uniform(1.0, 2.0))
    level = numpyro.sample("level", dist.Uniform(0.0, top))
    simplex = numpyro.sample("simplex", dist.Dirichlet(jnp.full(3, 4.0)))
    with numpyro.plate("part", 3):
        numpyro.sample("y", dist.Normal(level * simplex, 0.1), obs=y)


@pytest.fixture(scope="module")
def problem():
    return jaxsbi.from_numpyro(nested_model, np.array([0.6, 0.3, 0.4]))


def test_the_prior_and_likelihood_are_the_models_own(problem):
    theta, log_prior = (
        problem.prior.sample(jax.random.PRNGKey(1)),
        jax.jit(lambda t: problem.prior.log_prob(t)),
    )
    total = log_prior(theta) + jax.jit(problem.log_likelihood)(theta, problem.observed)
    np.testing.assert_allclose(
        total,
        jax.jit(lambda t: log_density(nested_model, (problem.observed["y"],), {}, t)[0])(theta),
        rtol=1e-5,
    )
    assert log_prior(theta | {"level": theta["top"] + 0.1}) == -np.inf
    assert problem.dims == {"y": ["part"]}


def test_a_tailed_site_leaves_the_prior_and_its_children_follow(problem):
    theta = problem.proposal({"top": jaxsbi.TailedUniform(1.0, 2.0)}).sample(KEY, (4000,))
    assert np.mean((theta["top"] < 1) | (theta["top"] > 2)) == pytest.approx(0.2, abs=0.025)
    assert stats.kstest(theta["level"] / theta["top"], "uniform").pvalue > 0.01
    with pytest.raises(ValueError, match=r"'level' is invalid.*limits"):
        problem.proposal({"top": jaxsbi.TailedUniform(1.0, 2.0, fraction=1.0)})
    with pytest.raises(ValueError, match="no parameter 'y'"):
        problem.proposal({"y": dist.Normal()})


def test_the_unconstraining_map_has_the_autodiff_determinant():
    def model():
        top = numpyro.sample("top", dist.Exponential(1.0))
        middle = numpyro.sample("middle", dist.Uniform(0.0, top))
        numpyro.sample("y", dist.Normal(numpyro.sample("bottom", dist.Uniform(-middle, middle))), obs=0.0)

    prior = jaxsbi.from_numpyro(model).prior
    region = Region.of(Coordinates.of(Layout.of("theta", prior.sample(KEY, (1,))), prior), prior)
    free = jnp.array([0.3, -1.0, 2.0])
    jacobian, log_determinant = jax.jit(jax.jacfwd(region.constrain, has_aux=True))(free)
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(jacobian)[1], rtol=1e-4)
    np.testing.assert_allclose(
        jax.jit(lambda u: region.unconstrain(region.constrain(u)[0]))(free), free, rtol=1e-4
    )


def test_data_without_a_plate_is_simulated_value_by_value():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(), sample_shape=(2,)).sum()
        numpyro.sample("y", dist.Normal(mean), obs=y)
        numpyro.sample("z", dist.Normal(mean), obs=y, sample_shape=(5,))

    problem = jaxsbi.from_numpyro(model, np.zeros(5))
    assert problem.prior["mean"].shape() == (2,)
    data = jaxsbi.simulate(KEY, problem.prior, problem.simulator, 2000)
    for values in data.x.values():
        np.testing.assert_allclose(np.cov(values.T), 2 + np.eye(5), atol=0.3)
    with record_compilations() as compilations:
        jaxsbi.simulate(KEY, problem.prior, problem.simulator, 2000)
    assert not compilations


def test_nuisance_scan_and_deterministic_sites():
    def model():
        drift = numpyro.sample("drift", dist.Normal())
        sign = 2 * numpyro.sample("flip", dist.Bernoulli(0.5)) - 1

        def step(last, _):
            return (numpyro.sample("path", dist.Normal(last + sign * drift, 0.01)),) * 2

        numpyro.deterministic("end", scan(step, 0.0, None, length=3)[0])

    problem = jaxsbi.from_numpyro(model, observed={"end": 3.0}, nuisance=["flip", "path"])
    ends = jax.jit(jax.vmap(problem.simulator, (0, None)))(jax.random.split(KEY, 200), {"drift": 1.0})["end"]
    np.testing.assert_allclose(np.abs(ends), 3, atol=0.1)
    assert 0.35 < np.mean(ends > 0) < 0.65
    with pytest.raises(ValueError, match=r"no exact likelihood.*'flip'"):
        problem.log_likelihood({"drift": 1.0}, problem.observed)


def sample_in_subsampled_plate(a):
    with numpyro.plate("odd", 10, subsample_size=2):
        numpyro.sample("b", dist.Normal())


UNSUPPORTED = {
    "discrete": lambda a: numpyro.sample("odd", dist.Poisson(1.0)),
    "factor": lambda a: numpyro.factor("odd", a),
    "Delta of other": lambda a: numpyro.sample("odd", dist.Delta(2 * a)),
    "no prior": lambda a: numpyro.param("odd", 1.0),
    "cannot be sampled": lambda a: numpyro.sample("odd", dist.ImproperUniform(dist.constraints.real, (), ())),
    "masked": lambda a: numpyro.sample("odd", dist.Normal(a).mask(False), obs=1.0),
    "subsampled": sample_in_subsampled_plate,
    "depends on data": lambda a: numpyro.sample(
        "odd", dist.Normal(numpyro.sample("b", dist.Normal(a), obs=1.0))
    ),
    "depends on a parameter": lambda a: numpyro.sample("odd", dist.Normal(), obs=1.0 - a),
    "inside scan": lambda a: scan(
        lambda c, y: (c, numpyro.sample("odd", dist.Normal(a), obs=y)), 0, jnp.ones(2)
    ),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_an_unsupported_site_is_named(reason):
    def model():
        a = numpyro.sample("a", dist.Normal())
        UNSUPPORTED[reason](a)
        numpyro.sample("y", dist.Normal(a), obs=0.0)

    with pytest.raises(ValueError, match=f"'odd'.*{reason}"):
        jaxsbi.from_numpyro(model)


def test_a_model_without_data_is_refused():
    with pytest.raises(ValueError, match="no data"):
        jaxsbi.from_numpyro(nested_model)
    assert jaxsbi.from_numpyro(nested_model, observed=["y"]).observed == {}


FLAGS = np.array([False, True])


def make_censored(mean):
    return dist.RightCensoredDistribution(dist.Normal(mean), True)


def make_mixture(component):
    return dist.MixtureGeneral(
        dist.Categorical(np.full(2, 0.5)), [dist.Normal(), component], support=dist.constraints.real
    )


INCONSISTENT = {
    "left": ("LeftCensoredDistribution", lambda a: dist.LeftCensoredDistribution(dist.Normal(a), FLAGS)),
    "right": ("RightCensoredDistribution.*deterministic.*`observed`", make_censored),
    "interval": (
        "IntervalCensoredDistribution",
        lambda a: dist.IntervalCensoredDistribution(dist.Normal(a), False, False),
    ),
    "expanded": ("RightCensored", lambda a: make_censored(a).expand([2]).to_event(1)),
    "transformed": (
        "RightCensored",
        lambda a: dist.TransformedDistribution(make_censored(a), dist.transforms.ExpTransform()),
    ),
    "mixture": ("RightCensored", lambda a: make_mixture(make_censored(a))),
    "masked component": ("masked", lambda a: make_mixture(dist.Normal(a).mask(False))),
    "delta": ("Delta.*log_density", lambda a: dist.Delta(1.0, log_density=-(a**2))),
    "delta, mostly zero": ("Delta", lambda a: dist.Delta(1.0, log_density=jnp.where(a > 9, -1.0, 0.0))),
}


@pytest.mark.parametrize("name", INCONSISTENT)
def test_a_site_whose_sampler_ignores_part_of_its_density_is_refused(name):
    message, make_distribution = INCONSISTENT[name]

    def model():
        numpyro.sample("odd", make_distribution(numpyro.sample("a", dist.Normal())), obs=np.ones(2))

    with pytest.raises(ValueError, match=f"'odd'.*{message}"):
        jaxsbi.from_numpyro(model)


def test_explicit_censoring_and_a_plain_delta_are_simulated():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        copy = numpyro.sample("copy", dist.Delta(jnp.full(2, mean)))
        numpyro.deterministic("time", jnp.minimum(numpyro.sample("raw", dist.Normal(copy)), 1.0))

    problem = jaxsbi.from_numpyro(model, observed={"time": [0.5, 1.0]}, nuisance=["copy", "raw"])
    times = jax.jit(jax.vmap(problem.simulator, (0, None)))(jax.random.split(KEY, 1000), {"mean": 0.0})[
        "time"
    ]
    assert np.mean(times == 1) == pytest.approx(stats.norm.sf(1), abs=0.03)
