import ast
from collections import defaultdict
from pathlib import Path

import pymc_probnum


def test_no_two_classes_share_a_name():
    root, homes = Path(pymc_probnum.__file__).parent, defaultdict(list)
    for file in root.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(file.relative_to(root)))
    assert "ODE" in homes
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
