"""A change to one area of clauses stays in that area's folder."""

import ast
from pathlib import Path

import pytest

import trainconform

ROOT = Path(trainconform.__file__).parent
AREAS = sorted(path.parent.name for path in ROOT.glob("clauses/*/__init__.py"))


def imports(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    return {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}


def imports_under(folder):
    return {name for path in (ROOT / folder).rglob("*.py") for name in imports(path)}


@pytest.mark.parametrize("area", AREAS)
def test_no_area_imports_another(area):
    names = [name for name in imports_under(f"clauses/{area}") if name.startswith("trainconform.clauses.")]
    assert [name for name in names if name.split(".")[2] != area] == []


def test_no_shared_scenario_serves_one_area_alone():
    users = {folder: imports_under(folder) for folder in ["scenarios", *(f"clauses/{a}" for a in AREAS)]}
    for path in ROOT.glob("scenarios/**/[!_]*.py"):
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        found = [user for user in users if any(f"{name}.".startswith(f"{module}.") for name in users[user])]
        assert len(found) > 1 or found == ["scenarios"], f"{module} is used only by {found}"
