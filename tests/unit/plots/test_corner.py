import io

import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.text import Text

from jaxsbi import plots

RNG = np.random.default_rng(0)
NAMES = [r"$\nonsense{$", "_hidden 100%"]


def render_texts(figure):
    """Rendering fails on a label that is parsed as invalid mathtext."""
    figure.savefig(io.BytesIO(), dpi=20)
    return {text.get_text() for text in figure.findobj(Text)}


def test_a_corner_plot_holds_the_stated_masses_and_keeps_text_as_text():
    samples = RNG.normal(size=(20_000, 2)) * [1e-9, 1] + [0, 1e9]
    figure = plots.corner(
        samples,
        samples[:500],
        labels=NAMES,
        names=NAMES,
        truth=[0, 1e9],
        prior=dist.Uniform(np.array([-3e-9, 0]), 2e9),
    )
    assert {*NAMES, "truth", "outside the prior"} <= render_texts(figure)
    outer, inner = figure.axes[1].collections[1].get_paths()
    for path, mass in ((outer, 0.95), (inner, 0.68)):
        standard = type(path)((path.vertices - [0, 1e9]) / [1e-9, 1], path.codes)
        assert standard.contains_points(RNG.normal(size=(20_000, 2))).mean() == pytest.approx(mass, abs=0.025)
    assert "theta['a']" in render_texts(plots.corner({"a": np.ones(50)}))


def get_contours(figure, set_index=0):
    """Return the paths of the 95% and 68% regions of two parameters."""
    return figure.axes[1].collections[1 + set_index].get_paths()


def assert_masses(contours, samples, tolerance):
    actual = [path.contains_points(samples).mean() for path in contours]
    np.testing.assert_allclose(actual, [0.95, 0.68], atol=tolerance)


def test_resampled_duplicates_give_smooth_contours():
    rng = np.random.default_rng(0)
    contours = get_contours(plots.corner(rng.choice(rng.normal(size=(300, 2)), 5000)))
    assert sum(len(path.to_polygons(closed_only=False)) for path in contours) <= 4
    assert_masses(contours, rng.normal(size=(20_000, 2)), 0.08)


def test_a_thin_ridge_stays_thin():
    samples = np.random.default_rng(0).normal(size=(4000, 2)) @ [[1, 1], [0, 0.1]]
    outer = get_contours(plots.corner(samples))[0].vertices
    assert np.ptp(outer[:, 1] - outer[:, 0]) < 0.8  # exactly 0.49


def test_weights_apply_to_their_own_set():
    rng = np.random.default_rng(0)
    samples, standard = 2 * rng.normal(size=(20_000, 2)), rng.normal(size=(20_000, 2))
    weights = 1e-200 * np.exp((samples**2).sum(1) / 8 - ((samples - 1) ** 2).sum(1) / 2)
    figure = plots.corner(samples, samples, weights=[weights, None])
    assert_masses(get_contours(figure), 1 + standard, 0.03)
    assert_masses(get_contours(figure, 1), 2 * standard, 0.03)
    positions, heights = plots.corner(samples[:, 0], weights=list(weights)).axes[0].lines[0].get_data()
    assert np.average(positions, weights=heights) == pytest.approx(1, abs=0.05)
    assert positions.min() > -3


def test_one_sample_may_have_all_the_weight():
    render_texts(plots.corner(RNG.normal(size=(3, 2)), weights=[0, 1, 0]))


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.zeros((9, 17)), {}, "at most 16"),
        ([1.0, np.nan], {}, "NaN"),
        (np.ones((9, 2)), {"names": ["a"]}, "names has 1"),
        ([1.0, 2.0], {"weights": np.ones(3)}, "weights has 3 values.*2 draws"),
        ([1.0, 2.0], {"weights": [None, None]}, "each of 1 sets; got 2"),
        ([1.0, 2.0], {"weights": [[-1, 1]]}, r"weights\[0\] must be.*-1"),
        ([1.0, 2.0], {"weights": [0, 0]}, "not all zero"),
        ([1.0, 2.0], {"weights": [1, np.nan]}, "finite"),
    ],
)
def test_invalid_input_names_its_cause(samples, options, message):
    with pytest.raises(ValueError, match=message):
        plots.corner(samples, **options)
