"""Has the `petab` library load a problem's files, and passes them to their version's reader."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import petab
import petab.v1
from petab.versions import get_major_version

from pymc_probnum.petab.network import unsupported
from pymc_probnum.petab.problem import PetabProblem

from .sbml import read_sbml
from .version1 import read_version1
from .version2 import read_version2

_ID_COLUMNS = {
    "measurement": "observableId",
    **{table: f"{table}Id" for table in ("parameter", "condition", "experiment", "observable")},
}


def loaded_problem(source: Any) -> PetabProblem:
    problem = _loaded(Path(source)) if isinstance(source, str | os.PathLike) else source
    if isinstance(problem, petab.v1.Problem):
        _refuse_extensions(problem.extensions_config)
        if problem.mapping_df is not None:
            raise unsupported("The problem has a mapping table in version 1", "Use version 2.")
        return read_version1(problem, read_sbml(_sbml([problem.model] * bool(problem.model)), {}))
    if isinstance(problem, petab.v2.Problem):
        _refuse_extensions(problem.config and problem.config.extensions)
        aliases = {
            x.model_id: x.petab_id for x in problem.mappings if x.model_id not in (None, x.petab_id)
        }
        return read_version2(problem, read_sbml(_sbml(problem.models), aliases))
    raise TypeError(
        f"`problem` is a {type(problem).__name__}, but the path of a PEtab YAML file is needed, or "
        "a petab.v1.Problem or petab.v2.Problem."
    )


def _loaded(path: Path) -> Any:
    if path.is_dir():
        files = sorted([*path.glob("*.yaml"), *path.glob("*.yml")])
        if len(files) != 1:
            raise ValueError(
                f"The folder {path} has the YAML files {[x.name for x in files]}. Pass the path of "
                "the one that lists the problem's files."
            )
        path = files[0]
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    config = petab.v1.yaml.load_yaml(path) if is_yaml else None
    if not isinstance(config, dict) or "format_version" not in config:
        raise ValueError(
            f"{path} is no PEtab problem. Pass the YAML file that has a format_version and lists "
            "the model and the tables."
        )
    _refuse_extensions(config.get("extensions"))
    is_version1 = get_major_version(config) == 1
    for part in [config, *(config.get("problems") or ())]:
        for table in _ID_COLUMNS:
            for file in np.ravel(part.get(f"{table}_files") or part.get(f"{table}_file") or []):
                _check_table(path.parent / file, _ID_COLUMNS[table], is_version1)
    try:
        version = petab.v1 if is_version1 else petab.v2
        return version.Problem.from_yaml(config, base_path=str(path.parent))
    except KeyError as error:
        raise ValueError(f"The files of {path} lack a column or a key: {error}.") from error
    except (AssertionError, ValueError) as error:
        raise ValueError(f"The files of {path} are not valid PEtab. {error!r}") from error


def _check_table(path: Path, id_column: str, allows_empty_rows: bool) -> None:
    """The library would not say which file is at fault, and drops some rows that have no id."""
    try:
        table = pd.read_csv(path, sep="\t")
    except ValueError as error:
        raise ValueError(f"{path} is no table of UTF-8 text with tabs. {error}") from None
    if id_column not in table:
        raise ValueError(
            f"{path} has the columns {[*table.columns]}, but lacks {id_column}. Columns are named "
            "in the first line, with tabs between them."
        )
    table = table.dropna(how="all") if allows_empty_rows else table
    if len(gaps := table.index[table[id_column].isna()]):
        raise ValueError(f"Row {gaps[0] + 1} of {path} has no {id_column}.")


def _refuse_extensions(extensions: Any) -> None:
    for name in extensions or ():
        raise unsupported(f"The problem uses the PEtab extension `{name}`")


def _sbml(models: list[Any]) -> Any:
    if not models:
        raise ValueError("The problem has no model.")
    if len(models) > 1:
        raise unsupported(f"The problem has {len(models)} models", "Make a problem for each.")
    if models[0].type_id != "sbml":
        raise unsupported(f"The model is written in {models[0].type_id}", "Export it as SBML.")
    return models[0].sbml_model
