"""One call of each public function, on a problem that no default was tuned on."""

import dataclasses
import functools
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxsbi
from jaxsbi import boundary, diagnostics, latent, plots, proposals


@dataclasses.dataclass(frozen=True)
class Size:
    parameters: int
    columns: int
    simulations: int
    draws: int
    cases: int
    side: int


SIZES = {"small": Size(3, 5, 1000, 1000, 100, 16), "large": Size(10, 24, 8000, 20_000, 1000, 48)}


@dataclasses.dataclass(frozen=True)
class Case:
    """``call(*arguments)``. Under ``jit`` the arguments are traced."""

    name: str
    call: Callable
    arguments: tuple
    traceable: bool = True


class Problem:
    """Noisy sensors that saturate. What the cases take is made here, apart from the calls that are timed."""

    def __init__(self, size: Size) -> None:
        self.size, self.key, self.rng = size, jax.random.key(0), np.random.default_rng(0)
        self.mixing = self.normal(size.columns, size.parameters) / size.parameters**0.5
        self.low, self.high = -np.ones(size.parameters, np.float32), np.ones(size.parameters, np.float32)
        self.prior, self.proposal = (
            dist.Uniform(self.low, self.high),
            jaxsbi.TailedUniform(self.low, self.high),
        )
        self.data, self.held_out = self.pairs(size.simulations), self.pairs(size.cases)
        self.x = self.held_out.x[0]

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def pairs(self, n: int) -> jaxsbi.Simulations:
        theta = self.rng.uniform(-1, 1, (n, self.size.parameters)).astype(np.float32)
        x = np.tanh(2 * theta @ self.mixing.T) + 0.2 * self.normal(n, self.size.columns)
        return jaxsbi.Simulations(theta, x, self.prior)

    def signal(self, theta: jax.Array) -> jax.Array:
        return jnp.tanh(2 * self.mixing @ theta)

    def simulator(self, key: jax.Array, theta: jax.Array) -> jax.Array:
        return self.signal(theta) + 0.2 * jax.random.normal(key, (self.size.columns,))

    def log_likelihood(self, theta: jax.Array, x: jax.Array) -> jax.Array:
        return -jnp.sum((x - self.signal(theta)) ** 2) / 0.08

    def model(self, x: Any = None) -> None:
        numpyro.sample("x", dist.Normal(self.signal(numpyro.sample("theta", self.prior)), 0.2), obs=x)


def _chain(model: Callable) -> Callable:
    def run(key: jax.Array) -> Any:
        sampler = MCMC(NUTS(model), num_warmup=200, num_samples=500, progress_bar=False)
        sampler.run(key)
        return sampler.get_samples()

    return run


def _drawn(plot: Callable) -> Callable:
    return lambda *arguments: plot(*arguments).savefig(io.BytesIO(), format="png")


def simulation(p: Problem, results: dict[str, Any]) -> Iterator[Case]:
    key, n, theta = p.key, p.size.simulations, p.data.theta
    yield Case("TailedUniform.sample", lambda key, law: law.sample(key, (n,)), (key, p.proposal))
    for method, values in (("log_prob", theta), ("cdf", theta), ("icdf", (theta + 1) / 2)):
        yield Case(f"TailedUniform.{method}", getattr(jaxsbi.TailedUniform, method), (p.proposal, values))
    yield Case("defensive", jaxsbi.defensive, (p.proposal, p.prior))
    yield Case("latin_hypercube", functools.partial(jaxsbi.latin_hypercube, n=n), (key, p.proposal))
    for function in (proposals.tail_share, proposals.widest_fraction):
        yield Case(f"proposals.{function.__name__}", function, (p.size.parameters,), False)
    yield Case("simulate", lambda key, law: jaxsbi.simulate(key, law, p.simulator, n), (key, p.proposal))
    outside = functools.partial(jaxsbi.simulate_external, progress=False)
    yield Case(
        "simulate_external", outside, (key, p.prior, lambda rng, theta: theta + rng.normal(), n), False
    )
    yield Case("join", jaxsbi.join, (p.data, p.held_out), False)
    yield Case("from_numpyro", functools.partial(jaxsbi.from_numpyro, p.model, x=p.x), (), False)
    yield Case("boundary.shells", functools.partial(boundary.shells, radii=[0.5, 0.9]), (key, p.low, p.high))
    yield Case("boundary.sweep", boundary.sweep, (p.low, p.high, p.high))
    yield Case("boundary.grid", functools.partial(boundary.grid, n=3), (p.low, p.high))


