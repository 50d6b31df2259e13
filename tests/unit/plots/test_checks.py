import io

import numpy as np
import pytest
from matplotlib.text import Text

from jaxsbi import boundary, plots
from jaxsbi.diagnostics.uniformity import uniformity
from jaxsbi.inference import FitInfo

RNG = np.random.default_rng(0)
NAMES = [r"$\nonsense{$", "_hidden 100%"]


def render_texts(figure):
    """Rendering fails on a label that is parsed as invalid mathtext."""
    figure.savefig(io.BytesIO(), dpi=20)
    return {text.get_text() for text in figure.findobj(Text)}


def test_the_figures_of_checks_draw_their_data():
    ranks = uniformity(RNG.uniform(size=(100, 2)))
    figure = plots.ecdf(ranks, NAMES)
    assert set(NAMES) <= render_texts(figure)
    np.testing.assert_allclose(figure.axes[1].lines[0].get_ydata(), ranks.ecdf[1] - ranks.levels)
    assert NAMES[1] in render_texts(plots.coverage({NAMES[1]: uniformity(ranks.ranks[:, 0])}))
    truth = RNG.normal(size=(30, 2))
    figure = plots.recovery(truth[:, None] + np.linspace(-1, 1, 11)[:, None], truth, NAMES)
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), truth[:, 0])
    curve = np.array([[3, 1, 2, np.nan]])
    assert plots.losses(FitInfo(True, 0, 0, curve, curve, 1, 1)).axes[0].lines[2].get_xydata().tolist() == [
        [2, 1]
    ]
    points = np.asarray(boundary.grid([0, 0], [1, 2], 4))
    figure = plots.boundary_map(points, {NAMES[0]: points[..., 1]}, NAMES)
    assert set(NAMES) <= render_texts(figure)
    np.testing.assert_allclose(figure.axes[0].collections[0].get_array()[0], [0, 2 / 3, 4 / 3, 2], rtol=1e-6)


def test_images_show_the_mean_and_spread():
    samples = RNG.uniform(size=(2, 6, 8, 8, 3))
    figure = plots.images(samples, truth=samples[:, 0], x=samples[:, 0, ::2, ::2, 0])
    assert {"x", "truth", "draw", "mean", "sd"} <= render_texts(figure)
    np.testing.assert_allclose(figure.axes[6].images[0].get_array(), samples[0].std(0).mean(-1))


def test_invalid_input_names_its_cause():
    with pytest.raises(ValueError, match=r"draws\[None\]"):
        plots.images(np.zeros((5, 8, 8)))
    with pytest.raises(ValueError, match=r"plots\.ecdf"):
        plots.coverage(uniformity(RNG.uniform(size=(20, 2))))
