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


@pytest.mark.slow
def test_fashion_mnist_trains_from_every_format():
    if not fashion_mnist.DEBIAN_FOLDER.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    result = python("examples/fashion_mnist.py")
    found = re.findall(r"(\w+): test accuracy ([\d.]+)% on ([\d,]+) examples", result.stdout)
    assert [name for name, _, _ in found] == ["HDF5", "TFRecords", "TFDS"], result.stderr
    assert all(float(accuracy) > 85 and count == "10,000" for _, accuracy, count in found)