def inference(p: Problem, results: dict[str, Any]) -> Iterator[Case]:
    key, x, n, cases = p.key, p.x, p.size.draws, p.held_out
    Posterior, Likelihood = jaxsbi.Posterior, jaxsbi.Likelihood
    quiet = {"progress": False, "steps": 632}  # the default for the small size
    yield Case("fit, low effort", functools.partial(jaxsbi.fit, effort="low", **quiet), (key, p.data))
    posterior, info = results["fit, low effort"]
    yield Case("posterior.sample", functools.partial(Posterior.sample, n=n), (posterior, key, x))
    yield Case(
        "posterior.sample, a batch", functools.partial(Posterior.sample, n=100), (posterior, key, cases.x)
    )
    draws = results["posterior.sample"]
    yield Case("posterior.log_prob", Posterior.log_prob, (posterior, draws, x))
    yield Case("posterior.log_prob, a batch", Posterior.log_prob, (posterior, cases.theta, cases.x))
    yield Case("posterior.check", Posterior.check, (posterior, key, x))
    yield Case("posterior.distribution", lambda q, *a: q.distribution(x).log_prob(*a), (posterior, draws))
    yield Case("NumPyro's NUTS on the exact model", _chain(lambda: p.model(x)), (key,))
    yield Case("posterior.sites, in NUTS", _chain(lambda: posterior.sites("theta", x)), (key,))
    yield Case("posterior.with_prior", Posterior.with_prior, (posterior, dist.Uniform(p.low, p.high / 2)))
    yield Case("predict", lambda key, q, x: jaxsbi.predict(key, q, p.simulator, x, n), (key, posterior, x))
    refine = functools.partial(jaxsbi.refine, n=n // 10, likelihood=p.log_likelihood)
    yield Case("refine", refine, (key, posterior, x))
    yield Case("truncate", jaxsbi.truncate, (key, posterior, x), False)
    yield Case("validate", lambda: jaxsbi.validate(key, posterior, cases, observed=x).ok, (), False)
    with tempfile.TemporaryDirectory() as folder:
        yield Case("save", jaxsbi.save, (Path(folder) / "file", posterior), False)
        yield Case("load", jaxsbi.load, (Path(folder) / "file",), False)
    yield Case("to_arviz", lambda: jaxsbi.to_arviz(draws) and None, (), False)
    yield Case("plots.losses", _drawn(plots.losses), (info,), False)
    nuts = functools.partial(
        jaxsbi.nuts, log_density=functools.partial(p.log_likelihood, x=x), support=p.prior
    )
    yield Case("nuts", lambda key, start: nuts(key, position=start), (key, cases.theta[0]))
    yield Case("fit_likelihood", functools.partial(jaxsbi.fit_likelihood, **quiet), (key, p.data))
    likelihood, theta = results["fit_likelihood"][0], cases.theta[0]
    yield Case("likelihood.log_prob", Likelihood.log_prob, (likelihood, cases.x, cases.theta))
    yield Case("likelihood.sample", functools.partial(Likelihood.sample, n=n), (likelihood, key, theta))
    tempering = functools.partial(Likelihood.sample_posterior, n=n, prior=p.prior)
    yield Case("likelihood.sample_posterior", tempering, (likelihood, key, x))
    model = _chain(lambda: likelihood.sites("x", numpyro.sample("theta", p.prior), obs=x))
    yield Case("likelihood.sites, in NUTS", model, (key,))


def checks(p: Problem, results: dict[str, Any]) -> Iterator[Case]:
    key, size, d = p.key, p.size, diagnostics
    truth, x = p.held_out.theta, p.held_out.x
    draws = truth[:, None] + p.normal(size.cases, 100, size.parameters)
    a, b = p.normal(2, size.draws // 4, size.parameters)
    pictures = p.normal(size.cases // 4, 9, size.side, size.side)
    given = {
        (d.c2st, d.logistic_error_rate): (key, a, b),
        (d.sbc, d.tarp, d.coverage, d.calibration_error): (key, draws, truth),
        (d.expected_coverage,): (key, draws[..., 0], truth[:, 0]),
        (d.references_from,): (x, truth),
        (d.local_c2st,): (key, draws, truth, x, p.x, draws[0]),
        (d.joint_c2st,): (key, truth, draws[:, 0], x),
        (d.typicality,): (key, p.data.x, p.x),
        (d.degeneracies,): (a,),
        (d.crps, d.nrmse, d.ssim): (pictures[:, 1:], pictures[:, 0]),
        (d.band_power,): (pictures[:, 0],),
    }
    for functions, arguments in given.items():
        for function in functions:
            yield Case(f"diagnostics.{function.__name__}", function, arguments)
    ranks = results["diagnostics.sbc"]
    shown = {
        plots.corner: (a,),
        plots.ecdf: (ranks,),
        plots.coverage: (results["diagnostics.tarp"],),
        plots.recovery: (draws, truth),
        plots.images: (pictures[:4],),
        plots.boundary_map: (boundary.grid(p.low[:2], p.high[:2], size.side), pictures[0, 0]),
    }
    for plot, arguments in shown.items():
        yield Case(f"plots.{plot.__name__}", _drawn(plot), arguments, False)
    fields = pictures.reshape(-1, size.side, size.side).cumsum(1).cumsum(2)
    yield Case("latent.intrinsic_dimension", latent.intrinsic_dimension, (fields,), False)
    yield Case("latent.fit_code", functools.partial(latent.fit_code, code=latent.PCA(16)), (key, fields))


def whole_jobs(p: Problem, results: dict[str, Any]) -> Iterator[Case]:
    """Cut short, since `sbibm` times whole fits."""
    key, short = p.key, {"progress": False, "steps": 200}
    yield Case("fit, 200 steps", functools.partial(jaxsbi.fit, **short), (key, p.data))
    emulator = functools.partial(jaxsbi.fit_emulator, **short)
    yield Case("fit_emulator, 200 steps", emulator, (key, p.data), False)
    rounds = functools.partial(jaxsbi.fit_rounds, rounds=2, **short)
    yield Case("fit_rounds, 200 steps", rounds, (key, p.prior, p.simulator, p.x, p.size.simulations), False)


def edges(p: Problem, results: dict[str, Any]) -> Iterator[Case]:
    """The prior's edges, and where runs fail."""
    key, d, short = p.key, p.size.parameters, {"progress": False, "steps": 200}
    yield Case("proposals.edge_share", proposals.edge_share, (d, 0.1), False)
    yield Case("proposals.crossover_dimension", proposals.crossover_dimension, (), False)

    def reference(key: jax.Array, x: jax.Array, n: int) -> jax.Array:
        return p.prior.sample(key, (n,))  # wrong, but it adds no time of its own

    def evaluate(key: jax.Array, posterior: Any, points: Any) -> Any:
        return boundary.evaluate(key, posterior, p.simulator, reference, points, p.size.draws // 10)

    posterior = jaxsbi.fit(key, p.data, effort="low", **short)[0]
    yield Case("boundary.evaluate, 4 points", evaluate, (key, posterior, p.held_out.theta[:4]))
    failing = jaxsbi.Simulations(p.data.theta, np.where(p.data.theta[:, :1] > 0.8, np.nan, p.data.x), p.prior)
    likelihood = jaxsbi.fit_likelihood(key, failing, **short)[0]
    yield Case("likelihood.failure_rate", jaxsbi.Likelihood.failure_rate, (likelihood, p.held_out.theta))


def latents(p: Problem, results: dict[str, Any]) -> Iterator[Case]:
    """θ is a long vector: the parameters, spread over side² values with a little noise."""
    key, n, Posterior = p.key, p.size.draws // 10, jaxsbi.Posterior
    loadings = p.normal(p.size.parameters, p.size.side**2)
    data, cases = (
        jaxsbi.Simulations(pairs.theta @ loadings + 0.1 * p.normal(len(pairs), p.size.side**2), pairs.x)
        for pairs in (p.data, p.held_out)
    )
    estimator = jaxsbi.Latent(jaxsbi.FlowMatching(), code=latent.PCA(p.size.parameters))
    fit = functools.partial(jaxsbi.fit, estimator=estimator, progress=False, steps=200)
    yield Case("fit, latent, 200 steps", fit, (key, data), False)
    posterior = results["fit, latent, 200 steps"][0]
    yield Case("posterior.sample, latent", functools.partial(Posterior.sample, n=n), (posterior, key, p.x))
    yield Case(
        "posterior.sample_codes", functools.partial(Posterior.sample_codes, n=n), (posterior, key, p.x)
    )
    yield Case("posterior.with_steps", functools.partial(Posterior.with_steps, steps=4), (posterior,))
    yield Case("posterior.solver_error", Posterior.solver_error, (posterior, key, p.x))
    code = posterior.code
    yield Case("latent.reconstruction_test", latent.reconstruction_test, (key, code, cases))
    codes, code_draws = code.encode(cases.theta, key), posterior.sample_codes(key, cases.x, 1)[:, 0]
    terms = key, cases, codes, code.decode(codes), code_draws
    yield Case("latent.error_terms", latent.error_terms, terms, False)


GROUPS = {group.__name__: group for group in (simulation, checks, inference, whole_jobs, edges, latents)}
