import ast
import re
import subprocess
import sys

import pytest

from examples import fashion_mnist
from tests.helpers import ROOT


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=300)


def test_without_tensorflow_sources_work_and_the_error_names_the_command():
    code = (
        "import sys; sys.modules['tensorflow'] = None; import tfinputs; tfinputs.HDF5;"
        "source = tfinputs.Arrays({'x': [4, 5]}); print(source[1]['x']); tfinputs.InputFn(source)"
    )
    result = python("-c", code)
    assert result.stdout == "5\n"
    assert "Error: TensorFlow is not installed" in result.stderr
    assert "pip install '.[tensorflow]'" in result.stderr


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("importers", "forbidden"),
    [
        ("sources/**/*.py", r"tfinputs\.(input_fn|recipes|cli|config|share|plan|reading)\b"),
        ("ops/*.py", r"tfinputs\.(input_fn|recipes|cli|config|share|plan|reading)\b"),
        ("storage/*.py", r"tfinputs\.(sources|ops|input_fn)\b"),
        ("input_fn.py", r"tfinputs\.(recipes|cli|config|sources\.(hdf5|tfrecord|tfds|t2t))\b"),
        ("order.py", r"tensorflow|tfinputs\.(_tf|sources|storage)\b"),
        ("recipes/**/*.py", r"tfinputs\.(cli|config|order|plan|share|reading|finish|buckets)\b"),
        ("**/*.py", r"tensorflow(\.|_)estimator"),
    ],
)
def test_imports_point_one_way(importers, forbidden):
    paths = list((ROOT / "tfinputs").glob(importers))
    wrong = [(p.name, m) for p in paths for m in imported_modules(p) if re.match(forbidden, m)]
    assert paths
    assert not wrong


@pytest.mark.slow
def test_fashion_mnist_trains_from_every_format():
    if not fashion_mnist.DEBIAN_FOLDER.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    result = python("examples/fashion_mnist.py")
    found = re.findall(r"(\w+): test accuracy ([\d.]+)% on ([\d,]+) examples", result.stdout)
    assert [name for name, _, _ in found] == ["HDF5", "TFRecords", "TFDS"], result.stderr
    assert all(float(accuracy) > 85 and count == "10,000" for _, accuracy, count in found)
