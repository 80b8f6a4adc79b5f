import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_probnum as pmp

NORMALS = stats.norm.ppf((np.arange(4000) + 0.5) / 4000).reshape(2, -1)


def fit(mean, sd, **more):
    draws = {"a": mean + sd * NORMALS, "k": NORMALS[..., None] * sd + [1, 5]} | more
    return az.from_dict({"posterior": draws}, dims={"k": ["site"]}, coords={"site": ["n", "s"]})


FITS = {"narrow": fit(1, 0.1), "wide": fit(0.5, 0.4, z_noise=NORMALS)}


def test_every_column_matches_the_normal_distribution():
    table = pmp.compare_posteriors(FITS, truth={"a": 0, "k": [1, 5]}, reference=fit(0, 0.2))
    assert list(table.index.unique("parameter")) == ["a", "k[n]", "k[s]"]
    for label, mean, sd in [("narrow", 1, 0.1), ("wide", 0.5, 0.4)]:
        overlap = np.sqrt(0.4 * sd / (sd**2 + 0.04)) * np.exp(-(mean**2) / (4 * sd**2 + 0.16))
        expected = {
            "mean": mean,
            "sd": sd,
            "lower": mean - 1.96 * sd,
            "upper": mean + 1.96 * sd,
            "inflation": sd / 0.2,
            "truth": 0,
            "bias": mean / sd,
            "covered": label == "wide",
            "hellinger": np.sqrt(1 - overlap),
        }
        assert table.loc["a", label].to_dict() == pytest.approx(expected, abs=3e-3)
    assert table["covered"].dtype == bool


def test_without_a_truth_the_reference_stands_in():
    table = pmp.compare_posteriors(FITS, reference="wide", var_names="a", prob=0.5)
    np.testing.assert_allclose(table["bias"], [5, 0], atol=0.01)
    np.testing.assert_allclose(table["inflation"], [0.25, 1])
    np.testing.assert_allclose(table["upper"], [1.0674, 0.7698], atol=1e-3)


def test_with_neither_widths_are_relative_to_the_first_fit():
    table = pmp.compare_posteriors({0.1: FITS["narrow"], (0.2, "x"): FITS["wide"]})
    np.testing.assert_allclose(table["inflation"], [1, 4] * 3)
    assert list(table.columns) == ["mean", "sd", "lower", "upper", "inflation"]


@pytest.mark.parametrize(
    "k",
    [(1, 5), pd.Series({"s": 5, "n": 1}), xr.DataArray([5, 1], {"site": ["s", "n"]})],
)
def test_a_partial_truth_is_aligned_by_its_labels(k):
    table = pmp.compare_posteriors(FITS, truth={"k": k}).xs("narrow", level="fit")
    np.testing.assert_array_equal(table["truth"], [np.nan, 1, 5])
    assert table["covered"].tolist() == [pd.NA, True, True]


def test_labels_that_repeat_give_way_to_positions():
    fits = {"a": fit(0, 1).posterior.dataset.assign_coords(site=["n", "n"])}
    table = pmp.compare_posteriors(fits, truth={"k": [1, 5]}, var_names="k").xs("a", level="fit")
    assert table["truth"].to_dict() == {"k[0]": 1, "k[1]": 5}


def test_constants_and_lopsided_fits_are_tabulated():
    fits = {"all": fit(0, 1, c=0 * NORMALS), "few": fit(0, 1, c=0 * NORMALS).isel(draw=[0, 9, 99])}
    table = pmp.compare_posteriors(fits, reference="all")
    assert table.loc["c", "hellinger"].isna().all()
    assert table.loc["a", "few"]["hellinger"] > 0


@pytest.mark.parametrize(
    ("fits", "keywords", "message"),
    [
        (FITS["wide"], {}, "must be a dict"),
        ({}, {}, "at least one fit"),
        (FITS, {"truth": {"A": 1}}, r"`truth` has \['A'\]"),
        (FITS, {"truth": {"k": [1, 2, 3]}}, r"shape \(3,\)"),
        (FITS, {"truth": {"k": pd.Series({"s": 5, "north": 1})}}, "north"),
        (FITS, {"truth": [1, 2]}, "pass a dict"),
        (FITS, {"prob": 95}, "between 0 and 1"),
        (FITS, {"reference": "exact"}, "one of"),
        (FITS, {"var_names": ["z_noise"]}, "share only"),
    ],
)
def test_misuse_is_named(fits, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.compare_posteriors(fits, **keywords)
