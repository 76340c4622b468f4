"""The docs are the contract, so every public name must be in them."""

import importlib
import pkgutil
import re

import pytest

import tfinputs.recipes
from tests.helpers import ROOT

RECIPES = [found.name for found in pkgutil.iter_modules(tfinputs.recipes.__path__) if found.ispkg]
MODULES = [
    "tfinputs",
    "tfinputs.hashing",
    "tfinputs.ops",
    *(f"tfinputs.recipes.{name}" for name in RECIPES),
]


def documented_names():
    """Returns each word that the docs show as code. Prose and hidden setup do not count."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    text = re.sub(r"(?s)<!--.*?-->", "", "\n".join(page.read_text("utf-8") for page in pages))
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))))


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_exists_and_is_documented(name):
    module = importlib.import_module(name)
    assert [public for public in module.__all__ if not hasattr(module, public)] == []
    assert set(module.__all__) - documented_names() == set(), "Document these, or hide them."
