"""Imports point one way."""

import ast
import graphlib

from tests.helpers import ROOT

# A module or folder may import only from the lines above its own.
LAYERS = [
    "account errors hashing _process _quiet",
    "spec resources schedules _tf _workers",
    "meter order share dense",
    "storage",
    "plan ragged sources ops",
    "buckets push_down transform",
    "reading value_ranges",
    "pipeline unlabelled",
    "callers",
    "description batches jax_feed keras_feed",
    "resume",
    "estimator_feed",
    "input_fn",
    "remedies conversion detect preparing",
    "timing checks recipes",
    "config",
    "cli",
    "__init__ __main__",
]
LAYER = {part: number for number, line in enumerate(LAYERS) for part in line.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "tfinputs").rglob("*.py")
}


def imported(node, lazy):
    """Yields the modules of ours that running `node` imports; with `lazy`, in functions too."""
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            name = f"{node.module}.{alias.name}"
            yield name if name in MODULES else node.module
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif lazy or not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, lazy)


def imports(lazy):
    """Returns what each module imports, but for `tfinputs` itself, which loads names on demand."""
    return {
        name: set(imported(ast.parse(path.read_text("utf-8")), lazy))
        & MODULES.keys() - {"tfinputs"}
        for name, path in MODULES.items()
    }


def part(module):
    return [*module.split("."), "__init__"][1]


def test_each_part_imports_only_from_the_layers_above_it():
    assert {part(module) for module in MODULES} <= LAYER.keys()
    upwards = [
        (module, other)
        for module, others in imports(lazy=True).items()
        for other in others
        if part(other) != part(module) and LAYER[part(other)] >= LAYER[part(module)]
    ]
    assert not upwards


def test_no_modules_import_each_other_in_a_circle():
    graph = imports(lazy=True)
    # The methods of Source that make derived sources import them when they are called.
    graph["tfinputs.sources.base"] = imports(lazy=False)["tfinputs.sources.base"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()
