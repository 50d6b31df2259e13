import numpy as np
import pytest

import jaxsbi

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SAMPLES = np.arange(16.0).reshape(8, 2)


def test_arviz_gets_names_axes_and_chains():
    samples = {"effect": np.arange(24.0).reshape(8, 3), "scale": {"inner": np.ones(8)}}
    data = jaxsbi.to_arviz(
        samples, observed={"y": [1, 2, 3]}, dims={"effect": ["part"]}, coords={"part": list("abc")}, chains=2
    )
    assert data.posterior["effect"].dims == ("chain", "draw", "part")
    assert data.posterior["effect"].sel(chain=1, draw=0, part="b") == 13
    assert data.posterior["scale.inner"].shape == (2, 4)
    assert data.observed_data["y"].shape == (3,)
    assert list(jaxsbi.to_arviz(samples["effect"], names=["u", "v", "w"]).posterior["v"][0]) == list(
        samples["effect"][:, 1]
    )
    with pytest.raises(ValueError, match="equal chain"):
        jaxsbi.to_arviz(samples, chains=3)


def test_a_slash_in_any_name_becomes_a_division_slash():
    data = jaxsbi.to_arviz(SAMPLES, names=["M/L", "age"])
    np.testing.assert_array_equal(data.posterior["M∕L"][0], SAMPLES[:, 0])
    data = jaxsbi.to_arviz(
        {"M/L": SAMPLES},
        observed={"S/N": [1, 2]},
        predicted={"S/N": SAMPLES},
        dims={"M/L": ["g/r"], "S/N": ["g/r"]},
        coords={"g/r": ["1/2", "1/3"]},
    )
    assert data.posterior["M∕L"].sel({"g∕r": "1/3", "draw": 1}) == 3
    assert data.observed_data["S∕N"].dims == ("g∕r",)
    assert data.posterior_predictive["S∕N"].dims == ("chain", "draw", "g∕r")


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (SAMPLES, {"names": ["M/L", "M∕L"]}),
        ({"M/L": SAMPLES}, {"dims": {"M∕L": ["band"]}}),
        ({"a.b": SAMPLES, "a": {"b": SAMPLES}}, {}),
    ],
)
def test_colliding_names_are_refused(samples, options):
    with pytest.raises(ValueError, match="collide"):
        jaxsbi.to_arviz(samples, **options)
