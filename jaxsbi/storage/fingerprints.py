"""Recognising a distribution that is code, and so cannot be saved, by its density at a few of its draws."""

from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from jaxsbi.proposals.laws import Law, as_law, shapes_of

_DRAWS = 16


def is_law(value: Any) -> bool:
    return isinstance(value, Law | dist.Distribution)


def fingerprint(law: Any) -> tuple[Any, Any]:
    law = as_law(law, "law")
    points = jax.device_get(law.sample(jax.random.key(0), (_DRAWS,)))
    return points, np.asarray(law.log_prob(points))


def matches(law: Any, points: Any, log_densities: np.ndarray) -> bool:
    law = as_law(law, "own")
    return shapes_of(law) == jax.tree.map(lambda leaf: leaf.shape[1:], points) and np.allclose(
        law.log_prob(points), log_densities, rtol=1e-4, atol=1e-3
    )
