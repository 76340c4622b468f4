"""Keras on several devices and processes, on JAX, and through a real kill."""

import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import tfinputs
from examples import fashion_mnist
from tests.helpers import ROOT, take
from tests.jobs.support import say
from tfinputs._tf import tf

pytestmark = pytest.mark.slow

ON_JAX = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}


def needs_keras(major):
    if int(tf.keras.__version__[0] if hasattr(tf.keras, "__version__") else 2) != major:
        pytest.skip(f"needs Keras {major}")


def score_and_train(model, dataset):
    """Returns the scores of `identity`, and its weight after two calls of `fit`."""
    scores = model.evaluate(dataset("eval"), steps=2, verbose=0)
    train = dataset("train")
    for _ in range(2):
        model.fit(train, steps_per_epoch=2, shuffle=False, verbose=0)
    return scores, model.get_weights()[0].item()


def assert_equals_one_device(scores, weight):
    from tests.jobs.test_keras import FIVE

    expected = 1.0
    for batch in take(tfinputs.InputFn(FIVE, batch_size=4, training=True).numpy(), 4):
        expected -= 0.01 * 2 * expected * np.mean(batch["x"] ** 2)
    assert scores == pytest.approx([11, 3])
    assert weight == pytest.approx(expected)


def under_strategy(by_function, strategy=None):
    from tests.jobs.test_keras import FIVE, identity

    strategy = strategy or tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(2)])
    both = tfinputs.InputFn(FIVE, batch_size=4, label="y")
    with strategy.scope():
        model = identity(**{"weighted_metrics" if by_function else "metrics": ["mae"]})

    def dataset(mode):
        if not by_function:
            return both.keras(mode=mode, model=model if mode == "train" else None)
        return strategy.distribute_datasets_from_function(
            lambda context: both.keras(mode=mode, model=model, input_context=context)
        )

    return score_and_train(model, dataset)


@pytest.mark.parametrize("by_function", [False, True])
def test_mirrored_keras_equals_one_device(on_eight_devices, by_function):
    assert_equals_one_device(*on_eight_devices(under_strategy, by_function))


def worker(index):
    from tests.jobs import programs

    strategy = programs._strategy(index, 2)
    for by_function in (False, True):
        say(result=under_strategy(by_function, strategy))
    sys.stdin.read()


@pytest.mark.estimator  # For TensorFlow 2.15's Keras: Keras 3 fails on several workers.
def test_keras_on_two_workers_equals_one_device(start_confined):
    needs_keras(2)
    for process in [start_confined(worker, index) for index in (0, 1)] * 2:
        assert_equals_one_device(*process.hear()["result"])


def jax_process(rank):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize("127.0.0.1:7070", 2, rank, cluster_detection_method="deactivate")
    import keras

    from tests.jobs.test_keras import FIVE, identity

    class Noting:
        """The rows of FIVE, which notes those that are read."""

        read = set()  # noqa: RUF012

        def __len__(self):
            return len(FIVE)

        def __getitem__(self, index):
            self.read.add(int(index))
            return FIVE[index]

    both = tfinputs.InputFn(tfinputs.Indexable(Noting()), batch_size=4, label="y")
    for auto_shard in (True, False):
        distribution = keras.distribution.DataParallel(auto_shard_dataset=auto_shard)
        keras.distribution.set_distribution(distribution)
        model = identity(weighted_metrics=["mae"])
        Noting.read.clear()
        model.evaluate(both.keras(mode="eval", model=model), verbose=0)
        read = sorted(Noting.read)
        result = score_and_train(model, lambda mode, m=model: both.keras(mode=mode, model=m))
        say(read=read, result=result)
    sys.stdin.read()


def test_keras_distribution_reads_only_each_share_and_equals_one_device(start_confined):
    needs_keras(3)
    processes = [start_confined(jax_process, rank, environment=ON_JAX) for rank in (0, 1)]
    for process, share in [*zip(processes, ([0, 1, 4], [2, 3, 4]), strict=True)] * 2:
        message = process.hear()
        assert message["read"] == share
        assert_equals_one_device(*message["result"])


def test_the_quick_tests_pass_on_the_jax_back_end():
    needs_keras(3)
    files = [f"tests/jobs/test_{name}.py" for name in ("keras", "keras_fit", "unlabelled")]
    command, environment = [sys.executable, "-m", "pytest", "-q", *files], os.environ | ON_JAX
    result = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout[-6000:]


def test_the_fashion_mnist_job_is_killed_resumed_and_evaluated_exactly(tmp_path):
    if not fashion_mnist.DEBIAN_FOLDER.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    script = [sys.executable, "-u", "examples/fashion_mnist.py", "--formats=HDF5"]
    command, folder = [*script, f"--data_dir={tmp_path}"], tmp_path / "fashion_mnist_hdf5"

    def finish():
        output = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, check=True)
        path = shutil.move(folder / "model.keras", tmp_path / "done.keras")
        return output.stdout, tf.keras.models.load_model(path).get_weights()

    with subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE) as job:
        assert any(line.startswith("Epoch 3/4") for line in job.stdout)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    output, weights = finish()
    assert re.findall(r"Epoch (\d)/4", output) == ["3", "4"]
    whole_output, whole_weights = finish()
    assert "Epoch 1/4" in whole_output
    np.testing.assert_equal(weights, whole_weights)

    images, labels = fashion_mnist.load("test")
    hidden = np.maximum((images.reshape(-1, 784) / 127.5 - 1) @ weights[0] + weights[1], 0)
    accuracy = np.mean((hidden @ weights[2] + weights[3]).argmax(axis=1) == labels)
    assert accuracy > 0.85 and f"accuracy {accuracy:.2%} on 10,000 examples" in output


def test_the_demo_reports_a_full_disk_and_then_runs_again(tmp_path):
    from tests.writing.support import room_for

    command = [sys.executable, "-m", "tfinputs", "demo", "--steps=2", f"--out={tmp_path}"]
    with room_for(100_000):
        result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert result.returncode > 0 and "Cannot write" in result.stderr
    assert "Traceback" not in result.stderr and not list(tmp_path.iterdir())
    subprocess.run(command, cwd=ROOT, check=True)
    (tmp_path / "model.keras").unlink()  # As if the disk had filled only at this last file.
    subprocess.run(command, cwd=ROOT, check=True)
    assert sorted(os.listdir(tmp_path)) == ["input_state.json", "model.keras", "sprites.h5"]
