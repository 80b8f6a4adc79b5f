"""A table's columns as numbers, however pandas read them, or an error that names the cell."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

_MISSING = ("", ".", "na", "n/a", "nan", "null")
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")


def _plain(name: Any) -> str:
    """NONMEM's files often begin with `#ID`, and Windows puts a byte order mark before that."""
    return str(name).strip().lstrip("\ufeff#@").strip().lower()


class Cells:
    """Columns are found in any letter case, with or without a unit. Rows are taken by position."""

    def __init__(self, table: Any) -> None:
        if isinstance(table, Mapping):
            table = pd.DataFrame(table)
        if not isinstance(table, pd.DataFrame):
            raise TypeError(
                f"`table` is a {type(table).__name__}, but a pandas DataFrame is needed, such as "
                "pd.read_csv(path)."
            )
        if not len(table):
            raise ValueError("`table` has no rows, but at least one is needed.")
        self.index = table.index
        self._columns = [*table.items()]
        own = {_plain(name) for name in table.columns}
        self._columns += [
            (name, table.index.get_level_values(name).to_series())
            for name in table.index.names
            if name is not None and _plain(name) not in own
        ]

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: str) -> bool:
        return bool(self._called(name))

    def _called(self, name: str) -> list[pd.Series]:
        exact = [x for own, x in self._columns if _plain(own) == _plain(name)]
        return exact or [
            x for own, x in self._columns if _UNIT.sub("", _plain(own)) == _plain(name)
        ]

    def column(self, name: str) -> pd.Series:
        if not (found := self._called(name)):
            raise ValueError(
                f"`table` has no column {name!r}, in any letter case. Its columns are "
                f"{[own for own, _ in self._columns]}. Rename one, or if the file was misread, "
                "check `sep` and `header` in pd.read_csv."
            )
        if not all(x.equals(found[0]) for x in found):
            raise ValueError(
                f"`table` has the columns {[x.name for x in found]}, which differ, but only one "
                f"can be {name!r}. Drop or rename the others."
            )
        return found[0]

    def labels(self, name: str) -> pd.Series:
        """The column with its text stripped, and NaN wherever it marks a missing value."""
        column = self.column(name)
        if pd.api.types.is_numeric_dtype(column):
            return column
        text = column.astype(str).str.strip()
        return text.mask(column.isna().to_numpy() | text.str.lower().isin(_MISSING).to_numpy())

    def lenient(self, name: str) -> np.ndarray:
        """The column as floats, with NaN for whatever is no number."""
        return pd.to_numeric(self.labels(name), errors="coerce").to_numpy(float, na_value=np.nan)

    def numbers(self, name: str, rows: np.ndarray | bool = True) -> np.ndarray:
        """The column as floats. It is NaN where missing, and outside `rows`, which are not read."""
        if self.column(name).dtype.kind in "mM":
            problem = "Convert dates and durations to numbers, in the model's unit of time."
            self.refuse(np.ones(len(self), bool), name, problem)
        values = self.lenient(name)
        is_unread = self.labels(name).notna().to_numpy() & ~np.isfinite(values) & rows
        self.refuse(is_unread, name, 'A finite number is needed, or "." for a missing one.')
        return np.where(rows, values, np.nan)

    def optional(self, name: str, rows: np.ndarray | bool = True) -> np.ndarray:
        """`numbers`, of a column that may be absent."""
        return self.numbers(name, rows) if name in self else np.full(len(self), np.nan)

    def row(self, position: int) -> str:
        label = self.index[position : position + 1].tolist()[0]
        return f"row {label!r}" + ("" if label == position else f" (at position {position})")

    def refuse(self, is_wrong: np.ndarray, name: str, problem: str) -> None:
        if not is_wrong.any():
            return
        position, found = int(is_wrong.argmax()), f"has no column {name!r}"
        if name in self:
            column = self.column(name)
            value = column.iloc[position : position + 1].tolist()[0]
            found = f"holds {value!r} in column {column.name!r}"
        more = f" In all, {n} rows have this fault." if (n := is_wrong.sum()) > 1 else ""
        raise ValueError(f"In `table`, {self.row(position)} {found}. {problem}{more}")
