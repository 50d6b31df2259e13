import jax
from helpers import KEY
from scipy import ndimage

from jaxsbi import diagnostics, tasks


def test_joint_c2st_detects_blurred_fields():
    study = tasks.random_field(8)
    data = study.pairs(KEY, 1000)
    sample_reference = jax.jit(jax.vmap(lambda key, x: study.reference(key, x, 1)[0]))
    exact = sample_reference(jax.random.split(jax.random.key(1), 1000), data.x)
    assert diagnostics.joint_c2st(KEY, data.theta, exact, data.x) < 0.56
    blurred = ndimage.gaussian_filter(exact, (0, 0.7, 0.7), mode="wrap")
    assert diagnostics.joint_c2st(KEY, data.theta, blurred, data.x) > 0.9
