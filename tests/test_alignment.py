"""Labelled data give the result of the same data in the model's order, or an error."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr

import pymc_probnum as pmp
from pymc_probnum.alignment import Labelling, aligned
from pymc_probnum.coercion import as_array
from pymc_probnum.inputs import as_numbers
from tests.support import value

# As many times as states, so that no shape gives a mistake away.
COORDS = {"time": [0.5, 1.0, 2.0], "state": ["s", "i", "r"]}
DATA = xr.DataArray(np.random.default_rng(0).uniform(size=(3, 3)), COORDS)
SIGMA = xr.DataArray([0.1, 0.2, 0.4], {"time": COORDS["time"]})
TABLE = DATA.to_pandas().rename_axis(index=None, columns=None)
DIMS = ("time", "state")


def logp(observed=DATA.values, sigma=SIGMA.values[:, None], dims=DIMS, coords=COORDS, **given):
    with pm.Model(coords=coords) as model:
        given = {"y0": [1, 2, 3], "times": COORDS["time"], "args": ([1.0, 2, 3],)} | given
        ode = pmp.ODE(lambda t, y, k: -k * y, method=pmp.Euler(0.1), **given)
        sigma, observed = (x() if callable(x) else x for x in (sigma, observed))
        pmp.InflatedNormal("y", ode, sigma=sigma, observed=observed, dims=dims)
    return value(model.logp())


@pytest.mark.parametrize(
    "change",
    [
        {"observed": DATA.assign_coords(time=DATA.time + 1e-12)[[1, 2, 0]]},
        {"observed": DATA.rename(time="t", state="x")[::-1].T},
        {"observed": TABLE.iloc[[2, 0, 1], ::-1]},
        {"observed": TABLE.T},
        {"observed": TABLE.set_axis([7, 3, 9]).set_axis(["S", "I", "R"], axis=1)},
        {"observed": TABLE.reset_index(drop=True)[["r", "s", "i"]]},
        {"observed": lambda: pmd.Data("data", DATA.values.T, dims=DIMS[::-1])},
        {"observed": lambda: pm.Data("data", DATA.values.T, dims=DIMS[::-1])},
        {"sigma": SIGMA[::-1]},
        {"sigma": pd.Series(SIGMA.values, COORDS["time"]).iloc[[1, 0, 2]]},
        {"sigma": lambda: pm.Data("sigma", SIGMA.values, dims="time")},
    ],
)
def test_labels_are_aligned(change):
    assert logp(**change) == pytest.approx(logp(), rel=1e-12)


def test_no_shuffle_of_labelled_data_changes_the_density():
    rng, expected = np.random.default_rng(0), logp()
    for _ in range(12):
        shuffled = DATA[rng.permutation(3), rng.permutation(3)].transpose(*rng.permutation(DIMS))
        table = shuffled.to_pandas()
        observed = (shuffled, table, table.rename_axis(index=None, columns=None))[rng.integers(3)]
        assert logp(observed, SIGMA[rng.permutation(3)]) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observed": DATA.assign_coords(time=[1, 2, 3])}, "Reindex"),
        ({"observed": TABLE.set_axis(["i", "s", "x"], axis=1)}, "Reindex"),
        ({"observed": TABLE[::-1], "dims": None, "coords": None}, "'times' runs"),
        ({"observed": DATA[:, ::-1], "dims": None}, "'state' runs"),
        ({"observed": DATA, "times": [2, 1, 0.5]}, "times run"),
        ({"y0": DATA[0, ::-1]}, "`y0` is labelled"),
        ({"times": DATA.time[::-1]}, "`times` is labelled"),
        ({"args": (TABLE.iloc[0, ::-1],)}, "`args` is labelled"),
        # The times may have been taken from the same table, or the index be left over from a sort.
        (
            {"observed": TABLE.set_axis(["b", "a", "c"]), "coords": COORDS | {"time": [*"abc"]}},
            "to_numpy",
        ),
        (
            {"observed": TABLE.set_axis([1, 0, 2]), "coords": COORDS | {"time": range(3)}},
            "to_numpy",
        ),
    ],
)
def test_labels_that_cannot_be_aligned_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        logp(**change)


def test_an_infinite_time_does_not_make_all_labels_alike():
    labelling = Labelling(pm.Model(coords={"time": [1, 2, np.inf]}), ["time"], None, None)
    data = xr.DataArray([9.0, 5.0, 4.0], {"time": [np.inf, 2, 1]})
    assert aligned(data, "data", labelling).tolist() == [4, 5, 9]
    with pytest.raises(ValueError, match="Reindex"):
        aligned(data.assign_coords(time=[np.inf, 20, 10]), "data", labelling)


def test_the_row_numbers_of_a_sorted_table_are_not_labels():
    table = pd.DataFrame({"t": [2, 0.5, 1]}).sort_values("t")
    assert logp(times=table["t"], coords=COORDS | {"row": range(3)}) == logp()


@pytest.mark.parametrize(
    "gappy",
    [
        np.ma.array([[1, 7]], mask=[[0, 1]]),
        np.ma.array([[1, 7]], mask=[[0, 1]], dtype=object),
        [np.ma.array([1, 7], mask=[0, 1])],
        [[1, None]],
        pd.DataFrame([[1, None]], dtype="Int64"),
        pd.DataFrame([[True, None]], dtype="boolean"),
    ],
)
def test_a_gap_among_integers_is_nan(gappy):
    np.testing.assert_array_equal(as_numbers(gappy, "x"), [[1, np.nan]])
    np.testing.assert_array_equal(as_array(gappy, "x"), [[1, np.nan]])


def test_integers_without_gaps_can_index_and_other_objects_are_not_numbers():
    for whole in (np.ma.array([1, 0]), pd.Series([1, 0], dtype="Int64"), range(2)):
        assert as_numbers(whole, "x").dtype.kind == "i"
    for other in ("text", ["a", "b"], [[1], [2, 3]], [np.sin], {"k": 1}, None):
        assert as_numbers(other, "x") is None
