"""A table gives the clean one's result however it was saved, or an error that names the cell."""

import io

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_probnum as pmp
from tests.support import value

from .oracles import oral, superposed

CLEAN = """id,time,evid,amt,cmt,rate,ii,addl,ss,wt
7,0,1,100,1,0,12,1,0,70
7,2,0,0,2,0,0,0,0,70
7,20,0,0,2,0,0,0,0,70
3,0,1,50,2,10,0,0,0,35
3,2,0,0,2,0,0,0,0,35
3,9,0,0,2,0,0,0,0,35
"""
AS_TYPED = """\ufeff#ID, TIME , AMT,CMT,RATE,II,ADDL,DV,Wt,NOTE
P-7,0,100,.,.,12,1,.,70,first dose
P-7 ,2,.,cp,,.,.,3.1,.,
P-7,20, . ,cp,,.,.,<0.1,,
P-3,0,50,2,10,.,.,.,.,
P-3,2,,cp,.,.,.,2,35,
P-3,9,NA,cp,.,.,.,1,35,late
"""
KA = [1.0, 2.0]


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def scaled(t, y, ka, weight):
    return oral(t, y, ka, 7 / weight)


def build(table, **options):
    options = {"args": (KA,), "covariates": "wt"} | options
    return pmp.ODE.from_table(scaled, table, options.pop("y0", [0, 0]), **options)


def expected():
    subjects = zip(read(CLEAN).groupby("id", sort=False), KA, strict=True)
    return np.concatenate([superposed(x, ka, 7 / x.wt.iloc[0]) for (_, x), ka in subjects])


