"""A PEtab problem for a bare clone: a kinase cascade, at four doses, with made-up data."""

from itertools import product
from pathlib import Path

import libsbml
import numpy as np
import pandas as pd
import yaml

TIERS, DOSES, TIMES = 5, (0.03, 0.1, 0.3, 1.0), (1, 2, 5, 10, 20, 40)


def _network() -> tuple[libsbml.SBMLDocument, dict[str, float]]:
    """In each tier the kinase above binds its substrate fast, and turns it on slowly."""
    model = (document := libsbml.SBMLDocument(2, 4)).createModel("cascade")
    cell = model.createCompartment()
    cell.setId("cell")
    cell.setSize(1)
    amounts, rates = {"on0": 0.0}, {}
    for i in range(1, TIERS + 1):
        kinase, off, bound, on = f"on{i - 1}", f"off{i}", f"bound{i}", f"on{i}"
        amounts |= {off: 1.0, bound: 0.0, on: 0.0}
        for name, rate, reactants, products in [
            (f"bind{i}", 1000.0, [kinase, off], [bound]),
            (f"part{i}", 2000.0, [bound], [kinase, off]),
            (f"fire{i}", 2.0, [bound], [kinase, on]),
            (f"fade{i}", 0.2, [on], [off]),
        ]:
            rates[name], reaction = rate, model.createReaction()
            reaction.setId(f"{name}_reaction")
            for species in reactants:
                reaction.createReactant().setSpecies(species)
            for species in products:
                reaction.createProduct().setSpecies(species)
            reaction.createKineticLaw().setFormula(" * ".join([name, *reactants]))
    for name, amount in amounts.items():
        (species := model.createSpecies()).setId(name)
        species.setCompartment("cell")
        species.setInitialConcentration(amount)
    for name, rate in rates.items():
        (parameter := model.createParameter()).setId(name)
        parameter.setValue(rate)
    return document, rates


def write(folder: Path) -> None:
    folder = folder / "Cascade"
    folder.mkdir(parents=True, exist_ok=True)
    document, rates = _network()
    libsbml.writeSBML(document, str(folder / "model.xml"))
    rng, tiers = np.random.default_rng(0), range(1, TIERS + 1)
    tables = {
        "parameter": pd.DataFrame({"parameterId": [*rates], "nominalValue": rates.values()}).assign(
            parameterScale="log10", lowerBound=1e-3, upperBound=1e5, estimate=1
        ),
        "condition": pd.DataFrame({"conditionId": ["a", "b", "c", "d"], "on0": DOSES}),
        "observable": pd.DataFrame(
            [(f"tier{i}", f"on{i}", 0.1) for i in tiers],
            columns=["observableId", "observableFormula", "noiseFormula"],
        ),
        "measurement": pd.DataFrame(
            [(f"tier{i}", *rest, rng.random()) for i, *rest in product(tiers, "abcd", TIMES)],
            columns=["observableId", "simulationConditionId", "time", "measurement"],
        ),
    }
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.tsv", sep="\t", index=False)
    files = {f"{name}_files": [f"{name}.tsv"] for name in tables if name != "parameter"}
    problem = {**files, "sbml_files": ["model.xml"]}
    description = {"format_version": 1, "parameter_file": "parameter.tsv", "problems": [problem]}
    (folder / "Cascade.yaml").write_text(yaml.safe_dump(description))
