"""Table 1 of the latent-inference paper, at matched time and size, with its ablations."""

import argparse
import dataclasses
import functools
import resource
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsbi
from benchmarks import latent_report, matching
from benchmarks.records import hardware, remembered
from jaxsbi import diagnostics, tasks
from jaxsbi.latent import PCA, InfoVAE, LowPass, fit_code
from jaxsbi.latent.autoencoder import Autoencoder
from jaxsbi.tasks.covariance import VARIANCES


@dataclasses.dataclass(frozen=True)
class Preset:
    seconds: float  # of training, for each row
    pairs: dict[str, int]  # by case; fields have 5,000
    shrink: int  # of the satellite crops
    judged: int  # test cases in a C2ST
    scored: int  # and in the other scores
    draws: int  # at each of those
    seeds: int


PRESETS = {
    "cpu": Preset(60, {"covariance": 20_000, "fashion": 10_000, "satellite": 2000}, 4, 2000, 100, 16, 1),
    "full": Preset(600, {"covariance": 100_000, "fashion": 60_000, "satellite": 4000}, 1, 5000, 500, 100, 3),
}
FAMILIES = {"FM": jaxsbi.FlowMatching, "DM": jaxsbi.Diffusion, "NF": jaxsbi.CouplingFlow}
# A row is CASE-FAMILY-SPACE, and then any code that is not the default. "plain" is target space with no
# learnt Gaussian, as in the paper.
ROWS = [
    *(f"covariance-{family}-{space}" for family in FAMILIES for space in ("latent", "target")),
    *(
        f"{case}-{row}"
        for case in ("fields", "fashion")
        for row in ("FM-latent", "FM-target", "FM-plain", "DM-latent", "DM-target")
    ),
    "ring-FM-latent",
    "lognormal-FM-latent",
    "satellite-DM-latent",
    "satellite-DM-target",
    "fashion-FM-latent-4x4x4",
    "fashion-FM-latent-8x8x4",
    "fashion-FM-joint",
]
CODES = {"": None, "4x4x4": (4, 4, 4), "8x8x4": (8, 8, 4)}
STEPS = (1, 2, 4, 8)
_TOLERANCE, _SATURATED = 0.02, 0.95


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--rows", nargs="+", default=["*"], help="patterns, such as 'fields-*'")
    parser.add_argument("--fashion", type=Path, help="folder of Fashion-MNIST; by default it is downloaded")
    parser.add_argument(
        "--satellite", type=Path, help="folder of aligned pairs; without it the case is left out"
    )


