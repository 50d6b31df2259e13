import numpy as np
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st

from jaxsbi import boundary

LOW, HIGH = np.array([1.0, 10.0]), np.array([3.0, 11.0])


def normalize_points(points):
    """Map the box from LOW to HIGH onto [-1, 1]²."""
    return (np.asarray(points) - (LOW + HIGH) / 2) / (HIGH - LOW) * 2


def test_grid_includes_its_edges():
    points = np.asarray(boundary.grid(LOW, HIGH, 3))
    np.testing.assert_allclose(points[[0, 1, 2], [0, 2, 2]], [LOW, [2, 11], HIGH])


@pytest.mark.parametrize(("norm", "order"), [("max", np.inf), ("euclidean", 2)])
def test_shells_lie_at_their_radii(norm, order):
    points = normalize_points(boundary.shells(KEY, LOW, HIGH, [0.5, 1.2], 2000, norm=norm))
    np.testing.assert_allclose(
        np.linalg.norm(points, order, axis=-1), np.tile([[0.5], [1.2]], 2000), atol=1e-5
    )
    np.testing.assert_allclose(points.mean(1), 0, atol=0.06)


@given(st.floats(0, 6.28), st.booleans())
def test_sweep_keeps_its_direction_and_radii(angle, log):
    direction, transform = np.array([np.cos(angle), np.sin(angle)]), np.log if log else np.asarray
    points = np.asarray(boundary.sweep(LOW, HIGH, direction, [-1, 0.5], log=log))
    np.testing.assert_allclose(np.linalg.norm(normalize_points(points), axis=1), [1, 0.5], atol=1e-4)
    step = transform(points[1]) - transform(points[0])
    np.testing.assert_allclose(step / np.linalg.norm(step), direction, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: boundary.grid(HIGH, LOW), "low < high"),
        (lambda: boundary.grid(np.zeros(12), 1), "Use shells"),
        (lambda: boundary.shells(KEY, LOW, HIGH, norm="taxi"), "norm must be"),
        (lambda: boundary.sweep(LOW, HIGH, [0, 0]), "not all zero"),
        (lambda: boundary.sweep(-HIGH, -LOW, [1, 0], log=True), "positive centre"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
