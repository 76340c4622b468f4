import concurrent.futures
import io
import os
import signal
import socket
import subprocess
import sys

import pytest
import tensorflow_datasets as tfds

import tfinputs
from tests.helpers import ROOT
from tests.t2t import made
from tfinputs import preparing
from tfinputs.cli import main
from tfinputs.recipes import streams

NAME = "streams_digits/full"


class StreamsByHand(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Ask for words.txt."

    def _info(self):
        features = tfds.features.FeaturesDict({"word": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"test": self._generate_examples(dl_manager.manual_dir / "words.txt")}

    def _generate_examples(self, path):
        return ((word, {"word": word}) for word in path.read_text().split())


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TFDS_DATA_DIR")
    return tmp_path


def test_a_given_folder_is_only_expanded_and_reading_it_prints_the_command(home, server):
    before = server.requests
    assert streams.download_and_prepare(NAME, "~/data") == f"{home}/data"
    with pytest.raises(
        tfinputs.DataError, match=f"prepare --dataset_name={NAME} --data_dir={home}"
    ):
        streams.inputs(1, NAME, "~/data")
    with pytest.raises(tfinputs.DataError, match="prepare --dataset_name=t2t_toy --data_dir="):
        streams.inputs(1, "t2t_toy", "~/data")
    assert server.requests == before
    assert not list(home.iterdir())


def test_without_a_folder_it_is_prepared_at_home_and_only_once(home, server):
    before = server.requests
    assert streams.download_and_prepare(NAME, None) == f"{home}/tensorflow_datasets/"
    assert streams.download_and_prepare(NAME, "") == f"{home}/tensorflow_datasets/"
    assert server.requests == before + 1
    assert any((home / "tensorflow_datasets" / "download").iterdir())
    assert len(tfinputs.TFDS(NAME, split="validation")) == 3


def test_a_problem_has_a_subfolder_of_the_default_folder(home, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(home / "a"))
    for split in ("train", "dev"):
        made.write(home / "a" / "t2t_toy", "toy", split, [made.pair(0, 2, 2)])
    assert streams.download_and_prepare("t2t_toy", None) == f"{home}/a/t2t_toy"
    assert [path.name for path in home.iterdir()] == ["a"]


def test_the_command_takes_a_flag_file_and_prints_only_the_folder(home, server, capsys):
    flags = f"--dataset_name={NAME}\n--data_dir=~/b\n--download_dir={home}/fetched\n"
    (home / "flags").write_text(flags)
    assert main.run(["prepare", f"--flagfile={home}/flags"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{home}/b\n"
    assert "%|" not in printed.err
    assert sorted(path.name for path in home.iterdir()) == ["b", "fetched", "flags"]
    assert len(tfinputs.TFDS(NAME, data_dir=home / "b")) == 4
    assert main.run(["prepare"]) == 1
    assert "Name one dataset" in capsys.readouterr().err


def test_progress_is_shown_on_a_terminal(tmp_path, server, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    streams.prepare(NAME, data_dir=tmp_path)
    assert "Dl Completed" in terminal.getvalue()


def test_manual_files_are_asked_for_and_then_used(tmp_path, capsys):
    command = ["prepare", "--dataset_name=streams_by_hand", f"--data_dir={tmp_path}/data"]
    assert main.run(command) == 1
    assert "Ask for words.txt. Download the files yourself" in capsys.readouterr().err
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "words.txt").write_text("one two")
    assert main.run([*command, f"--manual_dir={tmp_path}/mine", f"--imports={__name__}"]) == 0
    source = tfinputs.TFDS("streams_by_hand", split="test", data_dir=tmp_path / "data")
    assert sorted(example["word"] for example in source) == [b"one", b"two"]
    with pytest.raises(tfinputs.Error, match="'train'"):
        streams.train_and_eval_dataset("streams_by_hand", tmp_path / "data")


def test_an_interrupted_run_is_finished_without_downloading_again(
    tmp_path, server, builder, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "fail_at", 2)
        streams.prepare(NAME, data_dir=tmp_path)
    with pytest.raises(tfinputs.DataError, match="is not prepared"):
        tfinputs.TFDS(NAME, data_dir=tmp_path)
    # What a kill leaves, which gives no chance to clean up.
    (tmp_path / NAME / "incomplete.ABC123_1.0.0").mkdir(parents=True)
    (tmp_path / NAME / "1.0.0").mkdir()
    (tmp_path / NAME / "1.0.0.incomplete_mine").mkdir()
    before = server.requests
    streams.prepare(NAME, data_dir=tmp_path)
    assert server.requests == before
    assert sorted(os.listdir(tmp_path / NAME)) == ["1.0.0", "1.0.0.incomplete_mine"]
    assert len(tfinputs.TFDS(NAME, data_dir=tmp_path)) == 4


def test_an_error_in_a_builder_gives_its_file_and_line(tmp_path):
    (tmp_path / "words.txt").write_bytes(b"\xff")
    line = StreamsByHand._generate_examples.__code__.co_firstlineno + 1
    with pytest.raises(tfinputs.DataError, match=f"test_prepare.py, line {line}: UnicodeDecode"):
        streams.prepare("streams_by_hand", data_dir=tmp_path / "data", manual_dir=tmp_path)


def test_a_half_copied_folder_is_not_taken_for_prepared(tmp_path, server):
    (tmp_path / NAME / "1.0.0").mkdir(parents=True)
    (tmp_path / NAME / "1.0.0" / "features.json").write_text("{}")
    with pytest.raises(tfinputs.DataError, match="no dataset_info.json"):
        streams.prepare(NAME, data_dir=tmp_path)


def test_two_callers_at_once_prepare_it_once(tmp_path, server):
    before = server.requests
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: streams.prepare(NAME, data_dir=tmp_path), range(2)))
    assert server.requests == before + 1
    assert len(tfinputs.TFDS(NAME, data_dir=tmp_path)) == 4


def test_offline_is_one_clear_line(tmp_path, builder, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/sizes.json"
    monkeypatch.setattr(builder, "url", url)
    monkeypatch.setattr(preparing, "_RETRIES", 0)
    assert main.run(["prepare", f"--dataset_name={NAME}", f"--data_dir={tmp_path}"]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(f"tfinputs: error: Cannot reach {url} for {NAME}. This machine may be")


def test_a_file_that_the_server_lacks_is_not_called_offline(tmp_path, builder, monkeypatch):
    monkeypatch.setattr(builder, "url", builder.url + ".gone")
    with pytest.raises(tfinputs.DataError, match="sizes.json.gone. HTTP code: 404"):
        streams.prepare(NAME, data_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("streams_digit", "Did you mean 'streams_digits'"),
        ("streams_digits/ful", "Did you mean 'full'"),
        ("streams_digits/full:2.0.0", "'1.0.0'"),
        ("", "give a TFDS name"),
        ("t2t_", "not the name of a Tensor2Tensor problem"),
    ],
)
def test_a_wrong_name_is_refused_before_anything_is_made(tmp_path, server, name, message):
    with pytest.raises(tfinputs.ConfigError, match=message):
        streams.prepare(name, data_dir=tmp_path)
    assert not list(tmp_path.iterdir())


KILLED_ONCE = """
import os, signal
import numpy as np
import tensorflow_datasets as tfds

class StreamsKilled(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({{"n": np.int64}})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        dl_manager.download({url!r})
        return {{"train": self._generate_examples(3), "test": self._generate_examples(5)}}

    def _generate_examples(self, size):
        for n in range(size):
            if n == 4 and os.getpid() != {survivor}:
                os.kill(os.getpid(), signal.SIGKILL)
            yield n, {{"n": n}}
"""


@pytest.mark.slow
def test_the_command_goes_on_after_being_killed(tmp_path, server, builder, monkeypatch):
    code = KILLED_ONCE.format(url=builder.url, survivor=os.getpid())
    (tmp_path / "killed_once.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    command = ["prepare", "--dataset_name=streams_killed", "--data_dir=d", "--imports=killed_once"]
    before, environment = server.requests, {**os.environ, "PYTHONPATH": str(ROOT)}
    killed = subprocess.run([sys.executable, "-m", "tfinputs", *command], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("d/streams_killed/*incomplete*/*train*"))
    assert main.run(command) == 0
    assert server.requests == before + 1
    assert os.listdir("d/streams_killed") == ["1.0.0"]
    assert len(tfinputs.TFDS("streams_killed", split="test", data_dir="d")) == 5
