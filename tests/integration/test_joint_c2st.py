import numpy as np
from helpers import KEY

from jaxsbi import diagnostics


def test_joint_c2st_detects_a_posterior_that_ignores_x():
    theta, noise, prior_samples = np.random.default_rng(0).normal(size=(3, 2000, 5))
    x = theta + noise
    assert diagnostics.joint_c2st(KEY, theta, x / 2 + prior_samples / 2**0.5, x) < 0.54
    assert diagnostics.joint_c2st(KEY, theta, prior_samples, x) > 0.75
