"""Benchmark problems. Each function returns a `Task`, or a `Study` if θ is large."""

from jaxsbi.tasks import syren
from jaxsbi.tasks.covariance import correlated_gaussian
from jaxsbi.tasks.fields import lognormal_field, random_field, ring_field
from jaxsbi.tasks.gaussian import gaussian_linear, gaussian_linear_normal, gaussian_linear_uniform
from jaxsbi.tasks.images import fashion_mnist, map_to_satellite
from jaxsbi.tasks.references import nuts_reference
from jaxsbi.tasks.sbibm import bernoulli_glm, gaussian_mixture, lotka_volterra, sir, slcp, two_moons
from jaxsbi.tasks.spectrum import cosmology
from jaxsbi.tasks.structured import autoregression, normal_trials
from jaxsbi.tasks.task import Study, Task

__all__ = [
    "Study",
    "Task",
    "autoregression",
    "bernoulli_glm",
    "correlated_gaussian",
    "cosmology",
    "fashion_mnist",
    "gaussian_linear",
    "gaussian_linear_normal",
    "gaussian_linear_uniform",
    "gaussian_mixture",
    "lognormal_field",
    "lotka_volterra",
    "map_to_satellite",
    "normal_trials",
    "nuts_reference",
    "random_field",
    "ring_field",
    "sir",
    "slcp",
    "syren",
    "two_moons",
]
