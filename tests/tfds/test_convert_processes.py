"""convert on other processes: local workers, a killed run, and Beam."""

import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT
from tests.tfds.test_convert import contents, counting, numbers
from tfinputs import DataError, convert
from tfinputs.conversion import workers

OFFSET = 0
HAS_BEAM = importlib.util.find_spec("apache_beam") is not None


class Rows:
    """Importable by workers. It notes which processes read it."""

    def __init__(self, folder, broken=None):
        self.folder, self.broken = folder, broken

    def __len__(self):
        return 400

    def __getitem__(self, index):
        open(os.path.join(self.folder, f"reader-{os.getpid()}"), "w").close()
        print("noise on stdout", end="\r")
        if index == self.broken:
            raise ValueError("a bad row")
        return {"n": index + OFFSET, "x": np.float64(index) / 3}


def readers(folder):
    return {int(path.name.split("-")[1]) for path in folder.glob("reader-*")}


def unsampled():
    return int(np.setdiff1d(np.arange(400), tfinputs.sources.inference.sample_indices(400))[0])


def test_brief_work_starts_no_workers(tmp_path):
    convert(tfinputs.Indexable(Rows(str(tmp_path))), tmp_path / "x", shards=2)
    assert readers(tmp_path) == {os.getpid()}


@pytest.mark.slow
def test_workers_take_over_slow_work_and_write_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_BRIEF_SECONDS", 0)
    monkeypatch.setattr(workers, "_WARM_UP_SECONDS", 0)
    rows = tfinputs.Indexable(Rows(str(tmp_path)), resources=tfinputs.Resources(threads=2))
    source = rows.map(lambda row: {**row, "twice": 2 * row["n"]})
    convert(source, tmp_path / "one/x", shards=5, workers=1)
    convert(source, tmp_path / "two/x", shards=5)
    others = readers(tmp_path) - {os.getpid()}
    assert 1 <= len(others) <= 2 and not any(os.path.exists(f"/proc/{pid}") for pid in others)
    assert contents(tmp_path / "one/x") == contents(tmp_path / "two/x")


@pytest.mark.parametrize("reason", ["does not pickle", "too much in memory"])
def test_a_source_that_cannot_be_copied_stays_here(tmp_path, monkeypatch, caplog, reason):
    held = threading.Lock() if "pickle" in reason else bytes(2**20)
    monkeypatch.setattr(workers, "_MOST_BYTES", 2**19)
    convert(counting(4).map(lambda row: held and row), tmp_path, shards=2, workers=2)
    assert reason in caplog.text and sorted(numbers(tmp_path)) == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error(tmp_path):
    parent = os.getpid()
    source = counting(4).map(lambda row: row if os.getpid() == parent else os._exit(9))
    with pytest.raises(tfinputs.Error, match="worker process died"):
        convert(source, tmp_path, shards=2, workers=2)


@pytest.mark.slow
def test_an_error_in_a_worker_names_the_row(tmp_path):
    source = tfinputs.Indexable(Rows(str(tmp_path), broken=unsampled()))
    with pytest.raises(DataError, match=f"Item {unsampled()} .*a bad row"):
        convert(source, tmp_path / "x", shards=2, workers=2)


@pytest.mark.slow
def test_a_source_that_differs_in_another_process_stays_in_this_one(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(globals(), "OFFSET", 1000)
    convert(tfinputs.Indexable(Rows(str(tmp_path))), tmp_path / "x", shards=2, workers=2)
    assert "other values" in caplog.text
    assert sorted(numbers(tmp_path / "x")) == list(range(1000, 1400))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_command_leaves_no_worker_and_no_dataset_and_goes_on(tmp_path, stop):
    np.savez(tmp_path / "a.npz", n=np.arange(80_000))
    out = tmp_path / "killed/x"
    command = [sys.executable, "-m", "tfinputs", "convert", tmp_path / "a.npz", f"--out={out}"]
    command += ["--shards=40", "--workers=2"]
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, preexec_fn=listen) as process:
        while process.poll() is None and len(list(out.glob(".unfinished/*/*-of-*"))) < 2:
            time.sleep(0.01)
        process.send_signal(stop)
        said = process.communicate(timeout=30)[1]  # The pipe ends only when all workers have.
    assert stop == signal.SIGKILL or said == b""
    with pytest.raises(DataError, match="has not finished"):
        tfinputs.open(out)
    done = {path.name: path.stat().st_mtime_ns for path in out.glob(".unfinished/*/*-of-*")}
    assert 2 <= len(done) < 40
    convert(tfinputs.open(tmp_path / "a.npz"), out, shards=40, workers=1)
    assert {name: (out / name).stat().st_mtime_ns for name in done} == done
    converted, everything = tfinputs.TFDS(out), np.arange(80_000)
    np.testing.assert_equal(np.sort(converted.read(everything, everything)["n"]), everything)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_BEAM, reason="needs Apache Beam: pip install '.[beam]'")
def test_beam_writes_the_files_that_local_processes_write(tmp_path):
    from tfinputs.cli import main

    np.savez(tmp_path / "a.npz", n=np.arange(99), x=np.arange(99) / 3)
    for name, flag in [("local", "--workers=1"), ("beam", "--beam_options=")]:
        words = [str(tmp_path / "a.npz"), f"--out={tmp_path}/{name}/x", "--shards=4", flag]
        assert main.run(["convert", *words]) == 0
    stream = tfinputs.Generator(lambda: ({"n": n, "x": n / 3} for n in range(99)))
    options = ["--direct_num_workers=2", "--direct_running_mode=multi_threading"]
    convert(stream, tmp_path / "stream/x", shards=4, beam_options=options)
    for name in ("beam", "stream"):
        assert contents(tmp_path / name / "x") == contents(tmp_path / "local/x")
    broken = tfinputs.Indexable(Rows(str(tmp_path), broken=unsampled()))
    with pytest.raises(DataError, match="a bad row"):
        convert(broken, tmp_path / "broken", beam_options=[])


@pytest.mark.skipif(HAS_BEAM, reason="Apache Beam is installed")
def test_without_beam_the_error_names_the_extra(tmp_path):
    with pytest.raises(tfinputs.Error, match=r"pip install '.\[beam\]'"):
        convert(counting(), tmp_path, beam_options=[])
