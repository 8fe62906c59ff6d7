"""Imports point one way: commands → runs, callbacks → tasks, data → nets, recipe, checks."""

import ast
import sys
from importlib.util import resolve_name

import pytest

from tests.conftest import ROOT

MAY_IMPORT = {
    "checks": set(),
    "recipe": {"errors"},
    "nets": {"errors", "recipe"},
    "data": {"errors", "checks", "recipe", "nets"},
    "tasks": {"errors", "checks", "recipe", "nets", "data"},
    "callbacks": {"errors", "checks", "recipe", "nets", "data", "tasks"},
    "runs": {"errors", "checks", "recipe", "nets", "data", "tasks", "callbacks", "__version__"},
}


def imports_of(layer):
    """Each file with each name that it imports, as written and in full."""
    for path in sorted((ROOT / "src" / layer).rglob("*.py")):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                source = (
                    "." * node.level + (f"{node.module}." if node.module else "")
                    if hasattr(node, "level")
                    else ""
                )
                for alias in node.names:
                    yield (
                        path.name,
                        source + alias.name,
                        resolve_name(source + alias.name, package).split("."),
                    )


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_none_above_it(layer):
    known = {*MAY_IMPORT, "commands", "train", "launcher"}  # a package of your own is left alone
    used = {(file, name[1]) for file, _, name in imports_of(layer) if name[0] == "src" and len(name) > 1}
    assert {(file, other) for file, other in used if other in known - MAY_IMPORT[layer] - {layer}} == set()


@pytest.mark.parametrize("layer", ["nets", "recipe"])
def test_nets_know_nothing_of_lightning(layer):
    packages = {name[0] for _, _, name in imports_of(layer)}
    assert "torch" in packages and not packages & {"lightning", "pytorch_lightning"}


def test_checks_can_be_copied_alone():
    absolute = {name[0] for _, written, name in imports_of("checks") if not written.startswith(".")}
    assert absolute - set(sys.stdlib_module_names) == {"torch", "numpy"}  # and NumPy only if it is there
