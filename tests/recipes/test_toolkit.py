"""Recipes are built from public names and the toolkit alone."""

import ast
import functools
import importlib
import re

import pytest

import tfinputs
from tests.helpers import ROOT
from tfinputs.recipes import toolkit

PACKAGE = ROOT / "tfinputs"
RECIPES = sorted(set(PACKAGE.glob("recipes/**/*.py")) - {PACKAGE / "recipes/toolkit.py"})
CORE = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "recipes" not in path.parents]


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def nodes(*paths):
    return [node for path in paths for node in nodes_of(path)]


def imports(*paths):
    for node in nodes(*paths):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private(names):
    return {name for name in names if re.match("_[^_]", name)}


def members(body):
    """Returns the names that a class or module defines, and the attributes that it assigns."""
    for statement in body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            yield statement.name
        for node in ast.walk(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                yield getattr(node, "attr", None) or getattr(node, "id", "")


def test_recipes_import_only_public_names_and_the_toolkit():
    public = "|".join(tfinputs.__all__)
    allowed = re.compile(rf"tfinputs(\.({public})|\.recipes\..+)?")
    ours = {name for name in imports(*RECIPES) if name.startswith("tfinputs")}
    assert "tfinputs.recipes.toolkit.check_int" in ours
    assert {name for name in ours if not allowed.fullmatch(name)} == set()


def test_the_toolkit_lists_what_recipes_use_and_no_more():
    used = {name.rpartition(".")[2] for name in imports(*RECIPES) if ".toolkit." in name}
    offered = {name for name in vars(toolkit) if not name.startswith("_")}
    assert offered - {"annotations", *tfinputs.__all__} == used
    assert used <= set(re.findall(r"\w+", toolkit.__doc__))


@pytest.mark.parametrize("recipe", ["factors", "gan", "grounding", "streams", "video"])
def test_a_recipe_touches_no_private_member_of_the_core(recipe):
    found = nodes(*PACKAGE.glob(f"recipes/{recipe}/*.py"))
    own = {name for node in found if isinstance(node, ast.Module) for name in members(node.body)}
    own |= {node.name for node in found if isinstance(node, ast.FunctionDef)}
    used = private(node.attr for node in found if isinstance(node, ast.Attribute))
    assert used - own <= {"_asdict", "_replace"}  # Those are public members of named tuples.

    for path in PACKAGE.glob(f"recipes/{recipe}/[a-z]*.py"):
        module = importlib.import_module(f"tfinputs.recipes.{recipe}.{path.stem}")
        for node in filter(lambda node: isinstance(node, ast.ClassDef), nodes(path)):
            bases = getattr(module, node.name).__mro__
            core = [base for base in bases if re.match(r"tfinputs\.(?!recipes)", base.__module__)]
            inherited = private(name for base in core for name in dir(base))
            assert inherited.isdisjoint(members(node.body)), node.name


def test_no_file_of_a_recipe_has_a_private_name():
    assert private(path.name for path in RECIPES) == set()


def test_the_core_imports_no_recipe():
    suspects = [path for path in CORE if "recipes" in path.read_text("utf-8")]
    assert [name for name in imports(*suspects) if name.startswith("tfinputs.recipes.")] == []
