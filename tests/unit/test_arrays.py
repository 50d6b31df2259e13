import jax
import numpy as np
import pandas as pd
import pytest

from jaxsbi.arrays import as_arrays, find_first_copies
from jaxsbi.layout import Layout

MASKED = np.ma.masked_equal([1, -999, 3], -999)


@pytest.mark.parametrize(
    "value",
    [
        MASKED,
        [MASKED],
        [1, np.ma.masked, 3],
        [1, None, 3],
        [1, pd.NA, 3],
        pd.Series([1, None, 3], dtype="Int64"),
        pd.DataFrame({"a": pd.array([1], "Int64"), "b": pd.array([None], "boolean"), "c": [3.0]}),
    ],
)
def test_missing_values_become_nan(value):
    np.testing.assert_array_equal(as_arrays(value, "x").ravel(), [1, np.nan, 3])


def test_a_text_column_is_named():
    with pytest.raises(TypeError, match=r"columns \['name'\] are not numeric"):
        as_arrays(pd.DataFrame({"name": ["LH_0"], "mass": [1.0]}), "theta")


def test_first_copies_match_numpy():
    rows = np.random.default_rng(0).integers(-3, 4, (300, 3)).astype(np.float32)
    _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(jax.jit(find_first_copies)(rows), first[inverse])


def test_complex_values_flatten_to_real_pairs_and_back():
    rows = {"strain": np.array([[1 + 2j, 3 - 4j]]), "time": np.array([5.0])}
    layout = Layout.of("x", rows)
    np.testing.assert_array_equal(layout.flatten(rows), [[1, 2, 3, -4, 5]])
    np.testing.assert_array_equal(layout.flatten({"strain": [1, 3], "time": 5}), [1, 0, 3, 0, 5])
    np.testing.assert_equal(layout.unflatten(layout.flatten(rows)), rows)
    assert layout.describe() == {"strain": (2,), "time": ()}
    with pytest.raises(TypeError, match=r"x\['time'\] is complex"):
        layout.flatten({"strain": [1, 3], "time": 5j})
