"""`tfinputs prepare --file_format`."""

import numpy as np
import tensorflow_datasets as tfds

import tfinputs
from tests.cli.support import tfinputs_command


class ThreeNumbers(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({"n": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return ((n, {"n": n}) for n in range(3))


def test_a_dataset_is_prepared_in_the_format_asked_for_or_refused(tmp_path):
    def prepare(*flags):
        return tfinputs_command("prepare", "three_numbers", f"--data_dir={tmp_path}", *flags)

    assert "'tfrecord'" in prepare("--file_format=parquet").error
    assert prepare("--file_format=array_record").status == 0
    assert len(list(tmp_path.glob("three_numbers/1.0.0/*-train.array_record-*"))) == 1
    assert sorted(row["n"] for row in tfinputs.TFDS(tmp_path / "three_numbers")) == [0, 1, 2]
    assert prepare().status == prepare("--file_format=array_record").status == 0
    assert "as array_record already" in prepare("--file_format=tfrecord").error
