import dataclasses
import fcntl
import os
import re
import signal
import struct
import subprocess
import sys
import termios
import textwrap

import h5py
import numpy as np
import pytest

from tests.cli.support import images, tfinputs_command, write_hdf5
from tests.helpers import ROOT
from tfinputs import Arrays, Error, InputFn, load_config
from tfinputs.cli import demo, inspect, main, sprites


@pytest.fixture
def data(tmp_path):
    return write_hdf5(tmp_path / "a.h5", image=images(6), label=np.arange(6))


def start(*words, script=None, grace=1.5, **options):
    """Starts the program; with `script`, that is the body of its `inspect` command."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    program = ["-m", "tfinputs"]
    if script is not None:
        body = textwrap.indent(textwrap.dedent(script), "    ")
        program = [
            "-c",
            f"from tfinputs.cli import inspect, main\ndef run(flags, arguments):\n{body}\n"
            f"inspect.run, main._GRACE_SECONDS = run, {grace}\nmain.main()",
        ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen([sys.executable, *program, *map(str, words)], env=environment, **pipes)


@pytest.mark.parametrize("command", main.COMMANDS)
def test_every_command_has_help(command):
    assert command in tfinputs_command("--help").out
    result = tfinputs_command(command, "--help")
    assert result.status == 0 and "--flagfile" in result.out
    assert tfinputs_command("help", command) == result


def test_help_and_inspecting_hdf5_import_no_tensorflow(data):
    config = data.with_name("job.toml")
    op = "ops=[{type='RandomFlip', keys='image'}]"
    config.write_text(tfinputs_command("inspect", data, "--config", "--set", op).out)
    script = f"""
import sys
from tfinputs.cli import main
for words in [["--help"], *([name, "--help"] for name in main.COMMANDS)]:
    assert main.run(words) == 0
for words in ([{str(data)!r}], [{str(data)!r}, "--config"], [{str(config)!r}, "--json"]):
    assert main.run(["inspect", *words]) == 0
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["inspct"], 2, "Did you mean 'inspect'"),
        (["inspect", "--jsn"], 2, "--jsn is not a flag. Did you mean '--json'"),
        (["check", "--hosts=many"], 2, "--hosts=many"),
        (["check", "--hosts=0"], 2, "--hosts=0"),
        (["inspect", "--split"], 2, "--split"),
        (["inspect", "--flagfile=/no/such/file"], 2, "/no/such/file"),
        (["inspect"], 1, "Give a TARGET"),
        (["inspect", "no/such.h5"], 1, "no/such.h5 does not exist"),
        (["inspect", "DATA", "--split=test"], 1, "HDF5, which has no --split"),
        (["inspect", "DATA", "--features=imge"], 1, "Did you mean 'image'"),
        (["bench", "DATA", "--step_time=0"], 1, "--step_time is 0"),
        (["bench", "DATA", "--set", "input.label=lable"], 1, "Did you mean 'label'"),
        (["preview", "DATA", "--out", "DATA"], 1, "ends in .png"),
        (["preview", "DATA", "--out=/no/such/a.png"], 1, "folder of /no/such/a.png"),
        (["demo", "here"], 1, "--out=DIR"),
    ],
)
def test_a_mistake_is_one_line(data, words, status, message):
    result = tfinputs_command(*(data if word == "DATA" else word for word in words))
    assert message in result.error
    assert (result.status, result.out) == (status, "")


@pytest.mark.parametrize("command", ["check", "inspect", "bench"])
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["no/such.h5"], 1, "does not exist"),
        (["DATA", "--set=input.sede=1"], 1, "Did you mean 'seed'"),
        (["DATA", "--wrong"], 2, "--wrong is not a flag"),
    ],
)
def test_json_is_printed_whatever_fails(data, command, words, status, message):
    result = tfinputs_command(command, *(data if w == "DATA" else w for w in words), "--json")
    assert result.status == status and message in result.error and message in result.json["error"]
    if command == "check":
        assert result.json["passed"] is False and "ok" not in result.json["checks"].values()


def test_a_folder_whose_name_is_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"donn\xe9es $5 %41")
    folder.mkdir()
    path = write_hdf5(folder / "a.h5", x=np.arange(4))
    assert "donn\\xe9es" in tfinputs_command("inspect", path).out
    config = tmp_path / "job.toml"
    for target in (path, folder / "*.h5"):
        config.write_text(tfinputs_command("inspect", target, "--config").out)
        assert len(load_config(config).source) == 4


def test_a_starter_config_loads_whatever_the_terminals_encoding(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "é日.h5", x=np.arange(4))
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    with open(config := tmp_path / "job.toml", "wb") as file:
        start("inspect", path, "--config", stdout=file).communicate()
    assert len(load_config(config).source) == 4


