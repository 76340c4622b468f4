"""A user's own format, through public members alone: the shared index, streams and `check`."""

import dataclasses
import itertools
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tfinputs.checks import unwritten
from tfinputs.checks.report import Report
from tfinputs.reading import streamed
from tfinputs.storage import index_staleness


class Numbers(tfinputs.Source):
    """Text files with a number on each line. `scans` has the files that had to be counted."""

    def __init__(self, folder, record_bytes=None):
        self.files, self.record_bytes, self.scans = sorted(folder.glob("*.txt")), record_bytes, []
        self.shared = tfinputs.Index(self.files)
        found = zip(self.files, self.shared.find("line-counts-v1"), strict=True)
        self.counts = [int(known["lines"]) if known else self.count(file) for file, known in found]

    def count(self, file):
        self.scans.append(file.name)
        return len(file.read_text().split())

    @property
    def spec(self):
        return {"x": tfinputs.Feature((), np.int64)}

    def __len__(self):
        return sum(self.counts)

    def read(self, indices, seeds):
        return {"x": np.concatenate([np.loadtxt(file, np.int64) for file in self.files])[indices]}

    def shared_index(self):
        return self.shared

    def index_sections(self):
        for number, file in enumerate(self.files):
            yield "line-counts-v1", {"lines": np.array(self.count(file))}, number

    def unwritten_rows(self):
        return [
            (0, f"{file.name} is all zeros") for file in self.files if not np.loadtxt(file).any()
        ]

    def stream_parts(self):
        return NumberFiles(self.files, self.counts, self.record_bytes)


@dataclasses.dataclass
class NumberFiles(tfinputs.Parts):
    files: list
    lines: list
    record_bytes: int | None = None

    @property
    def sizes(self):
        return [file.stat().st_size for file in self.files]

    def counts(self, parts):
        return [self.lines[part] for part in parts]

    def rows(self, part, skip, take):
        lines = tf.data.TextLineDataset(tf.gather(list(map(str, self.files)), part))
        lines = lines.enumerate().skip(skip).take(take).batch(64)
        return lines.map(lambda place, record: {"record": record, "_place": place})

    def parse(self, rows):
        return {"x": tf.strings.to_number(rows["record"], tf.int64)}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, numbers in {"a": range(100), "b": range(100, 300)}.items():
        np.savetxt(folder / f"{name}.txt", numbers, "%d")
    return folder


def test_its_index_spares_a_copy_the_scan_of_each_unchanged_file(folder, tmp_path):
    assert tfinputs.index(Numbers(folder)) == str(folder / "tfinputs.index")
    shutil.copytree(folder, copy := tmp_path / "copy")
    assert (len(source := Numbers(copy)), source.scans) == (300, [])
    np.savetxt(copy / "b.txt", range(10**6, 10**6 + 100), "%d")  # As many bytes as before.
    assert (len(source := Numbers(copy)), source.scans) == (200, ["b.txt"])


def test_its_index_is_not_trusted_for_a_copy_that_was_only_probed(folder, tmp_path, monkeypatch):
    (folder / "c.txt").write_text("1 1\n" * 10_000)
    tfinputs.index(Numbers(folder))
    shutil.copytree(folder, copy := tmp_path / "copy")
    (copy / "c.txt").write_text("1 1\n" * 500 + "111\n" + "1 1\n" * 9_499)  # Between two probes.
    monkeypatch.setattr(index_staleness, "_SUMMED_BYTES", 0)  # As for a large copy.
    assert len(Numbers(copy)) == 300 + 19_999


def test_its_short_records_shuffle_in_bulk_and_in_the_same_order(folder, monkeypatch):
    def order(record_bytes):
        source = Numbers(folder, record_bytes)
        train = tfinputs.InputFn(
            source, batch_size=50, training=True, read="streamed", shuffle_buffer_size=90
        )
        return [x for batch in itertools.islice(train.numpy(), 9) for x in batch["x"].tolist()]

    with monkeypatch.context() as patch:
        patch.setattr(streamed, "shuffled_in_bulk", None)
        singly = order(None)
        with pytest.raises(TypeError):
            order(4)
    assert order(4) == singly
    assert sorted(singly[:300]) == list(range(300)) != singly[:300]


def test_check_reports_its_unwritten_rows(folder):
    np.savetxt(folder / "c.txt", [0, 0], "%d")
    unwritten.report(Numbers(folder).select(range(301)), report := Report())
    assert "c.txt is all zeros" in str(report.findings)
