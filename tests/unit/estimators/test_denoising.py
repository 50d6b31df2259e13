"""The solver and the precision of flow matching and diffusion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import jaxsbi
from jaxsbi.estimators import Box, Grid, Scene

FAMILIES = [jaxsbi.FlowMatching, jaxsbi.Diffusion]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_solver_is_second_order_on_a_known_flow(family):
    """For u ~ N(0, c²) the exact slope is linear in w, and the flow multiplies the noise by c."""

    class Known(family):
        def _slope(self, w, noise, frame, support, exact=False):
            cos, sin = (f(jnp.arctan(noise)) for f in (jnp.cos, jnp.sin))
            return w * cos * sin * (1 - 0.25) / (0.25 * cos**2 + sin**2)

    support = Box(jnp.full(1, -1e5), jnp.full(1, 1e5), None)
    frame = jaxsbi.estimators.backbones.Frame(*jnp.zeros(4), None)
    first = np.cos(np.arctan(family().solver_noise(1)[0]))
    exact = 0.5 / np.sqrt(1 - 0.75 * first**2) * jax.random.normal(KEY, (1, 1))
    errors = [
        abs(Known(steps=n).bind({}).sample(KEY, frame, support, 1) / exact - 1).item() for n in (16, 32, 64)
    ]
    assert errors[0] < 0.05
    assert errors[0] > 3 * errors[1] > 9 * errors[2]


def test_mixed_precision_is_for_samples_and_never_for_densities(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    grid = jax.eval_shape(Grid.of, np.zeros((4, 8, 9, 2), np.float32))
    estimator, scene = jaxsbi.FlowMatching(width=4), Scene(jnp.ones(3), guess=jnp.zeros(144))

    def program(call):
        def run(grid):
            def method(model):
                frame = model.condition_on(scene, grid)
                model.loss(KEY, jnp.zeros(144), frame, grid) if model.is_initializing() else None
                return None if model.is_initializing() else call(model, frame, grid)

            return estimator.apply(estimator.init(KEY, method=method), method=method)

        return jax.export.export(jax.jit(run), platforms=["cuda", "tpu"])(grid).mlir_module()

    drawing = program(lambda model, frame, grid: model.sample(KEY, frame, grid, 2))
    assert any("convolution" in line and "bf16" in line for line in drawing.splitlines())
    assert "bf16" not in program(lambda model, frame, grid: model.log_prob(jnp.zeros(144), frame, grid))