def test_a_bug_is_one_line_unless_debugging(data, monkeypatch):
    monkeypatch.setattr(inspect, "run", lambda flags, arguments: {}["odd"])
    assert "KeyError: 'odd'. Add --debug" in tfinputs_command("inspect", data).error
    assert "Traceback" in tfinputs_command("inspect", data, "--debug").err


@pytest.mark.parametrize("first", ["", "# Flags\n"])
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_flag_files(data, tmp_path, first, encoding, end):
    flags = tmp_path / "flags"
    flags.write_bytes(f"{first}--json \n\n--features=y=label\n".replace("\n", end).encode(encoding))
    assert list(tfinputs_command("inspect", data, f"--flagfile={flags}").json["features"]) == ["y"]


def test_no_flag_is_global():
    from absl import flags

    tfinputs_command("check", "--help")
    assert "num_classes" not in flags.FLAGS


def test_only_what_tensorflow_writes_while_it_loads_is_dropped(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os\nos.write(2, b'chatter')")
    script = "import sys\nsys.path.insert(0, '.')\n"  # Bazel leaves this folder out.
    script += "import os, tensorflow\nos.write(2, b'last words')\nos.kill(os.getpid(), 9)"
    assert start("inspect", script=script, cwd=tmp_path).communicate()[1] == "last words"
    debugged = start("inspect", "--debug", script=script, cwd=tmp_path)
    assert debugged.communicate()[1] == "chatterlast words"


def test_a_closed_pipe_ends_the_program_quietly(data):
    reading, writing = os.pipe()
    os.close(reading)
    program = start("inspect", data, stdout=writing)
    os.close(writing)
    assert (program.communicate()[1], program.returncode) == ("", 128 + signal.SIGPIPE)


@pytest.mark.parametrize("deaf", [False, True])
def test_ctrl_c_stops_even_code_that_does_not_listen(deaf):
    script = f"""
        import time
        while True:
            try:
                print("ready", flush=True)
                for _ in range(1200):  # A signal that another thread takes does not end a sleep.
                    time.sleep(0.05)
            except {"KeyboardInterrupt" if deaf else "()"}:
                pass
    """
    # A shell starts its background jobs with the signal ignored, and children inherit that.
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    program = start("inspect", script=script, grace=0.1 if deaf else 60, preexec_fn=listen)
    program.stdout.readline()
    program.send_signal(signal.SIGINT)
    assert program.communicate(timeout=30)[1] == ""
    assert program.returncode == (128 + signal.SIGINT if deaf else -signal.SIGINT)


def test_progress_shows_only_on_a_terminal():
    script = """
        from tfinputs._process import progress
        with progress("Scanning", 2) as bar:
            bar.refresh()
        return 0
    """
    assert start("inspect", script=script).communicate() == ("", "")
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    assert start("inspect", script=script, stderr=terminal).communicate()[0] == ""
    assert b"Scanning" in os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
def test_the_demo_learns_resumes_says_nothing_else_and_leaves_nothing(tmp_path, monkeypatch):
    for variable in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Or AutoGraph leaves its own in TMPDIR.
    program = start("demo", cwd=tmp_path)
    out, err = program.communicate()
    assert (program.returncode, err) == (0, "")
    assert float(re.search(r"accuracy ([\d.]+)% on 1,069 examples", out)[1]) > 95
    assert "equal those of an uninterrupted run" in out and "examples a second" in out
    assert list(tmp_path.iterdir()) == []


def test_the_demo_overwrites_nothing(tmp_path):
    (tmp_path / "model.keras").write_text("mine")
    assert "exists already" in tfinputs_command("demo", f"--out={tmp_path}").error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_demo_notices_batches_that_differ():
    train = InputFn(Arrays({"x": np.arange(50)}), batch_size=4, training=True)
    demo._compare(train, dataclasses.replace(train, start_step=3), 3)
    with pytest.raises(Error, match="at step 3 differs"):
        demo._compare(train, train, 3)


def test_the_sprites_are_where_their_factors_say(tmp_path):
    sprites.write(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        sizes, classes = file["latents"].attrs["sizes"], file["latents/classes"][:]
        drawn = file["imgs"][:]
    np.testing.assert_array_equal(np.ravel_multi_index(classes.T, sizes), np.arange(len(drawn)))
    assert len({image.tobytes() for image in drawn}) == len(drawn)
    # An upright square of scale 1 is 20 pixels wide. Here it is leftmost and lowest.
    square = np.zeros((64, 64), np.uint8)
    square[38:58, 6:26] = 1
    np.testing.assert_array_equal(drawn[np.ravel_multi_index((0, 0, 3, 0, 0, 8), sizes)], square)
