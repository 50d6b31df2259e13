import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY

from jaxsbi import defensive


def test_mixture_selects_one_component_per_vector():
    mixture = defensive(dist.Uniform(np.zeros(2), 1.0), dist.Normal(np.full(2, 10.0), 1.0), weight=0.25)
    is_from_prior = np.asarray(mixture.sample(KEY, (8000,))) > 2
    assert np.array_equal(is_from_prior[:, 0], is_from_prior[:, 1])
    assert is_from_prior.mean() == pytest.approx(0.25, abs=0.02)
    expected = [np.log(0.75), np.log(0.25 / (2 * np.pi))]
    np.testing.assert_allclose(mixture.log_prob([[0.5, 0.5], [10, 10]]), expected, rtol=1e-5)


def test_invalid_mixtures_raise():
    with pytest.raises(ValueError, match="between 0 and 1"):
        defensive(dist.Normal(), dist.Normal(), 1.0)
    with pytest.raises(ValueError, match="same parameters"):
        defensive(dist.Normal(np.zeros(2)), dist.Normal(np.zeros(3)))
    with pytest.raises(TypeError, match="must be a"):
        defensive("normal", dist.Normal())