class Case:
    """One study's data, and the models trained on it so far."""

    def __init__(self, name: str, options: argparse.Namespace, seed: int, folder: Path) -> None:
        self.name, self.preset, self.folder = name, PRESETS[options.preset], folder
        self.key, self.seconds = (
            jax.random.key(seed),
            self.preset.seconds / (2 if name == "covariance" else 1),
        )
        self.study = {
            "covariance": tasks.correlated_gaussian,
            "fields": tasks.random_field,
            "ring": tasks.ring_field,
            "lognormal": tasks.lognormal_field,
            "fashion": functools.partial(tasks.fashion_mnist, options.fashion),
            "satellite": functools.partial(
                tasks.map_to_satellite, options.satellite, shrink=self.preset.shrink
            ),
        }[name]()
        self.is_real, self.codes = self.study.reference is None, {}

    @functools.cached_property
    def data(self) -> jaxsbi.Simulations:
        return self.study.pairs(jax.random.fold_in(self.key, 1), self.preset.pairs.get(self.name, 5000))

    @functools.cached_property
    def test(self) -> jaxsbi.Simulations:
        return self.study.pairs(
            jax.random.key(1000), self.preset.judged // (2 if self.name == "satellite" else 1), test=True
        )

    def code(self, name: str) -> tuple[Any, float]:
        """Every family shares the code, and each pays for it."""
        if name not in self.codes:
            fit = functools.partial(fit_code, self.key, self.data.theta, progress=False)
            recipe = CODES[name]
            if recipe is None and isinstance((chosen := fit(steps=200, check_every=50)).coder, Autoencoder):
                recipe = chosen.shape
            if isinstance(recipe, tuple):
                self.codes[name] = matching.within(
                    matching.CODE_SHARE * self.seconds, functools.partial(fit, recipe)
                )[:2]
            else:
                recipe = PCA(*chosen.shape) if len(chosen.shape) == 1 else LowPass(*chosen.shape[:2])
                fit(recipe)
                self.codes[name] = matching.timed(functools.partial(fit, recipe))
        return self.codes[name]

    def train(self, family: str, space: str, code_name: str, size: int | None) -> tuple[Any, float, int]:
        code, spent = self.code(code_name) if space == "latent" else (None, 0.0)
        make = functools.partial(FAMILIES[family], **({"gaussian": False} if space == "plain" else {}))
        make = matching.AffineCoupling if (family, space) == ("NF", "target") else make
        if space == "joint":
            estimator = matching.Joint(InfoVAE(CODES["8x8x4"], theta_shape=(32, 32, 1)), make())
        else:
            estimator = make() if code else matching.of_size(size, lambda width: make(width=width), self.data)

        def fit(steps: int, check_every: int) -> Any:
            chosen = jaxsbi.Latent(estimator, code=code, residual_steps=steps // 2) if code else estimator
            return jaxsbi.fit(
                self.key, self.data, estimator=chosen, steps=steps, check_every=check_every, progress=False
            )[0]

        posterior, seconds, steps = matching.within(self.seconds - spent, fit)
        return posterior, seconds + spent, steps

    def seen(self, theta: Any) -> np.ndarray:
        """What is scored: the eight variances, or pictures in 8 bits, or fields as they are."""
        theta = np.asarray(theta)
        if self.name == "covariance":
            return theta[..., VARIANCES]
        return np.round(np.clip(theta, 0, 1) * 255) / 255 if self.is_real else theta

    def draw(self, model: Any, x: Any, n: int) -> np.ndarray:
        """From a posterior, or from the exact one if there is no model."""
        if model is None:
            return self.seen(
                jax.lax.map(
                    lambda row: self.study.reference(*row, n), (jax.random.split(self.key, len(x)), x)
                )
            )
        return self.seen(_sample(model, self.key, x, n))

    def c2st(self, model: Any) -> float:
        draws = self.draw(model, self.test.x, 1)[:, 0]
        return float(diagnostics.joint_c2st(self.key, self.seen(self.test.theta), draws, self.test.x))

    def seconds_per_thousand(self, posterior: Any) -> float:
        n = 128 if self.name == "satellite" else 512
        run = functools.partial(_sample, posterior, self.key, self.test.x[0], n)
        run().block_until_ready()
        return matching.timed(run)[1] * 1000 / n

    def scores(self, model: Any, row: str) -> dict[str, Any]:
        count, n = (500, 100) if self.name == "covariance" else (self.preset.scored, self.preset.draws)
        truth, draws = self.seen(self.test.theta[:count]), self.draw(model, self.test.x[:count], n)
        value_range = 1.0 if self.is_real else float(np.ptp(truth[:32]))
        found = {
            "nrmse": diagnostics.nrmse(draws, truth, value_range),
            "crps": diagnostics.crps(draws, truth),
        }
        for form, ranks in (("ranks", True), ("quantiles", False)):
            found[form] = [
                diagnostics.calibration_error(self.key, draws, truth, ranks=ranks),
                *diagnostics.coverage(self.key, draws, truth, ranks=ranks),
            ]
        if self.name == "covariance":
            exact = self.seen(
                jax.vmap(lambda x: self.study.reference(jax.random.key(1), x, 2000))(self.test.x[:10])
            )
            found["local_c2st"] = diagnostics.c2st(
                self.key, exact, self.draw(model, self.test.x[:10], 2000), folds=2
            ).mean()
        else:
            found["ssim"] = diagnostics.ssim(draws, truth, value_range)
            truth, draws = truth[:8], draws[:8, :1]
        if self.name != "covariance" and not self.is_real:
            x = np.repeat(self.test.x[:500], 4, 0)
            exact = self.draw(None, x, 8)
            found["power"] = diagnostics.band_power(self.draw(model, x, 1)).mean(
                (0, 1)
            ) / diagnostics.band_power(exact).mean((0, 1))
        np.savez(self.folder / f"{row}.npz", truth=truth, draws=draws, x=self.test.x[: len(truth)])
        return found

    def exact(self) -> dict[str, Any]:
        return self.scores(None, f"{self.name}-exact") | {"c2st": self.c2st(None), "hardware": hardware()}

    def measure(self, row: str, size: int | None) -> dict[str, Any]:
        _, family, space, code_name = [*row.split("-"), ""][:4]
        posterior, seconds, steps = self.train(family, space, code_name, size)
        has_rival = (
            not code_name and family != "NF" and space != "joint" and self.name not in ("ring", "lognormal")
        )
        record = {"seconds": seconds, "training_steps": steps, "size": matching.size_of(posterior)}
        record |= {
            "hardware": hardware(),
            "code": posterior.code and [repr(posterior.code), posterior.code.error],
        }
        record |= {"c2st": self.c2st(posterior), "default_seconds": self.seconds_per_thousand(posterior)}
        record |= {"steps": posterior.conditional.model.steps, "fewest_seconds": record["default_seconds"]}
        # A saturated classifier cannot tell whether fewer steps do harm.
        for steps in STEPS if has_rival and record["c2st"] < _SATURATED else ():
            if self.c2st(quicker := posterior.with_steps(steps)) <= max(record["c2st"], 0.5) + _TOLERANCE:
                record |= {"steps": steps, "fewest_seconds": self.seconds_per_thousand(quicker)}
                break
        if space == "latent" and posterior.conditional.model.residuals is not None:
            decoder_only = posterior.conditional.model.replace(residuals=None)
            record["without_residual"] = self.c2st(
                posterior.replace(conditional=posterior.conditional.replace(model=decoder_only))
            )
        if row == "fields-FM-latent":
            self._score_many(posterior)
            record["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        return record | self.scores(posterior, row)

    def _score_many(self, posterior: Any) -> None:
        """Every score on 10,000 fields, for the peak of memory."""
        pair = posterior.sample(self.key, self.test.x[:100], 100), self.test.theta[:100]
        scores = [score(*pair) for score in (diagnostics.nrmse, diagnostics.crps, diagnostics.ssim)]
        jax.block_until_ready(
            [scores, diagnostics.calibration_error(self.key, *pair), diagnostics.band_power(pair[0])]
        )


_sample = jax.jit(jaxsbi.Posterior.sample, static_argnums=3)


def run(options: argparse.Namespace, folder: Path) -> str:
    rows = [row for row in ROWS if any(fnmatch(row, pattern) for pattern in options.rows)]
    rows = [row for row in rows if options.satellite or "satellite" not in row]
    records: dict[str, list[dict[str, Any]]] = {}
    for seed in range(PRESETS[options.preset].seeds):
        place = folder / f"{options.preset}-{seed}"
        for name in dict.fromkeys(row.split("-")[0] for row in rows):
            case = Case(name, options, seed, place)

            def found(row: str, size: int | None = None, case: Case = case) -> dict[str, Any]:
                return remembered(case.folder / f"{row}.json", functools.partial(case.measure, row, size))

            for row in (row for row in rows if row.startswith(name)):
                size = None if "latent" in row else found("-".join([*row.split("-")[:2], "latent"]))["size"]
                records.setdefault(row, []).append(found(row, size))
                jax.clear_caches()  # so many compiled kernels would exhaust the memory maps of a process
            if not case.is_real:
                records.setdefault(f"{name}-exact", []).append(
                    remembered(place / f"{name}-exact.json", case.exact)
                )
    return latent_report.report(records, options.preset, folder)
