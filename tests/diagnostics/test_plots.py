"""What is drawn is read back from the figures, and compared with what was passed."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import skfem
import xarray as xr
from arviz_plots import PlotCollection
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.diagnostics.convergence import ConvergenceStudy
from pymc_probnum.diagnostics.coverage import CoverageStudy

NORMALS = np.random.default_rng(0).standard_normal((2, 2, 2000))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def fit(centre, sd):
    first, second = centre + sd * NORMALS
    return az.from_dict({"posterior": {"a": first, "k": np.stack([second, -second], axis=-1)}})


def legend_of(plots):
    """Also requires labelled axes, and a legend that is inside the figure and covers no panel."""
    assert isinstance(plots, PlotCollection)
    figure = plots.get_viz("figure")
    figure.draw_without_rendering()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert figure.bbox.x0 <= box.x0 and box.x1 <= figure.bbox.x1
    for axes in figure.axes:
        if axes.axison and axes.get_label() != "<colorbar>":
            assert axes.get_xlabel() and axes.get_ylabel()
            assert not box.overlaps(axes.get_tightbbox())
    return [text.get_text() for text in legend.get_texts()]


def test_posteriors_show_intervals_and_the_truth(tmp_path):
    fits = {"long": fit(1, 0.1), 0.5: fit(0, 1).isel(chain=[0])}
    plots = pmp.plot_posteriors(fits, truth={"k": [0.3, 0.4]})
    assert legend_of(plots) == ["long", "0.5", "mean, 95% interval", "truth"]
    assert plots.get_viz("truth", "k[1]").get_xdata()[0] == 0.4
    interval = plots.get_viz("credible_interval", "a", model="long").get_xdata()
    np.testing.assert_allclose(interval, [0.804, 1.196], atol=0.02)
    plots.savefig(tmp_path / "posteriors.png")
    assert plt.imread(tmp_path / "posteriors.png").std() > 0


def test_contours_hold_their_mass():
    panels = {
        "plain": {"h = 1": fit(1, 0.1), "h = 2": fit(2, 0.1)},
        "inflated": {"h = 2": fit(0, 1)},
    }
    plots = pmp.plot_contours(panels, ["a", "k[0]"], truth={"a": 0.1, "k": [0.2, 0.3]})
    assert legend_of(plots) == ["h = 1", "h = 2", "truth"]
    assert plots.get_viz("truth", "layers", panel="plain").get_xydata().tolist() == [[0.1, 0.2]]
    outer, inner = plots.get_viz("contours", "layers", panel="inflated", series="h = 2").get_paths()
    for path, prob in [(outer, 0.95), (inner, 0.5)]:
        radius = np.linalg.norm(path.vertices, axis=1).mean()
        assert radius == pytest.approx(stats.chi(2).ppf(prob), rel=0.05)


def test_bands_and_ensembles_sort_their_times():
    times = np.array([2, 0, 1])
    paths = np.stack([times, -times], axis=-1) + NORMALS[0][..., None, None]
    draws = xr.DataArray(paths, dims=["chain", "draw", "time", "state"])
    more = {"truth": paths[0, 0], "observed": ([1], [[0.5, np.nan]]), "names": ["v", "w"]}
    plots = pmp.plot_bands(times, {"fit": draws}, **more)
    assert legend_of(plots) == ["fit: 95% band", "fit: mean", "truth", "data"]
    band = plots.get_viz("band", "layers", panel="w", series="fit").get_paths()[0].vertices
    np.testing.assert_allclose([band[:, 1].min(), band[:, 1].max()], [-3.96, 1.96], atol=0.1)

    paths[0, 1] = np.nan  # a failed solve
    plots = pmp.plot_ensemble(times, paths[0, :50], **more)
    assert legend_of(plots) == ["50 paths", "mean", "truth", "data"]
    mean = plots.get_viz("mean", "layers", panel="v", series="").get_xydata()
    np.testing.assert_allclose(mean[:, 1], np.nanmean(paths[0, :50, [1, 2, 0], 0], axis=1))


TICKS = np.linspace(0, 1, 5)


@pytest.mark.parametrize(
    ("mesh", "element", "by_element"),
    [
        (skfem.MeshTri().refined(2), skfem.ElementTriP2(), False),
        (skfem.MeshTri().refined(2), skfem.ElementTriP2(), True),
        (skfem.MeshQuad().refined(2), skfem.ElementQuad1(), False),
        (skfem.MeshQuad().refined(2), skfem.ElementQuad1(), True),
        (skfem.MeshTri().refined(2), skfem.ElementDG(skfem.ElementTriP1()), False),
        (skfem.MeshTri2.init_circle(1), skfem.ElementTriP1(), False),
        (skfem.MeshTri1DG.init_tensor(TICKS, TICKS, periodic=[1]), skfem.ElementTriP1(), False),
    ],
)
def test_a_field_shows_its_mean_and_sd(mesh, element, by_element):
    basis = skfem.Basis(mesh, element)
    x = 1 + (mesh.p[0, mesh.t].mean(axis=0) if by_element else basis.doflocs[0])
    plots = pmp.plot_field(basis, [x, 5 * x], truth=x, points=[[0.5], [0.5]])
    assert legend_of(plots) == ["sensors"]
    for panel, factor in [("truth", 1), ("mean", 3), ("sd", 2)]:
        image = plots.get_viz("field", "layers", panel=panel)
        drawn_at = x[:16] if by_element else 1 + image._triangulation.x
        np.testing.assert_allclose(image.get_array()[: len(drawn_at)], factor * drawn_at, atol=1e-9)


def test_a_field_on_a_ring_is_drawn_at_its_nodes():
    basis = skfem.Basis(skfem.MeshLine1DG.init_tensor(TICKS, periodic=[0]), skfem.ElementLineP1())
    draws = np.sin(2 * np.pi * basis.doflocs)
    with pytest.warns(UserWarning, match="read by element"):
        x, _ = pmp.plot_field(basis, draws).viz["mean"]["layers"].item().get_data()
    np.testing.assert_allclose(np.sort(x), (TICKS[:-1] + TICKS[1:]) / 2)
    plots = pmp.plot_field(basis, pmp.ByNode(draws))
    x, mean = plots.viz["mean"]["layers"].item().get_data()
    np.testing.assert_allclose(np.sort(x % 1), TICKS[:-1])
    np.testing.assert_allclose(mean, np.sin(2 * np.pi * x), atol=1e-12)


def test_a_vector_field_is_refused():
    basis = skfem.Basis(skfem.MeshTri(), skfem.ElementVector(skfem.ElementTriP1()))
    with pytest.raises(ValueError, match="one component at a time"):
        pmp.plot_field(basis, np.zeros((2, basis.N)))


def test_a_field_on_a_line_is_a_band():
    mesh = skfem.MeshLine().refined(2)
    plots = pmp.plot_field(mesh, [mesh.p[0], 3 * mesh.p[0]], name="a")
    assert legend_of(plots) == ["95% band", "mean"]
    x, mean = plots.viz["mean"]["layers"].item().get_data()
    np.testing.assert_allclose([x, mean], np.outer([1, 2], np.linspace(0, 1, 5)))


def test_coverage_counts_failed_fits_as_misses():
    levels = (np.arange(100) + 0.5) / 100
    fits = xr.Dataset(
        {
            "level": ("dataset", np.sqrt(levels)),
            "quantile": (("dataset", "parameter"), levels[:, None]),
            "converged": ("dataset", levels < 0.9),
        },
        {"parameter": ["a"]},
    )
    plots = pmp.plot_coverage(CoverageStudy(fits, 0.95))
    assert legend_of(plots) == ["measured", "ideal", "chance, in 100 data sets"]
    stated, held = plots.viz["coverage"]["layers"].sel(panel="joint region").item().get_data()
    np.testing.assert_allclose(held, np.minimum(stated**2, 0.9), atol=0.011)
    stated, held = plots.viz["coverage"]["layers"].sel(panel="a").item().get_data()
    np.testing.assert_allclose(held[:160], stated[:160], atol=0.011)


def test_convergence_shows_each_norms_rate():
    steps = np.array([0.4, 0.2, 0.1])
    study = ConvergenceStudy(pd.DataFrame({"L2": 3 * steps**2, "Orlicz": steps**1.5}, steps))
    plots = pmp.plot_convergence({"Heun": study}, norms=["L2", "Orlicz"])
    labels = [line.get_label() for line in plots.viz["fit"]["layers"].values.flat]
    assert labels == ["Heun: slope 2.00", "Heun: slope 1.50"]
    with pytest.raises(ValueError, match="the studies measured"):
        pmp.plot_convergence(study, norms="L4")


def test_slopes_are_fitted_to_the_chosen_runs():
    work = np.array([1, 10, 100, 1000.0])
    errors = np.r_[work**-0.25, 7, work[1:] ** -0.5]
    table = pd.DataFrame(
        {"method": np.repeat(["MC", "ML"], 4), "work": [*work] * 2, "error": errors}
    )
    plots = pmp.plot_work(table, fitted=table["error"] < 7)
    texts = plots.get_viz("legend", "layers", panel="work").get_texts()
    assert [text.get_text() for text in texts] == ["MC: slope -0.25", "ML: slope -0.50"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pmp.plot_contours({"p": fit(0, 1)}, ["a", "k[0]"]), "dict of dicts"),
        (lambda: pmp.plot_contours({"p": {"h": fit(0, 1)}}, ["a", "k"]), "the entries are"),
        (lambda: pmp.plot_contours({"p": {"h": fit(0, 1)}}, "a"), "two names"),
        (lambda: pmp.plot_posteriors({"constant": fit(0, 0)}), "has a density"),
        (lambda: pmp.plot_bands([0, 1], np.zeros((5, 3))), r"shape \(5, 3\)"),
        (lambda: pmp.plot_bands([0, 1], np.zeros((5, 2, 41))), "41 panels"),
        (lambda: pmp.plot_bands([0, 1], np.zeros((5, 2)), truth=[0]), "`truth` has shape"),
        (lambda: pmp.plot_ensemble([0, 1], np.zeros((5, 2)), names=["v", "w"]), "2 `names`"),
        (lambda: pmp.plot_field(skfem.MeshTri(), np.zeros((5, 3))), r"length \[2, 4\]"),
        (lambda: pmp.plot_coverage(fit(0, 1)), "must be a CoverageStudy"),
        (lambda: pmp.plot_work(pd.DataFrame({"error": [1]})), "no column"),
        (lambda: pmp.plot_field(skfem.MeshTet(), np.zeros((5, 8))), "1-D or 2-D"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