FORMS = {
    "clean": lambda: read(CLEAN),
    "as typed": lambda: read(AS_TYPED),
    "all text": lambda: read(AS_TYPED, dtype=str, keep_default_na=False),
    "nullable": lambda: read(AS_TYPED, na_values=".", dtype_backend="numpy_nullable"),
    "categories": lambda: read(CLEAN).astype("category"),
    "single precision": lambda: read(CLEAN).astype("float32"),
    "indexed by id and time": lambda: read(CLEAN, index_col=["id", "time"]),
    "one label for all rows": lambda: read(CLEAN).set_axis(["x"] * 6),
    "with units": lambda: read(CLEAN.replace("time", "Time (h)").replace("rate", "rate[mg/h]")),
    "a second time": lambda: read(CLEAN).assign(**{"time (days)": 0}),
    "a dict": lambda: read(CLEAN).to_dict("list"),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_the_clean_result(form):
    np.testing.assert_allclose(value(build(FORMS[form]()).solve()), expected(), 1e-5, 1e-9)


def test_interleaved_subjects_keep_their_rows_and_labelled_values_follow_their_ids():
    table = read(CLEAN).sort_values("time", kind="stable")
    by_id = pd.Series({3: KA[1], 7: KA[0]})  # as groupby sorts them
    found = value(build(table, args=(by_id,)).solve())
    np.testing.assert_allclose(found, expected()[table.index], 1e-5, 1e-9)
    with pm.Model(coords={"id": [3, 7]}):
        ka = 1.5 * np.exp(pm.Normal("eta", dims="id"))
        build(table, args=(ka[[1, 0]],))
        with pytest.raises(ValueError, match="first appearance"):
            build(table, args=(ka,))


def test_a_series_by_id_may_hold_more_subjects_but_not_fewer():
    table, everyone = read(CLEAN), pd.Series({1: 9.0, 3: KA[1], 7: KA[0]}).rename_axis("id")
    found = value(build(table, args=(everyone,)).solve())
    np.testing.assert_allclose(found, expected(), 1e-5, 1e-9)
    with pytest.raises(ValueError, match="no entry for the id 7"):
        build(table, args=(everyone[1:].rename(str),))


def test_a_start_may_mix_numbers_with_a_value_for_each_subject():
    found = value(build(read(CLEAN), y0=[0, np.array([4.0, 5.0])]).solve())
    assert found[[0, 3], 1].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("row", "changes", "column"),
    [
        (1, {"time": "8:30"}, "time"),
        (1, {"time": "."}, "time"),
        (2, {"time": 1}, "time"),
        (2, {"time": np.inf}, "time"),
        (4, {"id": None}, "id"),
        (1, {"evid": 5}, "evid"),
        (1, {"amt": 5}, "amt"),
        (0, {"amt": -1}, "amt"),
        (0, {"amt": "1,000"}, "amt"),
        (0, {"amt": "."}, "amt"),
        (0, {"cmt": 3}, "cmt"),
        (0, {"cmt": "depot"}, "cmt"),
        (1, {"cmt": -2, "evid": 2}, "cmt"),
        (3, {"rate": -3}, "rate"),
        (3, {"rate": -1}, "rate"),
        (3, {"rate": -2}, "rate"),
        (3, {"rate": -2, "amt": 0, "ss": 1}, "rate"),
        (0, {"ii": 0}, "ii"),
        (3, {"ss": 1}, "ii"),
        (3, {"ss": 1, "amt": 0, "ii": 6}, "ii"),
        (0, {"addl": 1.5}, "addl"),
        (0, {"addl": 1e12, "ii": 1e-9}, "addl"),
        (0, {"ss": 3}, "ss"),
        (1, {"ss": 1}, "ss"),
        (1, {"wt": "heavy"}, "wt"),
    ],
    ids=str,
)
def test_a_fault_is_named_by_row_and_column(row, changes, column):
    table = read(CLEAN).astype(object).set_axis(range(10, 16))
    table.loc[10 + row, list(changes)] = list(changes.values())
    with pytest.raises(
        ValueError, match=rf"row {10 + row} \(at position {row}\).*'{column.upper()}'"
    ):
        build(table.rename(columns=str.upper))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="time"), "no column 'time'"),
        (lambda x: x.drop(columns="amt"), "row 0 has no column 'amt'"),
        (lambda x: x.drop(columns="id"), "tells the subjects apart"),
        (lambda x: x.assign(AMT=0), "only one can be 'amt'"),
        (lambda x: x.assign(time=pd.to_timedelta(x.time, "h")), "Convert dates"),
        (lambda x: x.assign(wt=x.wt.where(x.id == 7)), "row 3 holds nan in column 'wt'"),
        (lambda x: x[:0], "no rows"),
        (lambda x: read(CLEAN.replace(",", ";")), "check `sep`"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(change, message):
    with pytest.raises(ValueError, match=message):
        build(change(read(CLEAN)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ([1, 2, 3],)}, "2 subjects"),
        ({"y0": np.zeros((3, 2))}, "2 subjects"),
        ({"lag": {0: 1}}, "numbered from 1"),
        ({"lag": 0.5}, "must map compartments"),
        ({"lag": {1: -1}}, "`lag` is -1.0 for the dose in row 0"),
        ({"bioavailability": {2: [1, np.nan]}}, "is nan for the dose in row 3"),
        ({"duration": {1: 5}}, "`duration` is given for compartment 1, but .* is -2"),
        ({"rate": {1: 5}}, "`rate` is given for compartment 1, but .* is -1"),
        ({"unsteady": [0]}, "numbered from 1"),
        ({"carry": "locf"}, "'forward' or 'backward'"),
        ({"covariates": [read(CLEAN).wt.sort_values()]}, "rows, in another order"),
        ({"covariates": ["age"]}, "no column 'age'"),
        ({"covariates": [[70, 70, np.nan, 35, 35, 35]]}, "has gaps"),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
def test_a_misused_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(read(CLEAN), **options)


@pytest.mark.parametrize(
    ("change", "column"),
    [
        (lambda x: x.drop(columns="evid").rename(columns={"amt": "Dose"}), "Dose"),
        (lambda x: x.assign(TINF=[2, 0, 0, 0, 0, 0]), "TINF"),
        (lambda x: x.assign(C=[".", ".", ".", "C", ".", "."]), "C"),
    ],
)
def test_another_convention_is_not_ignored_in_silence(change, column):
    with pytest.warns(UserWarning, match=f"'{column}' of `table` is ignored") as caught:
        build(change(read(CLEAN)))
    assert caught[0].filename == __file__
