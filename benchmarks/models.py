"""NumPyro models in, a learnt likelihood in a hierarchy, and refinement, each against an exact answer."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy import special, stats

import jaxsbi
from benchmarks.records import hardware, remembered, table
from jaxsbi.arrays import as_columns

DRAWS = 5000
TRIALS = (4, 8, 15, 25, 38, 60)
OBSERVATIONS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--simulations", type=int, default=100_000, help="of each NumPyro model")


def eight_schools(errors: Any, effects: Any = None) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(errors)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("effects", dist.Normal(theta, errors), obs=effects)


def regression(design: Any, y: Any = None) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0, 2))
    slopes = numpyro.sample("slopes", dist.Normal(0, 1).expand([design.shape[1]]))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    numpyro.sample("y", dist.Normal(intercept + design @ slopes, sigma), obs=y)


def _arguments(model: Any) -> tuple[Any, ...]:
    if model is eight_schools:  # Rubin 1981
        return np.array([15.0, 10, 16, 11, 9, 11, 10, 18]), np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    rng = np.random.default_rng(1)
    design = rng.normal(size=(50, 3))
    return design, -0.8 + design @ [0.4, 1.2, -0.6] + 0.5 * rng.normal(size=50)


def _nuts(key: jax.Array, model: Any, *arguments: Any) -> dict[str, jax.Array]:
    kernel = NUTS(model, target_accept_prob=0.95)
    chain = MCMC(kernel, num_warmup=1000, num_samples=2 * DRAWS, thinning=2, progress_bar=False)
    chain.run(key, *arguments)
    return chain.get_samples()


def _compare(key: jax.Array, exact: Any, draws: Any) -> dict[str, Any]:
    exact, draws = np.asarray(as_columns(exact)), np.asarray(as_columns(draws))
    return {
        "c2st": jaxsbi.diagnostics.c2st(key, exact, draws),
        "shift": np.abs((draws.mean(0) - exact.mean(0)) / exact.std(0)).max(),
        "width": np.abs(draws.std(0) / exact.std(0) - 1).max(),
        "hardware": hardware(),
    }


def unchanged(model: Any, simulations: int) -> dict[str, Any]:
    keys, arguments = jax.random.split(jax.random.key(0), 5), _arguments(model)
    problem = jaxsbi.from_numpyro(model, *arguments)
    data = jaxsbi.simulate(keys[0], problem.prior, problem.simulator, simulations)
    draws = jaxsbi.fit(keys[1], data, progress=False)[0].sample(keys[2], problem.observed, DRAWS)
    # NUTS needs the funnel taken out of the model. jaxsbi gets it as written.
    exact = _nuts(keys[3], numpyro.handlers.reparam(model, {"theta": LocScaleReparam(0)}), *arguments)
    return _compare(keys[4], {name: exact[name] for name in draws}, draws)


def _trial(theta: jax.Array, count: Any) -> tuple[dist.Distribution, dist.Distribution]:
    """A count, and a waiting time that shortens with it."""
    return dist.Poisson(jnp.exp(theta[..., 0])), dist.Gamma(3.0, (1 + count / 4) * jnp.exp(-theta[..., 1]))


def _run_trial(key: jax.Array, theta: jax.Array) -> jax.Array:
    count_key, wait_key = jax.random.split(key)
    count = _trial(theta, 0.0)[0].sample(count_key)
    return jnp.stack([count, _trial(theta, count)[1].sample(wait_key)], -1)


def hierarchy() -> dict[str, Any]:
    keys, subject = jax.random.split(jax.random.key(0), 6), np.repeat(np.arange(len(TRIALS)), TRIALS)
    data = jaxsbi.simulate(keys[0], dist.Uniform(np.full(2, -2.0), 3.0), _run_trial, 50_000)
    likelihood, _ = jaxsbi.fit_likelihood(keys[1], data, progress=False)
    x = _run_trial(keys[2], (0.5 + 0.4 * jax.random.normal(keys[3], (len(TRIALS), 2)))[subject])

    def model(learnt: bool) -> None:
        mean = numpyro.sample("mean", dist.Normal(jnp.full(2, 0.5), 0.5))
        spread = numpyro.sample("spread", dist.HalfNormal(jnp.full(2, 0.5)))
        offsets = numpyro.sample("offsets", dist.Normal().expand([len(TRIALS), 2]))
        theta = numpyro.deterministic("theta", mean + spread * offsets)[subject]
        if learnt:
            numpyro.sample("x", likelihood.distribution(theta), obs=x)
        else:
            counts, waits = _trial(theta, x[:, 0])
            numpyro.factor("x", counts.log_prob(x[:, 0]) + waits.log_prob(x[:, 1]))

    return _compare(keys[5], *(_nuts(keys[4], model, learnt) for learnt in (False, True)))


def _log_evidence(task: Any, x: jax.Array, exact: np.ndarray) -> float:
    """By importance sampling from a Student t about the NUTS draws. No fitted model has a part in it."""
    student = stats.multivariate_t(exact.mean(0), np.cov(exact.T), df=5, seed=0)
    theta = student.rvs(400_000)
    theta = theta[((task.box[0] < theta) & (theta < task.box[1])).all(1)]
    log_joint = np.asarray(
        task.prior.log_prob(theta).sum(1) + task.log_likelihood(jnp.asarray(theta), x), float
    )
    return special.logsumexp(log_joint - student.logpdf(theta)) - np.log(400_000)


def refinement() -> dict[str, Any]:
    task, keys = jaxsbi.tasks.cosmology(), jax.random.split(jax.random.key(0), 6)
    data = jaxsbi.simulate(keys[0], task.proposal, task.simulator, 3000)
    posterior, _ = jaxsbi.fit(keys[1], data, prior=task.prior, progress=False)
    rows = []
    for x in jaxsbi.simulate(keys[2], task.prior, task.simulator, OBSERVATIONS).x:
        exact = np.asarray(task.reference(keys[3], x, DRAWS), float)
        refined, info = jaxsbi.refine(keys[4], posterior, x, DRAWS, likelihood=task.log_likelihood)
        scores = [
            jaxsbi.diagnostics.c2st(keys[5], exact, draws)
            for draws in (posterior.sample(keys[4], x, DRAWS), refined)
        ]
        rows.append(
            [
                *scores,
                abs(info.log_evidence - _log_evidence(task, x, exact)),
                info.pareto_k,
                info.ess / len(info.log_weights),
            ]
        )
    return {"rows": rows, "hardware": hardware()}


def run(options: argparse.Namespace, folder: Path) -> str:
    jobs = {
        f"{model.__name__}, {options.simulations:,} simulations": functools.partial(
            unchanged, model, options.simulations
        )
        for model in (eight_schools, regression)
    } | {f"hierarchy, {sum(TRIALS)} trials": hierarchy}
    found = {
        name: remembered(folder / f"{name.replace(',', '').replace(' ', '-')}.json", job)
        for name, job in jobs.items()
    }
    refined = remembered(folder / "refinement.json", refinement)
    machines, rows = {each["hardware"] for each in (*found.values(), refined)}, np.array(refined["rows"])
    return "\n\n".join(
        [
            f"Hardware: {'; '.join(sorted(machines))}.",
            "Against NumPyro's NUTS with the exact likelihood:",
            table(
                ["", "C2ST", "largest shift of a mean", "largest error of an sd"],
                [
                    [name, f"{f['c2st']:.3f}", f"{f['shift']:.2f} sd", f"{f['width']:.0%}"]
                    for name, f in found.items()
                ],
            ),
            "Cosmology from 3,000 simulations, refined by its exact likelihood, "
            f"at {OBSERVATIONS} observations:",
            table(
                ["", "C2ST before", "C2ST after", "error of the log evidence", "Pareto k", "effective share"],
                [
                    [name, *(f"{value:.3f}" for value in summary(rows, 0))]
                    for name, summary in {"mean": np.mean, "largest": np.max}.items()
                ],
            ),
        ]
    )
