import numpy as np
import pytest

from tests.cli.support import images, tfinputs_command, write_hdf5, write_records
from tfinputs._tf import tf

QUICK = "--seconds=0.05"


def test_reports_each_stage_and_whether_the_accelerator_waits(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", image=images(100))
    op = "ops=[{type='Cast', key='image', dtype='float32'}]"
    words = ["bench", path, QUICK, "--set", op, "--batch_size=32", "--hosts=4"]
    report = tfinputs_command(*words, "--json", "--step_time=1e-9").json
    assert list(report["stage_seconds_per_batch"]) == ["read", "Cast"]
    assert report["examples_per_second"] == pytest.approx(8 * report["steps_per_second"])
    assert report["accelerator_waits"] and report["idle_fraction"] > 0.99
    assert report["peak_memory_bytes"] > 10**8 and report["first_batch_seconds"] > 0
    assert "would not wait" in tfinputs_command(*words, "--step_time=1000").out


@pytest.mark.slow
def test_streamed_evaluation_and_buckets(tmp_path):
    path = write_records(tmp_path / "a", [{"ids": np.arange(i % 4 + 1)} for i in range(20)])
    streamed = ["--set=input.read=streamed", "--set=input.training=false"]
    report = tfinputs_command("bench", path, QUICK, "--json", *streamed).json
    assert (report["mode"], list(report["stage_seconds_per_batch"])) == ("eval", ["read", "decode"])
    buckets = "--set=input.buckets={lengths=[2, 4], batch_sizes=[4, 2]}"
    report = tfinputs_command("bench", path, QUICK, "--json", buckets).json
    assert 2 <= round(report["examples_per_second"] / report["steps_per_second"], 6) <= 4


@pytest.mark.parametrize("training", ["true", "false"])
@pytest.mark.slow
def test_ops_that_depend_on_earlier_ones_are_timed_and_checked(tmp_path, training):
    photos = [tf.io.encode_jpeg(images(1, (20 + n, 30, 3))[0]).numpy() for n in range(5)]
    path = write_records(tmp_path / "a", [{"x": photo} for photo in photos])
    steps = ["DecodeImage', key='x'", "RandomResizedCrop', keys='x', size=8"]
    steps += ["Rescale', key='x', low=0, high=1", "ColorJitter', key='x', brightness=0.1"]
    settings = [f"--set=ops.{place}={{type='{step}}}" for place, step in enumerate(steps)]
    words = (path, *settings, f"--set=input.training={training}", "--batch_size=4", "--json")
    report = tfinputs_command("bench", *words, "--seconds=0.05").json
    assert ("ColorJitter" in str(report["stage_seconds_per_batch"])) == (training == "true")
    assert tfinputs_command("check", *words).json["findings"] == []
